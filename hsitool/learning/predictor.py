"""Probabilities for every pixel of a block."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from threading import Lock

import numpy as np
import torch
from torch import Tensor

from hsitool.algorithms import grid
from hsitool.algorithms.windows import Window, even_step, extended, tiles
from hsitool.learning.budget import Budget
from hsitool.learning.devices import placed
from hsitool.learning.engine import Engine
from hsitool.models.network import Network, PatchNetwork, Segmenter
from hsitool.stores.images import block_shape
from hsitool.threads import MOST_THREADS

BLENDED_SIDE = 512  # of the tiles that are blended, unless the network was trained on larger ones
STRIP_ROWS = 64  # a GPU waits for the reading, and blocks of the full width are read twice as fast as square ones
PART_BATCHES = 8  # a GPU takes a block in parts of at most the pixels of this many batches


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Our threads share out the cores, which is faster than torch's sharing out each small operation."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // MOST_THREADS))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Predictor:
    """Call it from any number of threads, and inside `sharing_cores` if it `shares_cores`."""

    def __init__(self, network: Network, device: torch.device) -> None:
        self._network = placed(network.accelerated(), device)
        self._device, self._budget = device, Budget(device)
        self._engine: Engine | None = None
        self.shares_cores = not isinstance(network, Segmenter)  # whose blocks are few and large
        # On a CPU, a small dense network takes a block in each thread. Otherwise one block fills the device.
        self._turn = nullcontext() if network.dense and self.shares_cores and self._budget.on_cpu else Lock()
        self._tile = max(BLENDED_SIDE, 2 * network.reach)
        self.margin = network.reach + network.grain - 1 if network.is_bounded else self._tile

    def block_shape(self, shape: tuple[int, int, int]) -> tuple[int, int]:
        """High, so that the margin is a small part of a block, or small, where a block takes seconds."""
        if not self.shares_cores:
            side = min(4 * self.margin, max(self.margin, math.isqrt((64 << 20) // shape[0]) - 2 * self.margin), 2048)
            return even_step(shape[1], max(side, 512)), even_step(shape[2], max(side, 512))
        channels = max(shape[0], 64)
        if not self._budget.on_cpu and channels * STRIP_ROWS * shape[2] <= 6 << 20:
            return block_shape((channels, *shape[1:]), rows=STRIP_ROWS, values=6 << 20)
        if self._network.dense or not self._budget.on_cpu:
            return block_shape((channels, *shape[1:]), rows=256, values=6 << 20)
        return block_shape((channels, *shape[1:]), rows=112, values=min(channels << 14, 6 << 20))

    @torch.inference_mode()
    def __call__(self, values: np.ndarray, held: Window, window: Window, shape: tuple[int, ...]) -> np.ndarray:
        """(class, y, x) probabilities of a window of an image of `shape`, NaN where no band is valid.

        `values` are those of `held`, which has at least the margin around the window, except past the image's rim.
        """
        network = self._network
        values = values if network.dense and values.dtype == np.uint8 else values.astype(np.float32, copy=False)
        if not network.dense:  # before its turn, so that the device does not wait for it
            inner = (outer := window.grown(self.margin)).inside(held)
            values, held = extended(values[:, *inner.within(held)], inner, outer, network.outside), outer
        with self._turn:
            probabilities = self._budget.fitted(lambda: self._in_parts(values, held, window, shape))
        core = window.within(held)
        if values.dtype.kind == "f" and (empty := np.isnan(values[0, *core])).any():
            for band in values[1:, *core]:
                empty &= np.isnan(band)
            probabilities[:, empty] = np.nan
        return probabilities

    def _in_parts(self, values: np.ndarray, held: Window, window: Window, shape: tuple[int, ...]) -> np.ndarray:
        most = PART_BATCHES * self._budget.pixels
        if self._budget.on_cpu or math.prod(window.shape) <= most:
            return self._part(values, held, window, shape).cpu().numpy()
        found, (height, width) = None, window.shape
        for part in tiles(window.shape, (even_step(height, math.isqrt(most)), even_step(width, math.isqrt(most)))):
            some = self._part(values, held, part.moved(window.top, window.left), shape).cpu().numpy()
            found = np.empty((len(some), height, width), np.float32) if found is None else found
            found[:, *part.slices] = some
        assert found is not None
        return found

    def _part(self, values: np.ndarray, held: Window, window: Window, shape: tuple[int, ...]) -> Tensor:
        network, needed = self._network, window.grown(self._network.reach)
        if not network.is_bounded:
            return self._blended(values, held, window, shape)
        if not network.dense:
            return self._by_patch(values[:, *needed.within(held)]).softmax(0)
        needed = needed.clipped(shape)
        top, left = (start - start % network.grain for start in (needed.top, needed.left))
        needed = needed._replace(top=top, left=left)
        return self._dense(values[:, *needed.within(held)])[:, *window.within(needed)].softmax(0)

    def _dense(self, values: np.ndarray) -> Tensor:
        x = torch.from_numpy(values).to(self._device).float()[None]
        x = x if self.shares_cores else x.contiguous(memory_format=torch.channels_last)
        return self._network(x)[0]

    def _blended(self, values: np.ndarray, held: Window, window: Window, shape: tuple[int, ...]) -> Tensor:
        """Tiles that fade out over their overlap. They are laid over the whole image, so blocks leave no seam."""
        size, overlap = (min(self._tile, shape[-2]), min(self._tile, shape[-1])), self._tile // 4
        ramps = (torch.arange(side, device=self._device) + 0.5 for side in size)
        down, across = (torch.minimum(ramp, ramp.flip(0)).clamp(max=overlap).square() for ramp in ramps)
        total = None
        for tile in grid.covering(shape, size, self._tile - overlap, window):
            found = self._dense(values[:, *tile.within(held)]).softmax(0) * down[:, None] * across
            total = found.new_zeros(len(found), *window.shape) if total is None else total
            common = tile.inside(window)
            total[:, *common.within(window)] += found[:, *common.within(tile)]
        assert total is not None
        return total / total.sum(0)

    def _by_patch(self, padded: np.ndarray) -> Tensor:
        assert isinstance(self._network, PatchNetwork)
        half = self._network.takes_float16 and not self._budget.on_cpu
        self._engine = self._engine or Engine(self._network, len(padded), self._device, self._budget, half=half)
        return self._engine(torch.from_numpy(padded).to(self._device))
