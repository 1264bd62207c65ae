"""How each picture of a prediction fared."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from hsitool.algorithms.splits import TEST
from hsitool.algorithms.windows import Window
from hsitool.steps.truth import Case
from hsitool.stores.cube import Cube
from hsitool.stores.facts import Picture

_POINTS_AT_ONCE = 1 << 22


class Verdict(NamedTuple):
    case: Case
    number: int  # in the stack
    picture: Picture | None  # None for a photo on its own
    scored: int
    accuracy: float
    truth: int | None  # of a mask, the highest id
    called: int | None  # this and its probability are only a classifier's
    probability: float

    @property
    def name(self) -> str:
        return (self.picture or self.case.facts).name

    @property
    def merit(self) -> tuple[float, float]:
        """Least for the surest mistake."""
        return self.accuracy, self.probability if self.accuracy else -self.probability

    def alone(self) -> Case:
        return self.case.of({self.number: self.picture}) if self.picture else self.case

    def cube(self, whole: Cube | None) -> Cube | None:
        """Its own picture, from its case's `cube`."""
        return whole.cubes()[self.number] if whole else None


def verdicts(case: Case, common: np.ndarray | None = None) -> list[Verdict]:
    """For each picture of a stack, or for one that was classified whole. Only what is `common` is scored."""
    if not case.prediction.is_stack:
        return list(_judge(case, case, {0: None}, common))
    pictures, found = iter(case.pictures.items()), list[Verdict]()
    rows = case.prediction["shape"][1] // case.prediction["pictures"]
    while some := dict(islice(pictures, math.ceil(_POINTS_AT_ONCE / (rows * case.prediction.shape[1])))):
        own = None if common is None else common[len(found) * rows : (len(found) + len(some)) * rows]
        found += _judge(case, case.of(some), {**some}, own)
    return found


def _judge(case: Case, part: Case, pictures: dict[int, Picture | None], common: np.ndarray | None) -> Iterator[Verdict]:
    prediction, count = part.prediction, len(pictures)
    labels, called = part.labels(), prediction.called()
    scored = (prediction.split() == TEST) & (labels >= 0) & (called != prediction["no_data"])
    scored &= True if common is None else common
    totals, right = (plane.reshape(count, -1).sum(1).tolist() for plane in (scored, scored & (labels == called)))
    truths = labels.reshape(count, -1).max(1).tolist()
    answers: list[tuple[int | None, float]] = [(None, 0)] * count
    if case.unit == "pictures":
        found = prediction.probabilities(Window(0, count, 0, 1))[..., 0]
        for place, id_ in enumerate(called[:, 0].tolist()):
            if id_ != prediction["no_data"]:
                answers[place] = id_, float(found[prediction["classes"].index(id_), place])
    for item, total, hits, truth, answer in zip(pictures.items(), totals, right, truths, answers, strict=True):
        yield Verdict(case, *item, total, hits / (total or 1), truth if truth >= 0 else None, *answer)
