"""A grid of cells, `stride` pixels wide, with a tile centred on each. At a stride of 1, the cells are the pixels.

Labels, splits and predictions are planes of cells, so a slide's take no more room than a cube's.
"""

import math

import numpy as np

from hsitool.algorithms.windows import Window

Points = tuple[np.ndarray, np.ndarray]  # rows and columns, which stand for all their crossings

MOST_POINTS = 1 << 24  # at which a slide's labels are looked up


def middles(shape: tuple[int, ...], stride: int) -> Points:
    """The middle pixel of each cell, or the nearest that lies in the image."""
    rows, columns = ((np.arange(0, length, stride) + stride // 2).clip(max=length - 1) for length in shape[-2:])
    return rows, columns


def at(plane: np.ndarray, stride: int, points: Points) -> np.ndarray:
    """The values of the cells that hold these pixels."""
    for axis, along in enumerate(points):
        if stride > 1 or len(along) < plane.shape[axis]:  # otherwise they are all there is
            plane = plane.take(along // stride, axis)
    return plane


def overlapping(cells: np.ndarray, stride: int, size: int, points: Points, other_size: int) -> np.ndarray:
    """Whether a tile of `other_size` around each of these pixels shares any with the tile of a chosen cell."""
    for axis, along in enumerate(points):
        tops = np.arange(cells.shape[axis]) * stride + stride // 2 - size // 2
        own = along - other_size // 2
        sums = np.insert(cells.cumsum(axis, np.int32), 0, 0, axis)
        cells = sums.take(tops.searchsorted(own + other_size), axis) > sums.take(
            tops.searchsorted(own - size, "right"), axis
        )
    return cells


def tile(row: int, column: int, stride: int, size: int, shape: tuple[int, ...] | None = None) -> Window:
    """Given the image's `shape`, a tile whose middle would lie past the rim is moved inside."""
    corner = [cell * stride + stride // 2 - size // 2 for cell in (row, column)]
    for axis, length in enumerate(shape[-2:] if shape else ()):
        if corner[axis] + size // 2 >= length:
            corner[axis] = starts(length, size, length)[-1]
    return Window(corner[0], corner[0] + size, corner[1], corner[1] + size)


def centred(shape: tuple[int, ...], size: tuple[int, int]) -> Window:
    top, left = (shape[-2] - size[0]) // 2, (shape[-1] - size[1]) // 2
    return Window(top, top + size[0], left, left + size[1])


def pixels(window: Window) -> Points:
    return np.arange(window.top, window.bottom), np.arange(window.left, window.right)


def reach(size: int, stride: int) -> int:
    """How many cells to each side of its own a tile touches."""
    return max(0, math.ceil((size - stride) / (2 * stride)))


def starts(length: int, size: int, most_step: int) -> list[int]:
    """Evenly spaced pieces of `size` that cover `length`. One that is too long sticks out at both ends."""
    if length <= size:
        return [(length - size) // 2]
    return np.linspace(0, length - size, math.ceil((length - size) / most_step) + 1).round().astype(int).tolist()


def covering(shape: tuple[int, ...], size: tuple[int, int], most_step: int, near: Window | None = None) -> list[Window]:
    """Such pieces of an image, or those of them that touch a window."""
    near = near or Window.whole(shape)
    tops = [top for top in starts(shape[-2], size[0], most_step) if near.top - size[0] < top < near.bottom]
    lefts = [left for left in starts(shape[-1], size[1], most_step) if near.left - size[1] < left < near.right]
    return [Window(top, top + size[0], left, left + size[1]) for top in tops for left in lefts]
