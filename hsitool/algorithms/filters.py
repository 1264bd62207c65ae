"""Noise filters."""

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_SORTED_AT_ONCE = 1 << 20


def median(cube: np.ndarray, *, size: int = 3) -> np.ndarray:
    """The size×size median of each band of a float32 or uint8 (band, y, x) cube, with edges replicated.

    NaN stays NaN and does not spread: its neighbours take the median of their valid values.
    """
    if cube.dtype == np.uint8:
        return np.stack([cv2.medianBlur(band, size) for band in cube])
    result = np.empty(cube.shape, np.float32)
    for band, filtered in zip(cube, result, strict=True):
        invalid = np.isnan(band)
        if size > 5:  # OpenCV's limit for floats
            _sort_windows(band, ~invalid, size, filtered)
        else:
            cv2.medianBlur(band, size, filtered)
            if not invalid.any():
                continue
            touched = cv2.dilate(invalid.view(np.uint8), np.ones((size, size), np.uint8)).view(bool)
            _sort_windows(band, touched & ~invalid, size, filtered)
        filtered[invalid] = np.nan
    return result


def _sort_windows(band: np.ndarray, where: np.ndarray, size: int, out: np.ndarray) -> None:
    windows = sliding_window_view(np.pad(band, size // 2, mode="edge"), (size, size))
    pixels = np.flatnonzero(where)
    step = max(1, _SORTED_AT_ONCE // size**2)
    for start in range(0, len(pixels), step):
        y, x = np.divmod(pixels[start : start + step], band.shape[1])
        values = np.sort(windows[y, x].reshape(len(y), -1))  # NaN sorts last
        valid = size**2 - np.isnan(values).sum(1)
        row = np.arange(len(y))
        out[y, x] = (values[row, (valid - 1) // 2] + values[row, valid // 2]) / 2
