"""`denoise --method inpaint`: which pixels of a cube to fill in."""

import math
from collections.abc import Sequence

import numpy as np

from hsitool.algorithms.inpainting import inpaint, reach
from hsitool.algorithms.overlays import find_text
from hsitool.algorithms.windows import Window, tiles
from hsitool.errors import HsiError, by
from hsitool.formats.masks import Mask
from hsitool.stores import images
from hsitool.stores.cube import Cube, Edit

_MOST_PIXELS = 100_000_000  # the search for text holds several planes of the picture


class Inpainter:
    """Fills in what the mask covers, or without one the text of each cube."""

    def __init__(self, mask: Mask | None, steps: Sequence[str]) -> None:
        self._mask, self._steps = mask, steps
        self._given: dict[tuple[str, ...], np.ndarray] = {}

    def __call__(self, cube: Cube) -> Edit:
        holes = self._masked(self._mask, cube) if self._mask else find_text(_as_photo(cube))
        if not holes.any():
            return Edit(cube, steps=self._steps)
        if holes.all():
            raise HsiError(f"all of {cube.path} would be filled in. Give a --mask that is 0 on the pixels to keep.")
        margin = reach(holes)

        def transform(window: Window, values: np.ndarray) -> np.ndarray:
            return inpaint(values, holes[window.grown(margin).clipped(cube.shape).slices])

        return Edit(cube, transform, margin, self._steps, dtype=cube.dtype)

    def _masked(self, mask: Mask, cube: Cube) -> np.ndarray:
        mask = mask.fitted(cube.path, cube.facts, cube.shape)
        if mask.framing not in self._given:  # once for a whole stack
            self._given[mask.framing] = mask.read() != 0
        return self._given[mask.framing]


def _as_photo(cube: Cube) -> np.ndarray:
    """uint8 RGB or grey. Other values are stretched to the brightest, and other bands are averaged."""
    if math.prod(cube.shape[1:]) > _MOST_PIXELS:
        raise HsiError(f"{cube.path} is {by(cube.shape[1:])}, too large to search for text. Crop it, or give --mask.")
    if cube.dtype == np.uint8 and cube.shape[0] in (1, 3):
        return cube.read(Window.whole(cube.shape))
    photo = np.empty((3 if cube.shape[0] == 3 else 1, *cube.shape[1:]), np.float32)
    for window in tiles(cube.shape, images.block_shape(cube.shape)):
        values = np.nan_to_num(cube.read(window)).clip(0)
        photo[:, *window.slices] = values if len(values) == 3 else values.mean(0)
    return np.rint(photo * (255 / (photo.max() or 1))).astype(np.uint8)
