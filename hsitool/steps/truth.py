"""The labels that predictions are held against."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hsitool.algorithms.splits import TEST
from hsitool.errors import HsiError, UsageError, check_choice
from hsitool.formats.masks import Mask
from hsitool.formats.sources import facts_in
from hsitool.formats.study import Row, is_table
from hsitool.steps.classes import ASK_ZERO, class_id, without_unlabelled
from hsitool.steps.studies import find_rows
from hsitool.stores.facts import ZEROS, Facts
from hsitool.stores.prediction import Prediction
from hsitool.stores.store import PathLike


@dataclass(frozen=True)
class Case:
    """A prediction, and the labels and facts that now hold for its image."""

    prediction: Prediction
    facts: Facts
    zero: str | None
    mask: Mask | None = None

    def labels(self) -> np.ndarray:
        """(y, x) ids, -1 where unlabelled."""
        prediction, name = self.prediction, self.facts.image_class
        if self.mask:
            self.mask.check_fits(prediction.path, prediction.shape)
        if (truth := self.mask.read() if self.mask else prediction.plane("truth")) is None:
            if name and (whole := class_id(name, prediction.class_names)) < 0:
                raise HsiError(
                    f"{self.facts.name} is of class {name!r}, which the model does not know. Check the table."
                )
            return np.full(prediction.shape, whole if name else -1, np.int32)
        zero = self.zero or prediction["zero"] or (self.mask and self.mask.zero) or self.facts.zero
        if not zero and (truth == 0).any():
            raise HsiError(f"the labels of {self.facts.name} hold 0, which the model's study did not. {ASK_ZERO}")
        return without_unlabelled(truth, zero)

    def scorable(self) -> np.ndarray:
        """The labelled pixels that the model has not seen."""
        return (self.prediction.split() == TEST) & (self.labels() >= 0)


def cases(
    predictions: Sequence[Prediction], labels: PathLike | None, zero: str | None, var: tuple[str, ...] = ()
) -> list[Case]:
    """`labels`, a mask or a study table, replaces what the predictions carry."""
    check_choice("--zero", zero, ZEROS)
    found = [Case(prediction, prediction.facts, zero) for prediction in predictions]
    if not labels:
        return found
    images = {case.facts.fingerprint: case.facts for case in found}
    if not is_table(Path(labels)):
        if len(images) > 1:
            raise UsageError(
                f"a mask is for one image, but there are {len(images)}. Use a study table: --labels study.csv."
            )
        return [replace(case, mask=Mask.open(Path(labels), var)) for case in found]
    rows = dict(zip(images, find_rows(list(images.values()), Path(labels))[0], strict=True))
    return [_from_row(case, rows[case.facts.fingerprint], var) for case in found]


def _from_row(case: Case, row: Row, var: tuple[str, ...]) -> Case:
    path = row.file("labels")
    return replace(case, facts=replace(case.facts, **facts_in(row)), mask=Mask.open(path, var) if path else None)
