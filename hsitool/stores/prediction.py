"""The prediction store: probabilities and classes of every pixel, with all that is needed to score them."""

from functools import cached_property

import numpy as np

from hsitool.algorithms.splits import TEST
from hsitool.stores.facts import Facts, by_id
from hsitool.stores.store import Store


class Prediction(Store):
    kind = "prediction"

    @cached_property
    def facts(self) -> Facts:
        return Facts.load(self["facts"], self)

    @property
    def shape(self) -> tuple[int, int]:
        return self["shape"][1], self["shape"][2]

    @property
    def class_names(self) -> dict[int, str]:
        return by_id(self["class_names"])

    def plane(self, name: str) -> np.ndarray | None:
        """`classes`, `truth`, `split` or `reached`, if it is there."""
        return self.read(f"labels/{name}/0") if name in self["planes"] else None

    def by_subject(self) -> list["Prediction"]:
        """A stack's prediction as one for each subject. Any other is of one subject already."""
        return [self]

    def split(self) -> np.ndarray:
        """The part of each pixel. All of an image that is new to the model is test."""
        split = self.plane("split")
        return np.full(self.shape, TEST, np.uint8) if split is None else split


def class_codes(classes: list[int]) -> np.ndarray:
    """The class ids and then the no-data id, in the smallest type that holds them."""
    no_data = 0 if 0 not in classes else max(255, classes[-1] + 1)
    return np.array([*classes, no_data], np.min_scalar_type(max(no_data, classes[-1])))
