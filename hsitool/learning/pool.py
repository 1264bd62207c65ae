"""Training data: tiles that stay on the device, from which patches and crops are cut by indexing."""

import math
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hsitool.algorithms.windows import Window
from hsitool.learning.engine import take
from hsitool.learning.tiles import HIDDEN, Tile
from hsitool.threads import threaded

RUN_VALUES = 1 << 20  # small tiles go to the device together
STREAMED_BYTES = 512 << 20  # of a study that does not fit. A GPU's host holds as much again, in pinned memory.
READS_AHEAD = ("cuda",)

Put = Callable[[list[int], np.ndarray], None]


class Pool:
    """All the tiles, if they fit in `budget` bytes. Otherwise `fill` goes through shuffled rounds of them."""

    def __init__(
        self,
        found: list[Tile],
        outside: float,
        budget: int,
        device: torch.device,
        rng: np.random.Generator,
        spacing: int = 1,
    ) -> None:
        """Samples are drawn around every `spacing`-th target, or around the middle of a tile that has one class."""
        self._tiles, self._outside, self._rng, self._spacing = found, outside, rng, spacing
        self._encode: Callable[[Tensor], Tensor] = lambda x: x
        self.device, self.shape, bands = device, found[0].window.shape, found[0].cube.shape[0]
        tile_bytes, self.roams = 4 * bands * math.prod(self.shape), any(tile.roams for tile in found)
        self.is_whole = len(found) <= max(1, budget // tile_bytes) and not self.roams
        slots = len(found) if self.is_whole else min(len(found), max(1, min(budget, STREAMED_BYTES) // tile_bytes))
        self.share = slots / len(found)  # of the tiles, that it holds at a time
        self._run = max(1, RUN_VALUES // (bands * math.prod(self.shape)))
        self.core = np.zeros(self.shape, bool)
        self._has_one_class = isinstance(found[0].codes, int)
        if self._has_one_class:
            self.core[self.shape[0] // 2, self.shape[1] // 2] = True
        else:
            self.core[Window.whole(self.shape).grown(-found[0].margin).slices] = True
        self._codes = np.empty((slots, *self.shape), np.int16)
        # Filled in place, since a recorded CUDA graph keeps their addresses.
        self.values = torch.empty(slots, *self.shape, bands, device=device).permute(0, 3, 1, 2)
        self._targets = torch.empty(self._codes.size, dtype=torch.int16, device=device)
        self._seed, self._first_round = int(rng.spawn(1)[0].integers(1 << 62)), rng.permutation(len(found))
        self._turn = -1
        self._ahead: _Ahead | None = None
        self.fill(0)

    def fill(self, turn: int) -> None:
        """Hold that turn's tiles. They depend on no earlier turn, so a resumed training goes straight to its own."""
        if turn == self._turn or (turn and self.is_whole):
            return
        if self._ahead:
            assert turn == self._turn + 1
            values, self._codes, self.pixels = self._ahead.take()
            for start in range(0, len(values), self._run):
                self._put(slice(start, start + self._run), values[start : start + self._run])
        else:
            self.pixels = self._read(turn, self._codes, self._put)  # the targets, as positions in the pool
        self._turn = turn
        self._targets.copy_(torch.from_numpy(self._codes).flatten())
        if self._ahead:
            self._ahead.start(turn + 1)

    @contextmanager
    def reading_ahead(self, turn: int) -> Iterator[None]:
        """From `turn` on, have a thread read the next into pinned memory. A CPU has no idle cores for that."""
        self.fill(turn)
        with ThreadPoolExecutor(1) as thread:
            if self.device.type in READS_AHEAD and not self.is_whole:
                shape = len(self._codes), self._tiles[0].cube.shape[0], *self.shape
                self._ahead = _Ahead(thread, self._read, torch.empty(shape, pin_memory=self.device.type == "cuda"))
                self._ahead.start(turn + 1)
            try:
                yield
            finally:
                self._ahead = None

    def _read(self, turn: int, codes: np.ndarray, put: Put) -> np.ndarray:
        slots, count = len(codes), len(self._tiles)
        first, start = divmod(turn * slots, count)
        rounds = [
            np.random.default_rng([self._seed, 0, number]).permutation(count) if number else self._first_round
            for number in range(first, first + 1 + (start + slots > count))
        ]
        chosen = np.concatenate(rounds)[start : start + slots]
        rng = np.random.default_rng([self._seed, 1, turn]) if turn else self._rng
        placed = [self._placed(self._tiles[number], rng) for number in chosen]

        def load(run: list[int]) -> dict[int, np.ndarray]:
            put(run, np.stack([self._read_tile(placed[slot], codes[slot]) for slot in run]))
            targets = {slot: np.flatnonzero((codes[slot] >= 0) & self.core) for slot in run}
            return {slot: pixels[:: self._spacing] + slot * self.core.size for slot, pixels in targets.items()}

        # In the order of their files, and in runs, so that neighbours share what is decoded.
        runs = np.array_split(np.argsort(chosen, kind="stable"), math.ceil(slots / self._run))
        by_slot = {slot: pixels for run in threaded(load, (r.tolist() for r in runs)) for slot, pixels in run.items()}
        return np.concatenate([by_slot[slot] for slot in range(slots)])

    def _placed(self, tile: Tile, rng: np.random.Generator) -> Tile:
        if not tile.roams:
            return tile
        slack = np.subtract(tile.cube.shape[1:], self.shape).clip(0)
        return replace(tile, window=tile.window.moved(*(rng.integers(slack + 1) - slack // 2).tolist()))

    def _put(self, slots: list[int] | slice, values: np.ndarray | Tensor) -> None:
        x = torch.as_tensor(values).to(self.device)
        self.values[slots] = self._encode(x.float().contiguous(memory_format=torch.channels_last))

    def _read_tile(self, tile: Tile, into: np.ndarray) -> np.ndarray:
        values = tile.cube.read_compactly(tile.window, self._outside)
        codes = tile.codes if isinstance(tile.codes, int) else tile.codes()
        if np.any(codes == HIDDEN):
            values = np.where(codes == HIDDEN, np.float32("nan"), values)
        if values.dtype.kind == "f":  # a tile of one class is lost only if none of it is valid
            codes = np.where(np.isnan(values).all(None if self._has_one_class else 0), HIDDEN, codes)
        into[...] = codes
        return values

    def encode(self, encode: Callable[[Tensor], Tensor]) -> None:
        """From now on, hold what `encode` makes of each tile."""
        self._encode, raw = encode, self.values
        for start in range(0, len(raw), self._run):
            encoded = encode(raw[start : start + self._run])
            if encoded.shape[1] != self.values.shape[1]:
                self.values = raw.new_empty(len(raw), *self.shape, encoded.shape[1]).permute(0, 3, 1, 2)
            self.values[start : start + self._run] = encoded

    def classes(self, pixels: np.ndarray) -> np.ndarray:
        return self._codes.ravel()[pixels]

    def samples(self, pixels: np.ndarray, shape: tuple[int, int], varied: Collection[str] = ()) -> Tensor:
        """A sample around each pixel, as (n, 3): its first position, and its steps down and across.

        The pixel is its middle, unless it is `varied` by crops. A turn is a quarter turn, or several.
        """
        slot, *place = np.unravel_index(pixels, self._codes.shape)
        for axis, side in enumerate(shape):
            place[axis] = place[axis] - side // 2
            if "crops" in varied:
                span = self.shape[axis] - side + 1 if self._has_one_class else side
                place[axis] += span // 2 - self._rng.integers(span, size=len(pixels))
            place[axis] = place[axis].clip(0, self.shape[axis] - side)
        first = np.ravel_multi_index((slot, *place), self._codes.shape)
        steps = np.tile([self.shape[1], 1], (len(pixels), 1))
        if "flips" in varied or "turns" in varied:
            flipped = self._rng.integers(2, size=steps.shape)
            is_square = "turns" in varied and shape[0] == shape[1]
            if "flips" not in varied and not is_square:
                flipped[:, 1] = flipped[:, 0]
            first += (flipped * steps) @ np.subtract(shape, 1)
            steps *= 1 - 2 * flipped
            if is_square and "flips" in varied:
                steps = self._rng.permuted(steps, axis=1)
            elif is_square:  # one flip and a transposition make a quarter turn
                steps = np.where(flipped[:, :1] != flipped[:, 1:], steps[:, ::-1], steps)
        return torch.from_numpy(np.column_stack([first, steps])).to(self.device)

    def _index(self, samples: Tensor, shape: tuple[int, int]) -> Tensor:
        y, x = (torch.arange(side, device=samples.device) for side in shape)
        first, down, across = samples.T[..., None, None]
        return first + y[:, None] * down + x * across

    def cut(self, samples: Tensor, shape: tuple[int, int]) -> Tensor:
        """Channels-last values (n, band, y, x)."""
        return take(self.values, self._index(samples, shape))

    def targets(self, samples: Tensor, shape: tuple[int, int], *, dense: bool) -> Tensor:
        """(n, y, x) for a `dense` network, and otherwise those of the middles."""
        if dense:
            return self._targets[self._index(samples, shape)].long()
        return self._targets[samples[:, 0] + shape[0] // 2 * samples[:, 1] + shape[1] // 2 * samples[:, 2]].long()

    def examples(self, samples: Tensor, shape: tuple[int, int], *, dense: bool) -> tuple[Tensor, Tensor]:
        return self.cut(samples, shape), self.targets(samples, shape, dense=dense)


class _Ahead:
    """One turn of a pool, on its way into the host's memory. The thread makes no CUDA call, which a graph forbids."""

    def __init__(self, thread: Executor, read: Callable[[int, np.ndarray, Put], np.ndarray], values: Tensor) -> None:
        self._thread, self._read, self._values = thread, read, values

    def start(self, turn: int) -> None:
        self._codes = np.empty(self._values[:, 0].shape, np.int16)
        self._pixels = self._thread.submit(self._read, turn, self._codes, self._values.numpy().__setitem__)

    def take(self) -> tuple[Tensor, np.ndarray, np.ndarray]:
        return self._values, self._codes, self._pixels.result()
