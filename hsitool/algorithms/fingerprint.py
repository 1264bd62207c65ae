"""Recognise an image by its values, whatever its file's name, format or data type."""

import hashlib
from threading import Lock

import numpy as np

from hsitool.algorithms.windows import Window


class Fingerprint:
    """A hash of the sums of float32 bit patterns along each row and column.

    Every value counts, and the sums are exact, so neither the size nor the order of the blocks matters.
    """

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self._shape = shape
        self._rows, self._columns = (np.zeros(length, "<u8") for length in shape[1:])
        self._lock = Lock()

    def add(self, window: Window, values: np.ndarray) -> None:
        plane = np.zeros(window.shape, np.uint32)
        for band in values:
            plane += band.astype(np.float32, copy=False).view(np.uint32)
        with self._lock:
            self._rows[window.slices[0]] += plane.sum(1, np.uint64)
            self._columns[window.slices[1]] += plane.sum(0, np.uint64)

    def digest(self) -> str:
        parts = np.array(self._shape, "<u8"), self._rows, self._columns
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:32]
