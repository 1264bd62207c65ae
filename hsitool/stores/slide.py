"""The slide: a cube that is too large to convert, and so is read from its own file."""

from dataclasses import dataclass

from hsitool.stores.cube import Cube


@dataclass(frozen=True, kw_only=True)
class Slide(Cube):
    downsample: float = 1.0  # the side of a pixel, in those of the finest level
