"""From the ids in users' masks, and the names in their tables, to the classes of a study."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hsitool.algorithms.splits import count_classes
from hsitool.errors import HsiError, listing
from hsitool.progress import log
from hsitool.stores.cube import Cube

MOST_CLASSES = 256
ASK_ZERO = "Give --zero unlabelled if nobody labelled those pixels, or --zero class if 0 is a class."


@dataclass(frozen=True)
class Classes:
    names: dict[int, str]
    zero: str | None  # None where no mask holds a 0 and nobody said

    def labels(self, cube: Cube) -> np.ndarray:
        """A cube's (y, x) class ids, -1 where unlabelled."""
        if cube.labels:
            return without_unlabelled(cube.labels(), self.zero)
        return np.full(cube.shape[1:], class_id(cube.facts.image_class, self.names), np.int32)


def without_unlabelled(mask: np.ndarray, zero: str | None) -> np.ndarray:
    labels = mask.astype(np.int32)
    labels[labels < (zero == "unlabelled")] = -1
    return labels


def class_id(name: str | None, names: Mapping[int, str]) -> int:
    """The id for a cell of the `class` column, which holds an id or a name; -1 if it is neither."""
    if name and name.isdecimal():
        return int(name)
    return next((id_ for id_, known in names.items() if name and known.casefold() == name.casefold()), -1)


def settle_classes(cubes: Sequence[Cube], zero: str | None) -> Classes:
    """Decide, once for the whole study, what the classes are called and what 0 means."""
    names: dict[int, str] = {}
    values: set[int] = set()
    for cube in cubes:
        values.update(count_classes(cube.labels()) if cube.labels else ())
        if len(values) > MOST_CLASSES:
            raise HsiError(f"the labels of {cube.path} hold over {MOST_CLASSES} different values. Is that a mask?")
        for id_, name in cube.facts.class_names.items():
            if names.setdefault(id_, name).casefold() != name.casefold():
                raise HsiError(
                    f"class {id_} is {name!r} in {cube.path} but {names[id_]!r} elsewhere. Make the masks agree."
                )
    whole = sorted(
        {cube.facts.image_class for cube in cubes if cube.facts.image_class and not cube.labels},
        key=lambda name: (name.casefold(), name),
    )
    values.update(int(name) for name in whole if name.isdecimal() and int(name))
    for name in whole:
        if class_id(name, names) < 0:
            if values - {0, *names}:
                raise HsiError(
                    f"which of the ids {listing(sorted(values))} is the class {name!r}? Put its id in the table."
                )
            names[max(names, default=0) + 1] = name
    return Classes(names, _settle_zero(cubes, values, zero))


def _settle_zero(cubes: Sequence[Cube], values: set[int], zero: str | None) -> str | None:
    declared = {zero} if zero else {cube.facts.zero for cube in cubes if cube.facts.zero}
    if len(declared) > 1:
        raise HsiError(f"the cubes disagree on what label 0 means. {ASK_ZERO}")
    if 0 not in values:
        return next(iter(declared), None)
    if not declared and len(values) != 2:
        raise HsiError(f"the masks hold {listing(sorted(values))}, and nothing says what 0 means. {ASK_ZERO}")
    zero, why = (declared.pop(), "as declared") if declared else ("class", "since the masks hold two values")
    log.info(f"label 0 is {'a class' if zero == 'class' else zero}, {why}")
    return zero
