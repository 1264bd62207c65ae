"""Writing a prediction's probabilities and classes, block by block."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from hsitool.algorithms.grid import MOST_POINTS
from hsitool.algorithms.windows import Window, tiles
from hsitool.stores import images
from hsitool.stores.store import create_array, write_array, write_group

_SHARD_VALUES, _CHUNK, _SMALLEST_LEVEL = 1 << 25, 256, 512


class Canvas:
    """What is never painted is NaN and no-data, and takes no room.

    With no `block` it is a pyramid, each level of which holds every second pixel of the one before.
    """

    def __init__(
        self,
        folder: Path,
        shape: tuple[int, int],
        codes: np.ndarray,
        decide: Callable[[np.ndarray], np.ndarray],
        block: tuple[int, int] | None,
    ) -> None:
        self._folder, self._codes, self._decide = folder, codes, decide
        self._painted: list[Window] = []
        self.shape, self.unclassified = (len(codes) - 1, *shape), 0
        self._levels: list[tuple[Any, Any]] = []
        if block:
            array = images.create_image(folder, self.shape, np.float32, block)
            self._levels.append((array, np.empty(shape, codes.dtype)))
        else:
            side = max(1, math.isqrt(_SHARD_VALUES // self.shape[0]) // (2 * _CHUNK)) * 2 * _CHUNK
            for level in range(1 + max(1, math.ceil(math.log2(max(shape) / _SMALLEST_LEVEL)))):
                self._levels.append(self._create_level(level, side))
        self.blocks = tiles(shape, images.shard_shape(self._levels[0][0]))
        small = (n for n, (_, classes) in enumerate(self._levels) if math.prod(classes.shape) <= MOST_POINTS)
        self.scored_level = next(small, len(self._levels) - 1)

    def _create_level(self, level: int, side: int) -> tuple[Any, Any]:
        count, shape = self.shape[0], tuple(math.ceil(length / 2**level) for length in self.shape[1:])
        chunks, shards = (_CHUNK, _CHUNK), (side, side)
        probabilities = create_array(
            self._folder / str(level),
            (count, *shape),
            np.float32,
            chunks=(count, *chunks),
            shards=(count, *shards),
            axes=("c", "y", "x"),
            fill=np.nan,
        )
        place, codes = self._folder / "labels" / "classes" / str(level), self._codes
        return probabilities, create_array(
            place, shape, codes.dtype, chunks=chunks, shards=shards, axes=("y", "x"), fill=int(codes[-1])
        )

    def paint(self, block: Window, probabilities: np.ndarray) -> None:
        """One of `blocks`, from any thread."""
        classes = self._codes[self._decide(probabilities)]
        classes[np.isnan(probabilities[0])] = self._codes[-1]
        for array, values in zip(self._levels[0], (probabilities, classes), strict=True):
            array[..., *block.slices] = values
        self._painted.append(block)

    def paint_rows(self, pieces: Iterable[np.ndarray]) -> None:
        """Everything, from pieces of the full width, top to bottom."""
        source, held = iter(pieces), list[np.ndarray]()
        for strip in tiles(self.shape, (self.blocks[0].bottom, self.shape[2])):
            while sum(piece.shape[1] for piece in held) < strip.shape[0]:
                held.append(next(source))
            values = np.concatenate(held, 1)
            self.paint(strip, values[:, : strip.shape[0]])
            held = [values[:, strip.shape[0] :]]

    def finish(self, planes: dict[str, np.ndarray], pixel_size_um: float | None, scale: float) -> dict[str, Any]:
        """Write the coarser levels, and `planes` of the scored one. `scale` is a pixel's side in the image's pixels.

        It returns the OME metadata.
        """
        painted = self._painted
        for fine, coarse in zip(self._levels, self._levels[1:], strict=False):
            side = images.shard_shape(coarse[0])
            cells = {(block.top // side[0] // 2, block.left // side[1] // 2) for block in painted}
            painted = [b for b in tiles(coarse[1].shape, side) if (b.top // side[0], b.left // side[1]) in cells]
            for block in painted:
                for source, target in zip(fine, coarse, strict=True):
                    values = np.empty((*target.shape[:-2], *block.shape), target.dtype)
                    for part in tiles(block.shape, (side[0] // 2, side[1] // 2)):
                        under = Window(*(2 * end for end in part.moved(block.top, block.left))).clipped(source.shape)
                        values[..., *part.slices] = source[..., *under.slices][..., ::2, ::2]
                    target[..., *block.slices] = values
        scales = [scale * 2**level for level in range(len(self._levels))]
        if isinstance(classes := self._levels[0][1], np.ndarray):
            self.unclassified = int(np.count_nonzero(classes == self._codes[-1]))
            images.write_labels(self._folder, {"classes": classes} | planes, pixel_size_um, scale)
        else:  # OME wants a label image at every level, and these are of one
            images.describe_labels(self._folder, ["classes"], pixel_size_um, scales)
            write_group(self._folder / "scoring")
            for name, plane in planes.items():
                write_array(self._folder / "scoring" / name, plane, ("y", "x"))
        return images.multiscales("cyx", pixel_size_um, scales)
