"""Copy a patch set's patches out, for other programs."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hsitool.algorithms import grid
from hsitool.algorithms.windows import Window, tiles
from hsitool.errors import HsiError
from hsitool.steps.tiling import Tiling
from hsitool.stores.cube import Cube
from hsitool.stores.images import BLOCK_VALUES
from hsitool.stores.patches import write_copies

MOST_GIGABYTES = 10


def write_patches(folder: Path, cubes: Sequence[Cube], tiling: Tiling, count: int) -> None:
    """In the index's order, and zero-padded at the rim. Of a whole picture, the middle is taken."""
    size, is_labelled = tiling.size, any(cube.is_labelled for cube in cubes)
    if tiling.is_sampled and (gigabytes := 12e-9 * count * size**2) > MOST_GIGABYTES:
        raise HsiError(
            f"--materialize would copy all {count:,} candidates for random tiles, {gigabytes:,.0f} GB. "
            "Give a --stride, or leave it out: training needs no copy."
        )

    def chosen(cube: Cube) -> np.ndarray:
        return tiling.labels(cube) >= 0 if is_labelled else tiling.usable(cube)

    def windows() -> Iterator[tuple[Cube, Window]]:
        for cube in cubes:
            for y, x in np.argwhere(chosen(cube)).tolist():
                if tiling.is_whole(cube):
                    picture = cube.cubes()[y]
                    yield picture, grid.centred(picture.shape, (size, size))
                else:
                    yield cube, grid.tile(y, x, tiling.stride, size, cube.shape if tiling.target == "class" else None)

    if tiling.target == "center":
        batches: Iterator[np.ndarray] = (batch for cube in cubes for batch in _around_pixels(cube, chosen(cube), size))
    else:
        batches = (cube.read_padded(window, 0)[None] for cube, window in windows())
    write_copies(folder / "patches", batches, (count, cubes[0].shape[0], size, size), np.float32, ("patch", *"cyx"))
    if tiling.target == "mask":
        masks = (tiling.classes.within(cube, window)[None] for cube, window in windows())
        write_copies(folder / "masks", masks, (count, size, size), np.int32, ("patch", *"yx"))


def _around_pixels(cube: Cube, chosen: np.ndarray, size: int) -> Iterator[np.ndarray]:
    bands, _, width = cube.shape
    step = max(1, BLOCK_VALUES // (bands * size * size))
    for window in tiles(cube.shape, (max(1, BLOCK_VALUES // (bands * width)), width)):
        y, x = np.nonzero(chosen[window.slices])
        views = sliding_window_view(cube.read_padded(window.grown(size // 2), 0), (size, size), (1, 2))
        for start in range(0, len(y), step):
            yield views[:, y[start : start + step], x[start : start + step]].swapaxes(0, 1)
