"""The pieces of a study that a pool loads. All that a part may not see is hidden, here and nowhere else."""

import math
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from hsitool.algorithms import grid
from hsitool.algorithms.splits import visible
from hsitool.algorithms.windows import Window, even_step, extended, tiles
from hsitool.stores.cube import Cube

# A tile is several crops wide, so that few pixels are always seen at a crop's edge. Yet a pool must hold many tiles.
PATCH_TILE_SIDE, CROP_TILE_SIDE, TILE_VALUES = 64, 160, 5 << 20

# A pixel's code is its class's position among the model's classes, or one of these.
CONTEXT, HIDDEN = -1, -2


@dataclass(frozen=True, slots=True)
class Tile:
    cube: Cube
    window: Window
    codes: Callable[[], np.ndarray] | int  # made when needed, so that a large study's list stays small; or one class
    margin: int = 0  # the patch radius: targets this near the edge are drawn from the next tile
    roams: bool = False  # it stands for a larger picture, of which any window will do


def tile_shape(shapes: Iterable[tuple[int, int, int]], *, dense: bool, size: int) -> tuple[int, int]:
    bands, height, width = np.max(list(shapes), axis=0).tolist()
    side = min(CROP_TILE_SIDE if dense else max(PATCH_TILE_SIDE, 6 * size), math.isqrt(TILE_VALUES // bands))
    return even_step(height, side), even_step(width, side)


def _holding(chosen: np.ndarray, stride: int, image: tuple[int, ...], shape: tuple[int, int]) -> Iterable[Window]:
    """Windows of `shape` that cover the chosen cells."""
    for top, bottom, left, right in tiles(image, shape):
        if chosen[top // stride : -(-bottom // stride), left // stride : -(-right // stride)].any():
            yield Window(top, top + shape[0], left, left + shape[1])


def around_pixels(
    cube: Cube, targets: np.ndarray, split: np.ndarray, part: int, radius: int, shape: tuple[int, int]
) -> list[Tile]:
    """The tiles that hold targets of `part`, and their patches."""
    chosen = (split == part) & (targets >= 0)
    plane = np.where(chosen, targets, np.where(visible(split, part, radius), CONTEXT, HIDDEN)).astype(np.int16)
    found = []
    for window in (core.grown(radius) for core in _holding(chosen, 1, split.shape, shape)):
        inside = window.clipped(split.shape)
        packed = zlib.compress(extended(plane[inside.slices], inside, window, CONTEXT).tobytes(), 1)
        found.append(Tile(cube, window, partial(_unpacked, packed, window.shape), radius))
    return found


def _unpacked(packed: bytes, shape: tuple[int, int]) -> np.ndarray:
    return np.frombuffer(zlib.decompress(packed), np.int16).reshape(shape)


def with_masks(
    cube: Cube, targets: Callable[[Cube, Window], np.ndarray], chosen: np.ndarray, stride: int, shape: tuple[int, int]
) -> list[Tile]:
    """The tiles that hold the chosen cells of a grid. Nothing of the other cells is seen."""

    def codes(window: Window) -> np.ndarray:
        inside = window.clipped(cube.shape)
        seen = extended(grid.at(chosen, stride, grid.pixels(inside)), inside, window, False)
        return np.where(seen, targets(cube, window), HIDDEN)

    return [Tile(cube, window, partial(codes, window)) for window in _holding(chosen, stride, cube.shape, shape)]


def of_picture(picture: Cube, target: int, shape: tuple[int, int]) -> Tile:
    roams = picture.shape[1] > shape[0] or picture.shape[2] > shape[1]
    return Tile(picture, grid.centred(picture.shape, shape), target, roams=roams)
