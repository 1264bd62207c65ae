"""Choose how a study is split, so that by default nothing leaks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hsitool.algorithms import splits
from hsitool.errors import HsiError, UsageError, listing
from hsitool.formats.masks import Mask
from hsitool.progress import log
from hsitool.steps.classes import Classes
from hsitool.stores.cube import Cube

METHODS = ("subject", "image", "blocks", "random")
DEFAULT_FRACTIONS = (70, 10, 20)

# From a cube's number and its labels to its (y, x) parts. It gives the same answer each time it is called.
Splitter = Callable[[int, np.ndarray], np.ndarray]


def parse_fractions(given: str | Sequence[float] | None) -> splits.Fractions:
    """Shares of training, validation and test, as percentages or as fractions of one."""
    try:
        items = given.replace("%", "").replace("/", ",").split(",") if isinstance(given, str) else given
        train, validation, test = map(float, items or DEFAULT_FRACTIONS)
    except ValueError:
        train = validation = test = 0
    total = train + validation + test
    if not (train > 0 and min(validation, test) >= 0 and (abs(total - 100) <= 1 or abs(total - 1) <= 0.011)):
        raise UsageError(f"--fractions cannot be {given}. Give TRAIN,VALIDATION,TEST adding up to 100, like 70,10,20.")
    return train / total, validation / total, test / total


@dataclass(frozen=True)
class Plan:
    cubes: Sequence[Cube]
    classes: Classes
    fractions: splits.Fractions
    radius: int
    seed: int

    def rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *stream])

    def default_method(self) -> str:
        labelled = [cube for cube in self.cubes if cube.is_labelled]
        if any(cube.facts.part is not None for cube in labelled):
            return "table"
        return "blocks" if len(labelled) == 1 or len(set(_subjects(labelled))) == 1 else "subject"

    def splitter(self, method: str, mask: Mask | None) -> Splitter:
        if mask:
            codes = mask.read()
            if codes.max() > splits.TEST:
                raise HsiError(
                    f"{mask.path} holds {codes.max()}. A split mask has 0 unused, 1 train, 2 validation, 3 test."
                )
            return lambda number, labels: np.where(labels >= 0, codes.clip(0), 0).astype(np.uint8)
        if method == "random":
            return lambda number, labels: splits.split_random(labels, self.fractions, self.rng(1, number))
        if method == "blocks":
            return lambda number, labels: splits.split_blocks(labels, self.fractions, self.radius, self.rng(1, number))
        parts = self._parts_from_table() if method == "table" else self._parts_by_unit(method)
        return lambda number, labels: (labels >= 0) * np.uint8(parts[number])

    def capped(self, splitter: Splitter, most: int) -> Splitter:
        """The same split with at most `most` training pixels of each class in the whole study."""
        counts = []
        for number, cube in enumerate(self.cubes):
            labels = self.classes.labels(cube)
            counts.append(splits.count_classes(labels[splitter(number, labels) == splits.TRAIN]))
        keep = splits.share_cap(counts, most, self.rng(2))
        return lambda number, labels: splits.thin_training(
            splitter(number, labels), labels, keep[number], self.rng(3, number)
        )

    def _parts_from_table(self) -> dict[int, int]:
        if unassigned := [cube.facts.name for cube in self.cubes if cube.is_labelled and cube.facts.part is None]:
            raise HsiError(f"the study table gives no split for {listing(unassigned)}. Fill it in, or give --split.")
        tested = {cube.facts.subject for cube in self.cubes if cube.facts.part == splits.TEST}
        if shared := {
            c.facts.subject for c in self.cubes if c.facts.part in (splits.TRAIN, splits.VALIDATION)
        } & tested - {None}:
            log.warning(f"the table's split has these subjects on both sides: {listing(sorted(map(str, shared)))}")
        return {number: cube.facts.part or splits.UNUSED for number, cube in enumerate(self.cubes)}

    def _parts_by_unit(self, method: str) -> dict[int, int]:
        counts = {n: c for n, cube in enumerate(self.cubes) if (c := splits.count_classes(self.classes.labels(cube)))}
        keys = _subjects([self.cubes[number] for number in counts]) if method == "subject" else list(map(str, counts))
        units, unit_of = np.unique(keys, return_inverse=True)
        if len(units) < 2 and self.fractions[2]:
            raise HsiError(f"--split {method} needs two labelled {method}s, but there is one. Use --split blocks.")
        ids = sorted(set().union(*counts.values()))
        table = np.zeros((len(units), len(ids)), np.int64)
        np.add.at(table, unit_of, [[image.get(class_id, 0) for class_id in ids] for image in counts.values()])
        parts = splits.split_units(table, self.fractions, self.rng(0))[unit_of].tolist()
        return dict.fromkeys(range(len(self.cubes)), splits.UNUSED) | dict(zip(counts, parts, strict=True))


def _subjects(cubes: Sequence[Cube]) -> list[str]:
    if nameless := [cube.facts.name for cube in cubes if not cube.facts.subject]:
        raise HsiError(
            f"no subject is known for {listing(nameless)}, so one patient could end up on both sides of the split. "
            "Give --subject-from REGEX or a study table with a `subject` column, "
            "or --split image if every image is of another subject."
        )
    subjects = [str(cube.facts.subject) for cube in cubes]
    spellings: dict[str, str] = {}
    for subject in subjects:
        if (other := spellings.setdefault(subject.casefold(), subject)) != subject:
            raise HsiError(f"the subjects {other!r} and {subject!r} differ only in case. Spell one subject one way.")
    return subjects
