"""Linear maps of pixels as sparse matrices, which a CPU applies to all channels at once, and a convolution by them."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from hsitool.models.winograd import _transforms

CHUNK_PIXELS = 4096  # small maps are taken so many together, which stay in a CPU's cache
TILE, POINTS = 4, 6  # along an axis, Winograd's transforms give so many outputs for so many products
OF_KERNEL, OF_VALUES, BACK = _transforms(POINTS, 0)


class PixelSums:
    """A SciPy sparse matrix, to multiply (..., channel) values by. `embedding_bag` is the fastest such product."""

    def __init__(self, matrix: Any, dtype: torch.dtype = torch.float32) -> None:
        matrix = matrix.tocsr()
        self._columns, self._starts = torch.tensor(matrix.indices).int(), torch.tensor(matrix.indptr[:-1]).int()
        self._weights = torch.tensor(matrix.data, dtype=dtype)

    def __call__(self, values: Tensor) -> Tensor:
        pixels = values.detach().reshape(-1, values.shape[-1]).contiguous()
        return functional.embedding_bag(
            self._columns, pixels, self._starts, mode="sum", per_sample_weights=self._weights
        )


def separable(count: int, down: np.ndarray, across: np.ndarray) -> Any:
    """The sparse matrix that applies one matrix along y and another along x, to each of `count` maps."""
    from scipy import sparse

    one = sparse.kron(sparse.csr_array(down), sparse.csr_array(across), "csr")
    return sparse.kron(sparse.eye_array(count), one, "csr")


def in_chunks(maps: Tensor, pixels: int) -> tuple[Tensor, ...]:
    """(n, channel, y, x) as (few, y, x, channel) views, so few that maps of `pixels` stay in the cache."""
    return maps.permute(0, 2, 3, 1).split(max(1, CHUNK_PIXELS // pixels))


class TileConv(nn.Conv2d):
    """A 3×3 convolution that keeps the size. On a CPU it goes by Winograd's transforms, where they pay.

    They round in the fifth digit, so only training and an `accelerated` copy take them, and not the plain forward.
    """

    def __init__(self, inputs: int, outputs: int, *, bias: bool = True) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        n, channels, side, width = x.shape
        pays = channels >= 64 and 4 <= side == width <= 256 and n * side**2 >= 8 * channels
        may = self.training or not self.weight.requires_grad
        if not (pays and may and x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")):
            return super().forward(x)
        kernel = torch.from_numpy(OF_KERNEL) @ self.weight.permute(2, 3, 1, 0).reshape(9, -1)
        return _Winograd.apply(x, kernel.view(-1, channels, self.out_channels), self.bias)


class _Winograd(torch.autograd.Function):
    """`kernel` is (point, inputs, outputs). The backward transforms `x` again, which saves memory and costs little."""

    @staticmethod
    def forward(context: Any, x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, kernel)
        (n, channels, side, _), outputs = x.shape, kernel.shape[2]
        result = torch.empty(n, outputs, side, side, memory_format=torch.channels_last)
        for chunk, out in zip(in_chunks(x, side**2), in_chunks(result, side**2), strict=True):
            spread, gather = _to_points(side, len(chunk), is_input=True), _from_points(side, len(chunk), is_input=False)
            found = gather(spread(chunk).view(len(kernel), -1, channels) @ kernel).view_as(out)
            torch.add(found, 0 if bias is None else bias, out=out)
        return result

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, kernel = context.saved_tensors
        (points, channels, outputs), side = kernel.shape, x.shape[2]
        of_x, of_kernel = torch.empty_like(x), torch.zeros_like(kernel)
        for chunk, given, out in zip(*(in_chunks(maps, side**2) for maps in (x, gradient, of_x)), strict=True):
            values = _to_points(side, len(chunk), is_input=True)(chunk).view(points, -1, channels)
            slopes = _to_points(side, len(chunk), is_input=False)(given).view(points, -1, outputs)
            of_kernel.baddbmm_(values.mT, slopes)
            out.copy_(_from_points(side, len(chunk), is_input=True)(slopes @ kernel.mT).view_as(out))
        return of_x, of_kernel, gradient.sum((0, 2, 3)) if context.needs_input_grad[2] else None


def _by_point(side: int, count: int, is_input: bool) -> Any:
    """From the pixels of `count` inputs, or outputs, to (point, map, tile)."""
    tiles = math.ceil(side / TILE)
    along = np.zeros((POINTS, tiles, tiles * TILE + 2))
    for tile in range(tiles):
        along[:, tile, tile * TILE :][:, :POINTS] = OF_VALUES if is_input else np.pad(BACK.T, ((0, 0), (1, 1)))
    rows = along.reshape(POINTS * tiles, -1)[:, 1 : side + 1].round(9)
    order = np.arange(count * len(rows) ** 2).reshape(count, POINTS, tiles, POINTS, tiles).transpose(1, 3, 0, 2, 4)
    return separable(count, rows, rows)[order.ravel()]


@lru_cache(32)
def _to_points(side: int, count: int, *, is_input: bool) -> PixelSums:
    return PixelSums(_by_point(side, count, is_input))


@lru_cache(32)
def _from_points(side: int, count: int, *, is_input: bool) -> PixelSums:
    return PixelSums(_by_point(side, count, is_input).T)
