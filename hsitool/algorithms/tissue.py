"""Tell stained tissue from glass."""

import cv2
import numpy as np

# OpenCV's hues run from 0 to 180, and its saturations to 255.
_GREEN, _NEAR_GREEN = 60, 30
_PINK, _NEAR_PINK = 155, 30
_CLEAR, _TINTED = 16, 36  # the most saturation of any glass, and of glass that is not the colour of eosin
_PALE = 24  # pink beyond this is tissue, however tinted the glass
_LEAST_CHROMA = 8
_GAP_UM, _HOLE_UM2, _SPECK_UM2 = 16, 10_000, 1_000


def tissue_mask(overview: np.ndarray, pixel_size_um: float) -> np.ndarray:
    """The (y, x) tissue of a (3, y, x) uint8 picture: what passes Otsu's threshold on both hue and saturation.

    Otsu's method splits any picture in two, so both thresholds are kept near the colour of glass. Hue is counted from
    green, either way round, so that blue, red and brown lie on one side. Grey and unstained tissue is missed, and green
    is taken for ink unless most of what is coloured is green.
    """
    hue, saturation, value = cv2.split(cv2.cvtColor(cv2.merge(list(overview)), cv2.COLOR_RGB2HSV))
    is_pink = _hue_from(_PINK)[hue] <= _NEAR_PINK
    may_be_glass = (saturation <= _CLEAR) | ((saturation <= _TINTED) & ~is_pink)
    glass = np.median(saturation[may_be_glass]) if may_be_glass.any() else 0
    coloured = saturation > np.clip(_otsu(saturation), max(glass + 10, _CLEAR), glass + 20)
    coloured |= is_pink & (saturation > _PALE)
    coloured &= value - overview.min(0) >= _LEAST_CHROMA  # near black, saturation is noise
    hue = _hue_from(_GREEN)[hue]
    stained = coloured & (hue > min(_otsu(hue), _NEAR_GREEN))
    return _cleaned(stained if 2 * stained.sum() > coloured.sum() else coloured, pixel_size_um)


def _hue_from(origin: int) -> np.ndarray:
    return abs((np.arange(180) - origin + 90) % 180 - 90).astype(np.uint8)


def _otsu(plane: np.ndarray) -> float:
    return cv2.threshold(plane, 0, 1, cv2.THRESH_OTSU)[0]


def _cleaned(mask: np.ndarray, pixel_size_um: float) -> np.ndarray:
    side = 2 * max(1, round(_GAP_UM / 2 / pixel_size_um)) + 1
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))
    mask = _without_small(mask, max(_SPECK_UM2 / 10 / pixel_size_um**2, 2))  # or closing would join dust
    mask = cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_CLOSE, disc).view(bool)
    mask = ~_without_small(~mask, _HOLE_UM2 / pixel_size_um**2)
    return _without_small(mask, max(_SPECK_UM2 / pixel_size_um**2, 4))


def _without_small(mask: np.ndarray, pixels: float) -> np.ndarray:
    """Nothing that fills a tenth of the picture is small."""
    _, parts, sizes, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=4)
    return mask & (sizes[:, cv2.CC_STAT_AREA] >= min(pixels, mask.size / 10))[np.asarray(parts, np.int32)]
