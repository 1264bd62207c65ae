"""Fill holes from their rims, by Telea's fast marching (2004)."""

import cv2
import numpy as np

RADIUS = 3
# OpenCV adds up to two units to each value that it fills in, whatever their scale.
_SPAN = 60_000


def components(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pieces of a sparse mask of bytes, numbered from 1, and each number's top, bottom, left and right.

    OpenCV's own statistics visit every pixel, and take several times as long.
    """
    count, labels = cv2.connectedComponents(mask.view(np.uint8))
    pixels = np.flatnonzero(mask.view(bool))
    numbers, boxes = labels.ravel()[pixels].astype(np.intp), np.zeros((4, count), np.intp)
    boxes[::2, 1:] = max(mask.shape)
    for low, high, places in zip(boxes[::2], boxes[1::2], np.divmod(pixels, mask.shape[1]), strict=True):
        np.minimum.at(low, numbers, places)
        np.maximum.at(high, numbers, places + 1)
    return labels, boxes.T


def reach(holes: np.ndarray) -> int:
    """A margin that holds the far rim of any hole that a window cuts."""
    return 2 * int(cv2.distanceTransform(holes.astype(np.uint8), cv2.DIST_L2, 3).max()) + 8 * RADIUS


def inpaint(cube: np.ndarray, holes: np.ndarray) -> np.ndarray:
    """A (band, y, x) cube with the pixels of a boolean (y, x) mask filled in. All others stay exact, NaN included."""
    result = cube.copy(order="K")
    # OpenCV's time grows with the picture's area, so each cluster of holes is cut out with its rim.
    rims = cv2.dilate(holes.astype(np.uint8), np.ones((2 * RADIUS + 5,) * 2, np.uint8))
    clusters, boxes = components(rims)
    for number, (top, bottom, left, right) in enumerate(boxes[1:], 1):
        box = np.s_[top:bottom, left:right]
        own = holes[box] & (clusters[box] == number)
        part = result[:, *box]
        if cube.dtype == np.uint8 and len(cube) == 3:
            filled = cv2.inpaint(part.transpose(1, 2, 0), own.view(np.uint8), RADIUS, cv2.INPAINT_TELEA)
            part[:, own] = filled[own].T
        else:
            for band in part:
                _fill(band, own, holes[box])
    return result


def _fill(band: np.ndarray, own: np.ndarray, holes: np.ndarray) -> None:
    unknown = own | np.isnan(band)
    if not (known := band[~(unknown | holes)]).size:
        return
    low, high = float(known.min()), float(known.max())
    step = (high - low) / _SPAN or 1
    scaled = np.where(unknown, 0, (band.astype(float) - low) / step).astype(np.float32)
    filled = cv2.inpaint(scaled, unknown.view(np.uint8), RADIUS, cv2.INPAINT_TELEA)[own]
    filled = (filled.astype(float) * step + low).clip(low, high)
    band[own] = filled if band.dtype.kind == "f" else np.rint(filled)
