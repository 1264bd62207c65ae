"""An image as 8-bit red, green and blue, for people to look at."""

from collections.abc import Sequence

import cv2
import numpy as np

from hsitool.algorithms.windows import Window, tiles
from hsitool.errors import HsiError
from hsitool.stores.cube import Cube
from hsitool.stores.images import block_shape
from hsitool.stores.slide import Slide
from hsitool.threads import threaded

OVERVIEW_SIDE = 2048
_RGB_NM = (640, 550, 460)


def is_photo(cube: Cube) -> bool:
    """Grey or RGB, and so without a spectrum to speak of."""
    return cube.shape[0] in (1, 3) and not cube.facts.wavelengths_nm


def is_true_colour(cube: Cube) -> bool:
    return is_photo(cube) and cube.dtype == np.uint8


def shown_bands(cube: Cube, bands: Sequence[int] | None = None) -> list[int]:
    """Those for red, green and blue, counted from 0. `bands` are counted from 1."""
    count, wavelengths = cube.shape[0], cube.facts.wavelengths_nm
    if bands:
        if len(bands) != 3 or not all(1 <= band <= count for band in bands):
            raise HsiError(f"{cube.path} has bands 1 to {count}. Give --bands as three of them: red,green,blue.")
        return [band - 1 for band in bands]
    if wavelengths and min(wavelengths) < 500 and max(wavelengths) > 600:
        return [int(abs(np.array(wavelengths) - nm).argmin()) for nm in _RGB_NM]
    return [0, 1, 2] if count == 3 and not wavelengths else [count * 3 // 4, count // 2, count // 8]


def in_colour(
    cube: Cube, bands: Sequence[int] | None = None, *, window: Window | None = None, side: int | None = None
) -> np.ndarray:
    """(y, x, 3) pixels of a window or of everything, shrunk to at most `side`. A whole slide always is.

    A photo of 8 bits keeps its colours. Otherwise each band is stretched from its 1st to its 99th percentile.
    """
    chosen = shown_bands(cube, bands)
    if isinstance(cube, Slide) and not window:
        planes = cube.overview(side or OVERVIEW_SIDE)[chosen]
    else:
        whole = window or Window.whole(cube.shape)
        planes = np.empty((3, *whole.shape), np.uint8 if is_true_colour(cube) else np.float32)

        def keep(part: Window) -> None:
            planes[:, *part.slices] = cube.read(part.moved(whole.top, whole.left))[chosen]

        list(threaded(keep, tiles(whole.shape, block_shape(cube.shape))))
    for plane in planes if planes.dtype != np.uint8 else ():
        valid = plane[~np.isnan(plane)]
        low, high = np.percentile(valid, (1, 99)) if len(valid) else (0, 1)
        plane[:] = np.nan_to_num((plane - low) * (255 / (high - low or 1))).clip(0, 255)
    pixels = np.ascontiguousarray(planes.transpose(1, 2, 0), np.uint8)
    return shrunk(pixels, side) if side else pixels


def fitted(shape: tuple[int, ...], side: int) -> tuple[int, int]:
    """The height and width with these proportions whose longer is `side`."""
    height, width = (max(1, round(length * side / max(shape[:2]))) for length in shape[:2])
    return height, width


def shrunk(pixels: np.ndarray, side: int) -> np.ndarray:
    if max(pixels.shape[:2]) <= side:
        return pixels
    return cv2.resize(pixels, fitted(pixels.shape, side)[::-1], interpolation=cv2.INTER_AREA)
