"""The stack: many pictures in one store, each with a class or a mask, and a subject."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hsitool.stores.cube import Cube
from hsitool.stores.facts import Picture


@dataclass(frozen=True, kw_only=True)
class Stack(Cube):
    """Its `facts` are what the pictures share. Once it is `fingerprinted`, `shape` holds the largest of them."""

    listed: Sequence[Picture]
    values: Callable[[int], np.ndarray]  # a picture's (band, y, x), by its number
    mask: Callable[[int], np.ndarray] | None = None
    unreadable: Sequence[str] = ()  # a message for each picture that was left out

    @property
    def pictures(self) -> Sequence[Picture]:
        return self.listed

    @property
    def is_labelled(self) -> bool:
        return self.mask is not None or any(picture.image_class for picture in self.listed)
