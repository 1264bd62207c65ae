"""Label masks and split masks, from polygons or any format that holds an image."""

import re
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from hsitool.algorithms.polygons import Polygons
from hsitool.algorithms.resampling import framed
from hsitool.algorithms.windows import Window
from hsitool.errors import HsiError, by, reading
from hsitool.formats.axes import Hint, settle_axes
from hsitool.formats.polygons import SUFFIXES, check_on_image, read_polygons
from hsitool.formats.raster import Oriented, Raster, Request
from hsitool.formats.readers import read_raster
from hsitool.stores.cube import Cube
from hsitool.stores.facts import Facts
from hsitool.stores.outputs import digest, stamp
from hsitool.stores.slide import Slide, check_plane, truth_at


@dataclass(frozen=True)
class Mask:
    """A file of class ids. It is read again when needed, so that a study's masks are never all in memory."""

    path: Path
    var: tuple[str, ...]
    shape: tuple[int, int]
    identity: str
    files: tuple[Path, ...]
    class_names: dict[int, str]
    zero: str | None
    history: list[dict[str, Any]] = field(default_factory=list)
    framing: tuple[str, ...] = ()  # what makes it fit a cropped or resized image
    polygons: Polygons | None = None  # which have no `shape` until they follow an image

    @classmethod
    def open(cls, path: Path, var: tuple[str, ...] = ()) -> "Mask":
        if path.suffix.lower() in SUFFIXES:
            polygons, names = read_polygons(path)
            return cls(path, var, (0, 0), stamp([path]), (path,), names, None, polygons=polygons)
        raster = read_raster(path, Request(2, var))
        shape = Oriented(raster, _axes(path, raster)).shape[1:]
        identity = digest([stamp(raster.files), var])
        zero = "unlabelled" if raster.no_data == 0 else raster.zero
        return cls(path, var, shape, identity, tuple(raster.files), raster.class_names, zero)

    def following(self, facts: Facts, shape: tuple[int, ...]) -> "Mask":
        """For an image of `shape`: a mask of a size that it once had is cropped and resized as it was.

        Polygons are always in the pixels of the original. For a slide, `shape` is that of its finest level.
        """
        if polygons := self.polygons:
            if any(self.shape):
                return self
            sizes = [*facts.earlier_sizes, [*shape[-2:]]]
            check_on_image(self.path, polygons, facts.original, tuple(sizes[0]))
            for text, (old, new) in zip(facts.framing, pairwise(sizes), strict=True):
                if crop := re.match(r"crop (\d+):\d+,(\d+)", text):
                    polygons = polygons.mapped((int(crop[1]), int(crop[2])), (1, 1))
                else:
                    polygons = polygons.mapped((0, 0), (new[0] / old[0], new[1] / old[1]))
            return replace(self, shape=(shape[-2], shape[-1]), polygons=polygons)
        if [*self.shape] not in facts.earlier_sizes:
            return self
        since = facts.framing[facts.earlier_sizes.index([*self.shape]) :]
        return replace(self, shape=(shape[-2], shape[-1]), framing=tuple(since))

    def fitted(self, image: Path | str, facts: Facts, shape: tuple[int, ...]) -> "Mask":
        """`following`, for a mask that nothing but its size ties to the image."""
        mask = self.following(facts, shape)
        if self.shape == mask.shape and mask.framing:
            raise HsiError(
                f"{image} was {by(self.shape)} both before and after `{' | '.join(mask.framing)}`, so the mask "
                f"{self.path} could be of either. Attach it with `import` before `select`."
            )
        mask.check_fits(image, shape)
        return mask

    def check_fits(self, image: Path | str, shape: tuple[int, ...]) -> None:
        if self.shape != shape[-2:]:
            advice = "Transpose it, or check --axes" if self.shape[::-1] == shape[-2:] else "Give that image's own mask"
            raise HsiError(f"the mask {self.path} is {by(self.shape)}, but {image} is {by(shape[-2:])}. {advice}.")

    def read(self) -> np.ndarray:
        """Integer (y, x) ids. NaN and no-data become -1."""
        if self.polygons:
            check_plane(self.path, self.shape)
            return self.at(np.arange(self.shape[0]), np.arange(self.shape[1]))
        return framed(self._read_whole(), self.framing)

    def at(self, rows: np.ndarray, columns: np.ndarray, downsample: float = 1.0) -> np.ndarray:
        """The ids where these rising rows and columns cross, whose pixels are `downsample` times as wide as its own."""
        return truth_at(self.polygons or self.read, rows, columns, downsample)

    def attached(self, cube: Cube) -> Cube:
        """The cube with these labels. Its other facts, and its identity, are the caller's to change."""
        cube = replace(cube, facts=replace(cube.facts, by_name=self.polygons is not None))
        mask = self.fitted(cube.path, cube.facts, cube.full_shape if isinstance(cube, Slide) else cube.shape)
        return (
            cube.with_truth(mask.polygons or mask.read) if isinstance(cube, Slide) else replace(cube, labels=mask.read)
        )

    def is_that_of(self, cube: Cube) -> bool:
        """Whether these are the labels that a cube or slide carries."""
        truth = cube.truth if isinstance(cube, Slide) else cube.labels
        if not truth or (self.polygons and self.class_names != cube.facts.class_names):
            return False
        if isinstance(truth, Polygons):
            ours = self.polygons
            return bool(ours and np.array_equal(ours.edges, truth.edges) and np.array_equal(ours.ids, truth.ids))
        size = cube.full_shape if isinstance(cube, Slide) else cube.shape
        return np.array_equal(self.following(cube.facts, size).read(), truth())

    def _read_whole(self) -> np.ndarray:
        raster = read_raster(self.path, Request(2, self.var))
        values = Oriented(raster, _axes(self.path, raster))
        with reading(self.path):
            channels = values.decode(values(Window.whole(values.shape)))
        ids = channels[0]
        if len(channels) > 4 or not all(np.array_equal(other, ids, True) for other in channels[1:3]):
            raise HsiError(
                f"the mask {self.path} has {len(channels)} channels that differ. "
                "Save it with one class id a pixel, as a grey or palette PNG."
            )
        if raster.lossy:
            return _black_and_white(self.path, ids)
        if ids.dtype.kind == "f":
            ids = np.nan_to_num(ids, nan=-1)
        if (ids != np.rint(ids)).any() or ids.max() > np.iinfo(np.int32).max - 1:
            raise HsiError(f"the mask {self.path} holds values that are not class ids. Save whole numbers below 2³¹.")
        return ids if ids.dtype.kind in "iu" and ids.itemsize < 4 else ids.clip(-1).astype(np.int32)


def _axes(path: Path, raster: Raster) -> str:
    return settle_axes(path, raster, None, Hint(bands=1))


def _black_and_white(path: Path, grey: np.ndarray) -> np.ndarray:
    """Undo JPEG's blur. Grey that is wider than a blurred edge is a third class, which cannot be recovered."""
    from scipy.ndimage import minimum_filter

    if 0 < grey.max() <= 127 or minimum_filter((grey > 31) & (grey < 224), 11, mode="constant").any():
        raise HsiError(f"the mask {path} is a JPEG that is not black and white. Save it as a PNG.")
    return (grey > 127) * np.uint8(255)
