"""The scores of one group: pooled, by image, subject and run, and how much they vary."""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from hsitool import progress
from hsitool.algorithms import uncertainty
from hsitool.algorithms.leakage import count_leakage
from hsitool.algorithms.metrics import Figures, Tally, nested, ratio
from hsitool.algorithms.splits import TEST
from hsitool.errors import HsiError, by, listing
from hsitool.steps.groups import Group, grouped, seeds
from hsitool.steps.truth import Case

Scores = dict[str, Any]

_RUN_RANKS = 1 << 14  # every run's tally is held at once


class Common:
    """The pixels of each image that every group has tested, kept packed so that each prediction is read once."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.is_everything = len(groups) == 1
        self._cases = [grouped(group.cases, lambda case: case.image) for group in groups]
        self._packed: dict[object, bytes] = {}
        for image, [case, *_] in self._cases[0].items() if len(groups) > 1 else ():
            for other in (twin for images in self._cases for twin in images.get(image, ())):
                _check_grids(case, other)

    def __call__(self, case: Case) -> np.ndarray:
        shape = case.prediction.shape
        if self.is_everything or not all(case.image in images for images in self._cases):
            return np.full(shape, self.is_everything)
        if case.image not in self._packed:
            common = np.ones(shape, bool)
            for images in self._cases:
                tested = np.zeros(shape, bool)
                for twin in images[case.image]:
                    tested |= twin.scorable()
                common &= tested
            self._packed[case.image] = zlib.compress(np.packbits(common).tobytes(), 1)
        bits = np.frombuffer(zlib.decompress(self._packed[case.image]), np.uint8)
        return np.unpackbits(bits, count=shape[0] * shape[1]).reshape(shape).view(bool)


def _check_grids(case: Case, other: Case) -> None:
    one, two = ((c.unit, c.prediction.shape, c.step * (c.prediction["downsample"] or 1)) for c in (case, other))
    if one[:2] != two[:2] or (one[0] != "pictures" and not math.isclose(one[2], two[2], rel_tol=0.01)):
        advice = "Predict both with one --stride, or evaluate" if one[0] == two[0] == "tiles" else "Evaluate"
        raise HsiError(
            f"{case.prediction.path} and {other.prediction.path} lie on different grids ({by(one[1])} {one[0]} and "
            f"{by(two[1])} {two[0]}), so they cannot be compared. {advice} them one at a time."
        )


class _Sum:
    """A tally of many. A merge takes as long as the larger side, so small ones are added up among themselves first."""

    def __init__(self, empty: Callable[[], Tally]) -> None:
        self._empty, self._total, self._recent, self._count = empty, empty(), empty(), 0

    def add(self, tally: Tally) -> None:
        self._recent.merge(tally)
        self._count += 1
        if self._count % 32 == 0:
            self.total()

    def total(self) -> Tally:
        self._total.merge(self._recent)
        self._recent = self._empty()
        return self._total


class Scorer:
    """Goes through a group subject by subject, and keeps little of each."""

    def __init__(self, group: Group, common: Common, advance: progress.Advance) -> None:
        self.group, self.common, self.advance = group, common, advance
        self.names = {id_: name for case in group.cases for id_, name in case.prediction.class_names.items()}
        self.classes = sorted({id_ for case in group.cases for id_ in case.prediction["classes"]})
        self.unit = max(case.unit for case in group.cases)  # whole pictures among tiles count as tiles
        self.learnt_from = {run["id"]: set(run["subjects"]) for run in group.runs}
        self.pictures: set[object] = set()  # what was scored, counting each picture of a stack
        self.unlabelled: dict[str, None] = {}
        self.lacking: set[int] = set()  # classes on which a model was tested that it does not know
        self._pooled, self.counts, self.shared = _Sum(Tally), Counter[str](), set[str]()
        self.runs: defaultdict[str, _Sum] = defaultdict(lambda: _Sum(lambda: Tally(_RUN_RANKS)))
        self.subjects: dict[tuple[str, str], Tally] = {}  # coarse, for resampling
        self.rows: dict[str, list[Scores]] = {"runs": [], "images": [], "subjects": []}
        self.units: dict[str, list[Figures]] = {"runs": [], "images": [], "subjects": []}
        self.scored_images: list[Case] = []  # the first prediction that counted, for each row of `images`
        for cases in grouped(group.cases, lambda case: case.subject).values():
            self._add_subject(cases)
        self.pooled = self._pooled.total()
        if self.unlabelled:
            progress.log.warning(f"with no labelled {self.unit[:-1]}, and so not scored: {listing(self.unlabelled)}")
        if not self.pooled.pairs:
            raise HsiError(self._why_nothing())
        for run in group.runs:
            if run["id"] in self.runs:
                tally = self.runs.pop(run["id"]).total()
                about = {"run": run["id"][:12], "fold": run["fold"], "seed": next(reversed(seeds(run)), None)}
                self._keep("runs", about, tally, [tally.figures()])
        self.runs.clear()

    def _keep(self, kind: str, about: Scores, tally: Tally, by_run: list[Figures]) -> None:
        self.rows[kind].append(about | tally.scores(self.names))
        self.units[kind].append(uncertainty.mean_and_sd(by_run)[0])

    def _add_subject(self, cases: list[Case]) -> None:
        whole, by_run = Tally(), defaultdict[str, Tally](lambda: Tally(_RUN_RANKS))
        for twins in grouped(cases, lambda case: case.image).values():
            image, figures, common = Tally(), list[Figures](), self.common(twins[0])
            for case in twins:
                if (tally := self._tally(case, common)).pairs:
                    self.scored_images += [] if figures else [case]
                    figures.append(tally.figures())
                    image.merge(tally)
                    by_run[case.run["id"]].merge(tally)
                self.advance(1)
            if figures:
                self._keep("images", {"image": twins[0].facts.name, "subject": twins[0].facts.subject}, image, figures)
                whole.merge(image)
        if not by_run:
            return
        about = {"subject": cases[0].subject[0]}
        if len(cases) == 1:  # as for each of a stack's thousands
            self.rows["subjects"].append({k: v for k, v in self.rows["images"][-1].items() if k != "image"} | about)
            self.units["subjects"].append(self.units["images"][-1])
        else:
            self._keep("subjects", about, whole, [tally.figures() for tally in by_run.values()])
        self.subjects[cases[0].subject] = Tally(uncertainty.RESAMPLED_RANKS).merge(whole)
        self._pooled.add(whole)
        for run, tally in by_run.items():
            self.runs[run].add(tally)

    def _tally(self, case: Case, common: np.ndarray) -> Tally:
        prediction, labels, tally = case.prediction, case.labels(), Tally()
        if labels.max() < 0:
            self.unlabelled[case.facts.name] = None
        split, called = prediction.split(), prediction.called()
        tested = (split == TEST) & (labels >= 0)
        scored = tested & common & (called != prediction["no_data"])
        for window in prediction.blocks:
            if (chosen := scored[window.slices]).any():
                # A fold can lack a class that others have, and then gives it no probability.
                probabilities = np.zeros((len(self.classes), np.count_nonzero(chosen)), np.float32)
                stored = prediction.probabilities(window)
                for class_id, plane in zip(prediction["classes"], stored, strict=True):
                    probabilities[self.classes.index(class_id)] = plane[chosen]
                tally.add(labels[window.slices][chosen], called[window.slices][chosen], probabilities, self.classes)
        self.lacking |= {true for true, _ in tally.pairs} - {*prediction["classes"]}
        masks = {"labelled": labels >= 0, "not_common": tested & ~common, "unclassified": tested & common & ~scored}
        self.counts.update({key: int(np.count_nonzero(mask)) for key, mask in masks.items()})
        if tally.pairs:
            if prediction.is_stack:  # whose pictures are no neighbours
                counted = compress(prediction.pictures, scored.reshape(len(prediction.pictures), -1).any(1))
                self.pictures.update(picture.fingerprint for picture in counted)
            else:
                self.pictures.add(case.image)
                self.counts.update(count_leakage(labels, split, scored, prediction.plane("reached")))
            self.counts["nameless"] += not (case.facts.subject and case.run["subjects"])
            self.shared |= self.learnt_from[case.run["id"]] & {case.facts.subject}
        return tally

    def _why_nothing(self) -> str:
        names = listing(dict.fromkeys(case.facts.name for case in self.group.cases))
        if not self.counts["labelled"]:
            return f"there are no labels for {names}. Give --labels with a mask or a study table."
        if self.counts["unclassified"]:
            return f"no test {self.unit[:-1]} of {names} has a valid band. Check the cubes' blank."
        if self.counts["not_common"]:
            return f"the models have no test {self.unit[:-1]} in common. Evaluate them one at a time."
        return f"nothing in {names} can be scored: it is in the model's patch set, but not in the test part."

    def scores(self) -> Scores:
        run, counts, pooled = self.group.cases[0].run, self.counts, self.pooled
        if lacking := listing(sorted(self.lacking)):
            progress.log.warning(
                f"a run of {self.group.name} has no class {lacking}, so those {self.unit} count as mistakes"
            )
        spreads = {kind: (len(units), *uncertainty.mean_and_sd(units)) for kind, units in self.units.items()}
        curves = {id_: ranking.curve() for id_, ranking in pooled.rankings.items()}
        return {
            "name": self.group.name,
            "model": run["architecture"],
            "options": run["options"],
            "group": run["group"][:12],
            "runs": len(self.rows["runs"]),
            "unit": self.unit,
            "pictures": len(self.pictures),
            "sampled_every": max(2 ** case.prediction["level"] for case in self.scored_images),
            **pooled.scores(self.names),
            "unclassified": counts["unclassified"],
            "not_common": counts["not_common"],
            "subjects_are_known": not counts["nameless"],
            "leakage": {
                "overlap": ratio(counts["inside"], pooled.pairs.total()),
                "shared_subjects": sorted(self.shared),
                "position_only_accuracy": ratio(counts["guessed_right"], counts["guessed"]),
            },
            "over": {kind: {"n": n, "mean": nested(mean), "sd": nested(sd)} for kind, (n, mean, sd) in spreads.items()},
            "subjects": self.rows["subjects"],
            "images": self.rows["images"],
            "each_run": self.rows["runs"],
            "roc": [{"id": id_} | curve for id_, curve in sorted(curves.items()) if curve],
        }
