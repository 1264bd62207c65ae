"""Training data: tiles that stay on the device, from which patches and crops are cut by indexing."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hsitool.algorithms.windows import Window
from hsitool.learning.engine import take
from hsitool.learning.tiles import HIDDEN, Tile
from hsitool.threads import threaded

RUN_VALUES = 1 << 20  # small tiles go to the device together


class Pool:
    """As many tiles as fit in `budget` bytes. If that is not all, each `refill` brings the next of a shuffled round."""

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
        self._waiting: list[int] = []
        self._encode: Callable[[Tensor], Tensor] = lambda x: x
        self.shape, bands = found[0].window.shape, found[0].cube.shape[0]
        slots = min(len(found), max(1, budget // (4 * bands * self.shape[0] * self.shape[1])))
        self.roams = any(tile.roams for tile in found)
        self.is_whole = slots == len(found) and not self.roams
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
        self.refill()

    def refill(self) -> None:
        slots = len(self._codes)
        if len(self._waiting) < slots:
            self._waiting += self._rng.permutation(len(self._tiles)).tolist()
        chosen, self._waiting = self._waiting[:slots], self._waiting[slots:]
        placed = [self._placed(self._tiles[number]) for number in chosen]
        # In the order of their files, and in runs, so that neighbours share what is decoded.
        runs = np.array_split(np.argsort(chosen, kind="stable"), math.ceil(slots / self._run))
        found = threaded(lambda run: self._load({slot: placed[slot] for slot in run.tolist()}), runs)
        by_slot = {slot: pixels for run in found for slot, pixels in run.items()}
        self.pixels = np.concatenate([by_slot[slot] for slot in range(slots)])  # the targets, as positions in the pool
        self._targets.copy_(torch.from_numpy(self._codes).flatten())

    def _placed(self, tile: Tile) -> Tile:
        if not tile.roams:
            return tile
        slack = np.subtract(tile.cube.shape[1:], self.shape).clip(0)
        return replace(tile, window=tile.window.moved(*(self._rng.integers(slack + 1) - slack // 2).tolist()))

    def _load(self, tiles: dict[int, Tile]) -> dict[int, np.ndarray]:
        values = torch.from_numpy(np.stack([self._read(*item) for item in tiles.items()])).to(self.values.device)
        self.values[list(tiles)] = self._encode(values.float().contiguous(memory_format=torch.channels_last))
        targets = {slot: np.flatnonzero((self._codes[slot] >= 0) & self.core) for slot in tiles}
        return {slot: pixels[:: self._spacing] + slot * self.core.size for slot, pixels in targets.items()}

    def _read(self, slot: int, tile: Tile) -> np.ndarray:
        values = tile.cube.read_compactly(tile.window, self._outside)
        codes = tile.codes if isinstance(tile.codes, int) else tile.codes()
        if np.any(codes == HIDDEN):
            values = np.where(codes == HIDDEN, np.float32("nan"), values)
        if values.dtype.kind == "f":  # a tile of one class is lost only if none of it is valid
            codes = np.where(np.isnan(values).all(None if self._has_one_class else 0), HIDDEN, codes)
        self._codes[slot] = codes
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
        return torch.from_numpy(np.column_stack([first, steps])).to(self.values.device)

    def cut(self, samples: Tensor, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Channels-last values (n, band, y, x) and targets (n, y, x)."""
        y, x = (torch.arange(side, device=samples.device) for side in shape)
        first, down, across = samples.T[..., None, None]
        index = first + y[:, None] * down + x * across
        return take(self.values, index), self._targets[index].long()

    def examples(self, samples: Tensor, shape: tuple[int, int], *, dense: bool) -> tuple[Tensor, Tensor]:
        """`cut`, with only the middle's target unless the network is `dense`."""
        x, targets = self.cut(samples, shape)
        return x, targets if dense else targets[:, shape[0] // 2, shape[1] // 2]

    def middles(self, samples: Tensor, side: int) -> Tensor:
        """The targets of patches."""
        return self._targets[samples[:, 0] + side // 2 * samples[:, 1:].sum(1)].long()
