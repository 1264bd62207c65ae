"""Choose how a study is split, so that by default nothing leaks."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import numpy as np

from hsitool.algorithms import splits
from hsitool.algorithms.splits import Fold
from hsitool.errors import HsiError, UsageError, by, listing
from hsitool.formats.masks import Mask
from hsitool.progress import log
from hsitool.steps.tiling import Tiling
from hsitool.stores.cube import Cube
from hsitool.stores.facts import Picture
from hsitool.stores.patches import Member, PatchSet
from hsitool.stores.slide import Slide
from hsitool.stores.stack import Stack

METHODS = ("subject", "image", "blocks", "random")
DEFAULT_FRACTIONS = (70, 10, 20)
ONLY_FOLDS = (100, 0, 0)
LEAVE_ONE_OUT = "loo"
BALANCED_TILES = 200, 10_000  # of each class: as many as the rarest has, within these limits

# From a cube's number and its labels to its cells' parts. It gives the same answer each time it is called.
Splitter = Callable[[int, np.ndarray], np.ndarray]
Place = tuple[int, int]  # a cube's number, and that of one of its pictures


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


def parse_folds(given: int | str | None) -> int | str | None:
    if given is None or given == LEAVE_ONE_OUT:
        return given
    if not str(given).isdecimal() or int(given) < 2:
        raise UsageError(f"--folds cannot be {given!r}. Give a number from 2 up, or `loo` to leave one out.")
    return int(given)


@dataclass(frozen=True)
class Plan:
    cubes: Sequence[Cube]
    tiling: Tiling
    fractions: splits.Fractions
    seed: int
    folds: int | str | None = None

    def rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *stream])

    @cached_property
    def _labelled(self) -> dict[Place, Picture]:
        return {
            (number, row): cube.pictures[row]
            for number, cube in enumerate(self.cubes)
            for row, one in enumerate(cube.cubes())
            if one.is_labelled
        }

    def default_method(self) -> str:
        labelled = list(self._labelled.values())
        if any(picture.part is not None for picture in labelled):
            return "table"
        if len(labelled) > 1 and len(set(_subjects(labelled))) > 1:
            return "subject"
        return "image" if any(map(self.tiling.is_whole, self.cubes)) else "blocks"

    def splitters(self, method: str, mask: Mask | None) -> list[Splitter]:
        """The study's split, and then each fold's."""
        if mask:
            if isinstance(self.cubes[0], Stack | Slide):
                raise HsiError(f"--split-mask cannot divide {self.cubes[0].path}. Use a study table's `split` column.")
            codes = mask.read()
            if codes.max() > splits.TEST:
                raise HsiError(
                    f"{mask.path} holds {codes.max()}. A split mask has 0 unused, 1 train, 2 validation, 3 test."
                )
            codes = self.tiling.parts(self.cubes[0], codes.clip(0))
            return [lambda number, labels: np.where(labels >= 0, codes, 0).astype(np.uint8)]
        if method == "blocks" and any(map(self.tiling.is_whole, self.cubes)):
            raise HsiError("--split blocks cuts images up, but these pictures are used whole. Use --split image.")
        if method == "random" and any(self.tiling.is_whole(c) and not isinstance(c, Stack) for c in self.cubes):
            method = "image"  # each is one cell, which cannot be shared out
        if method in ("random", "blocks"):
            if isinstance(self.folds, str):
                raise HsiError(
                    f"--folds loo leaves out subjects or images, but the split is by {method}. Give a number."
                )
            return [self._within_images(method, fold) for fold in _folds(self.folds)]
        if method == "table":
            return [partial(self._whole_pictures, parts) for parts in self._parts_from_table()]
        found = self._parts_by_unit(method, list(self._labelled), self.fractions)
        return [partial(self._whole_pictures, parts) for parts in found]

    def _whole_pictures(self, parts: dict[Place, int], number: int, labels: np.ndarray) -> np.ndarray:
        column = [[parts.get((number, row), splits.UNUSED)] for row in range(len(self.cubes[number].pictures))]
        return (labels >= 0) * np.array(column, np.uint8)

    def _within_images(self, method: str, fold: Fold | None) -> Splitter:
        split = splits.split_random if method == "random" else partial(splits.split_blocks, radius=self.tiling.gap)
        return lambda number, labels: split(labels, self.fractions, rng=self.rng(1, number), fold=fold)

    def borrowed(self, source: PatchSet) -> list[Splitter]:
        """The splits of another patch set of the same images, with any gap widened to fit our patches."""
        members = _counterparts(self.cubes, source)
        must_widen = self.tiling.size > source["size"] and source["split"] != "random"
        keep_test = bool(source.folds) and not source.holding(splits.TEST)

        @lru_cache(1)  # an image's folds are asked for in a row
        def stored(number: int) -> tuple[np.ndarray, ...]:
            rows = members[number].rows
            by_fold = source.read("folds", (slice(None), rows)) if source.folds else ()
            return (*source.cells(members[number]), source.read("split", rows), *by_fold)

        def splitter(fold: int, number: int, labels: np.ndarray) -> np.ndarray:
            (y, x, *parts), cube = stored(number), self.cubes[number]
            split = np.zeros(labels.shape, np.uint8)
            member = members[number]
            if (
                source["split"] in ("subject", "image", "table")
                and self.tiling.target != "center"
                and not isinstance(cube, Stack)
            ):
                # All of it has one part, though the lender may have taken few of its tiles, or none.
                is_left_out = not len(y) or (source["split"] == "table" and not member.facts.part)
                split[:] = parts[fold].max(initial=splits.UNUSED if is_left_out else splits.TRAIN)
            elif member.stride == self.tiling.stride_of(cube):
                split[y, x] = parts[fold]
            elif len(np.unique(parts[fold][parts[fold] > 0])) <= 1:
                split[:] = parts[fold].max(initial=0)
            else:
                raise HsiError(
                    f"{source.path} divides {cube.path} on another grid. Give --target {source['target']}"
                    + f" --stride {member.stride}" * (source["target"] != "center")
                    + "."
                )
            if must_widen and not self.tiling.is_whole(cube):
                only_widen = source["split"] != "blocks" and self.tiling.target == "center"
                split = splits.with_gap(split, self.tiling.gap, keep_test=keep_test, only_widen=only_widen)
            return split * (labels >= 0)

        return [partial(splitter, fold) for fold in (0, *source.folds)]

    def without_twins(self, splitter: Splitter) -> Splitter:
        """The same split, but a picture that stacks hold more than once stays only in the first of its parts."""
        stacks = {number: cube for number, cube in enumerate(self.cubes) if isinstance(cube, Stack)}
        planes = {number: splitter(number, self.tiling.labels(stack)) for number, stack in stacks.items()}
        rows = [(picture, part) for n in stacks for picture, part in zip(stacks[n].pictures, planes[n], strict=True)]
        first = splits.first_parts((picture.fingerprint, part[0]) for picture, part in rows)
        if twins := [(picture, part) for picture, part in rows if part[0] > first[picture.fingerprint]]:
            log.warning(f"these repeat a picture of another part, and are unused: {listing(p.name for p, _ in twins)}")
        classes = {picture.fingerprint: picture.image_class for picture, _ in rows}
        if doubtful := [picture.name for picture, _ in rows if picture.image_class != classes[picture.fingerprint]]:
            log.warning(f"these pictures are there again under another class: {listing(doubtful)}")
        for _, part in twins:
            part[0] = splits.UNUSED
        return lambda number, labels: planes[number] if number in planes else splitter(number, labels)

    def capped(self, splitter: Splitter, most: int | None) -> Splitter:
        """The same split with at most `most` training cells of each class in the whole study, or else balanced."""
        counts = []
        for number, cube in enumerate(self.cubes):
            labels = self.tiling.labels(cube)
            counts.append(splits.count_classes(labels[splitter(number, labels) == splits.TRAIN]))
        most = most or int(np.clip(min(sum(map(Counter, counts), Counter()).values(), default=0), *BALANCED_TILES))
        keep = splits.share_cap(counts, most, self.rng(2))
        return lambda number, labels: splits.thin_training(
            splitter(number, labels), labels, keep[number], self.rng(3, number)
        )

    def _parts_from_table(self) -> list[dict[Place, int]]:
        pictures = self._labelled.values()
        if unassigned := [picture.name for picture in pictures if picture.part is None]:
            raise HsiError(f"the study table gives no split for {listing(unassigned)}. Fill it in, or give --split.")
        parts = {place: picture.part or splits.UNUSED for place, picture in self._labelled.items()}
        if shared := _on_both_sides((picture.subject, picture.part) for picture in pictures):
            log.warning(f"the table's split has these subjects on both sides: {shared}")
        if not self.folds:
            return [parts]
        folded = [place for place, part in parts.items() if part in (splits.TRAIN, splits.VALIDATION)]
        held_out = splits.VALIDATION if splits.TEST in parts.values() else splits.TEST
        return [
            parts | {place: held_out if part == splits.TEST else part for place, part in found.items()}
            for found in self._parts_by_unit("subject", folded, (1, 0, 0))
        ]

    def _parts_by_unit(self, method: str, places: list[Place], fractions: splits.Fractions) -> list[dict[Place, int]]:
        @lru_cache(1)
        def by_picture(number: int) -> np.ndarray:
            return self.tiling.labels(self.cubes[number]).reshape(len(self.cubes[number].pictures), -1)

        counts = {place: c for place in places if (c := splits.count_classes(by_picture(place[0])[place[1]]))}
        pictures = [self._labelled[place] for place in counts]
        keys = _subjects(pictures) if method == "subject" else [f"{number} {row}" for number, row in counts]
        units, unit_of = np.unique(keys, return_inverse=True)
        if len(units) < 2 and (fractions[2] or self.folds):
            raise HsiError(f"--split {method} needs two labelled {method}s, but there is one. Use --split blocks.")
        ids = sorted(set().union(*counts.values()))
        table = np.zeros((len(units), len(ids)), np.int64)
        np.add.at(table, unit_of, [[image.get(class_id, 0) for class_id in ids] for image in counts.values()])
        if self.folds:
            left = int((splits.split_fold(table, fractions, self.rng(0), Fold(0, 0)) == splits.TRAIN).sum())
            among = left if isinstance(self.folds, str) else self.folds
            if not 2 <= among <= left:
                raise HsiError(
                    f"--folds {self.folds} needs {max(among, 2)} labelled {method}s, but the study has {left}"
                    f"{' beside its test part' * bool(fractions[2])}. "
                    + (f"Choose from: 2 to {left}, or loo." if left > 1 else "Leave out --fractions.")
                )
            found = [splits.split_fold(table, fractions, self.rng(0), Fold(n, among)) for n in range(among + 1)]
        else:
            found = [splits.split_units(table, fractions, self.rng(0))]
        return [dict(zip(counts, parts[unit_of].tolist(), strict=True)) for parts in found]


def _folds(among: int | None) -> Sequence[Fold | None]:
    return [Fold(number, among) for number in range(among + 1)] if among else [None]


def _on_both_sides(parts: Iterable[tuple[str | None, int | None]]) -> str:
    """From pairs of a subject and a part to the subjects that are both learnt from and tested."""
    pairs = set(parts)
    tested = {subject for subject, part in pairs if part == splits.TEST}
    learnt = {subject for subject, part in pairs if part in (splits.TRAIN, splits.VALIDATION)}
    return listing(sorted(filter(None, tested & learnt)))


def _counterparts(cubes: Sequence[Cube], source: PatchSet) -> list[Member]:
    if not source["split"]:
        raise HsiError(f"{source.path} has no labels, and so no split. Give --split-from a labelled patch set.")
    members = {member.facts.fingerprint: member for member in source.members}
    advice = "--split-from needs the same images, cropped and resized the same way."
    found = []
    for cube in cubes:
        if not (member := members.pop(cube.facts.fingerprint, None)):
            raise HsiError(f"{cube.path} is not among the images of {source.path}. {advice}")
        if member.facts.framing != cube.facts.framing:
            ours, theirs = (" | ".join(facts.framing) or "whole" for facts in (cube.facts, member.facts))
            raise HsiError(f"{cube.path} is framed `{ours}`, but `{theirs}` in {source.path}. {advice}")
        if member.shape[1:] != cube.shape[1:]:
            raise HsiError(
                f"{cube.path} is {by(cube.shape[1:])}, but {by(member.shape[1:])} in {source.path}. {advice}"
            )
        found.append(member)
    if members:
        raise HsiError(f"{source.path} also has {listing(item.facts.name for item in members.values())}. {advice}")
    # Subjects may have been corrected since, and a split that kept them apart must still do so.
    for view in map(source.in_fold, (None, *source.folds) if source["split"] == "subject" else ()):
        by_print = {member.facts.fingerprint: member for member in view.members}
        if names := _on_both_sides(
            pair for cube in cubes for pair in view.subjects(by_print[cube.facts.fingerprint], cube)
        ):
            raise HsiError(f"the split of {source.path} now has {names} on both sides. Split the study afresh.")
    return found


def _subjects(pictures: Sequence[Picture]) -> list[str]:
    if nameless := [picture.name for picture in pictures if not picture.subject]:
        raise HsiError(
            f"no subject is known for {listing(nameless)}, so one patient could end up on both sides of the split. "
            "Give --subject-from REGEX or a study table with a `subject` column, "
            "or --split image if every image is of another subject."
        )
    subjects = [str(picture.subject) for picture in pictures]
    spellings: dict[str, str] = {}
    for subject in subjects:
        if (other := spellings.setdefault(subject.casefold(), subject)) != subject:
            raise HsiError(f"the subjects {other!r} and {subject!r} differ only in case. Spell one subject one way.")
    return subjects
