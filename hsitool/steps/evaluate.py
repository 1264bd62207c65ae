"""Score predictions on what their models have not seen."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar, Unpack

import numpy as np

from hsitool import progress
from hsitool.algorithms.leakage import count_leakage
from hsitool.algorithms.metrics import Tally, ratio
from hsitool.algorithms.splits import TEST
from hsitool.algorithms.windows import tiles
from hsitool.errors import HsiError, listing
from hsitool.steps import studies
from hsitool.steps.truth import Case, cases
from hsitool.stores.images import shard_shape
from hsitool.stores.outputs import Recipe, Where, make
from hsitool.stores.prediction import Prediction
from hsitool.stores.store import PathLike, write_array

Scores = dict[str, Any]
K = TypeVar("K")


def evaluate(
    predictions: Sequence[PathLike] | PathLike,
    *,
    labels: PathLike | None = None,
    zero: str | None = None,
    var: tuple[str, ...] = (),
    allow_missing: bool = False,
    **where: Unpack[Where],
) -> Scores | list[Scores]:
    """The pooled scores, also written as zarr if there is an `output`.

    Runs that differ only in their seeds are pooled as one group. Several groups give a list, and are scored on the
    pixels that all of them tested.
    """
    if unknown := where.keys() - Where.__optional_keys__:  # with no output, nothing else would notice a slip
        raise TypeError(f"evaluate() got an unexpected keyword argument {min(unknown)!r}")
    paths = predictions if isinstance(predictions, Sequence) and not isinstance(predictions, str) else [predictions]
    if not paths:
        raise HsiError("there are no predictions. Name at least one.")
    everything = cases([Prediction.open(path) for path in paths], labels, zero, var)
    for run in _grouped(everything, lambda case: case.prediction["run"]["id"]).values():
        _check_whole(run, allow_missing)
    groups = list(_grouped(everything, lambda case: case.prediction["run"]["group"]).values())
    with progress.track("scoring", len(everything)) as advance:
        results = [_score(group, groups, advance) for group in groups]
    if where.get("output"):
        _write(results, everything, where)
    return results[0] if len(results) == 1 else results


def _grouped(items: Iterable[Case], key: Callable[[Case], K]) -> dict[K, list[Case]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _check_whole(run: list[Case], allow_missing: bool) -> None:
    studies.check_distinct(case.facts for case in run)
    expected = {key: name for case in run for key, name in case.prediction["run"]["expected"].items()}
    arrived = {case.facts.fingerprint for case in run}
    if missing := [name for fingerprint, name in expected.items() if fingerprint not in arrived]:
        problem = f"{len(missing)} of the {len(expected)} test images have no prediction: {listing(missing)}"
        studies.refuse_missing(problem, allow_missing)
    # An image that is in no patch set comes from a new study, of which every row should be here.
    new = {case.facts.links.get("study") for case in run if not case.prediction["run"]["expected"]}
    studies.check_tables(
        (case.facts for case in run if case.facts.links.get("study") in new), lambda facts: facts, allow_missing
    )


def _common(case: Case, groups: list[list[Case]]) -> np.ndarray:
    """The pixels of this image that every other group has tested too."""
    common = np.ones(case.prediction.shape, bool)
    for group in groups:
        if case not in group:
            twins = [other.scorable() for other in group if other.facts.fingerprint == case.facts.fingerprint]
            common &= np.any(twins, axis=0)
    return common


def _score(group: list[Case], groups: list[list[Case]], advance: progress.Advance) -> Scores:
    names = group[0].prediction.class_names
    pooled, counts, shared, subjects = Tally(), Counter[str](), set(), []
    by_subject = _grouped(group, lambda case: case.facts.subject or case.facts.original)
    for _, members in sorted(by_subject.items()):
        tally = Tally()
        for case in members:
            found = _add(tally, case, _common(case, groups))
            counts.update(found)
            if found["scored"] and case.facts.subject in case.prediction["run"]["subjects"]:
                shared.add(str(case.facts.subject))
            advance(1)
        if tally.pairs:
            subjects.append({"subject": members[0].facts.subject or members[0].facts.name} | tally.scores(names))
            pooled.merge(tally)
    if not pooled.pairs:
        raise HsiError(_why_nothing(group, counts, len(groups)))
    if unknown := sorted({true for true, _ in pooled.pairs} - set(pooled.rankings)):
        progress.log.warning(f"the model has no class {listing(unknown)}, so all those pixels count as mistakes")
    run = group[0].prediction["run"]
    leakage = {
        "overlap": ratio(counts["inside"], counts["scored"]),
        "shared_subjects": sorted(shared),
        "position_only_accuracy": ratio(counts["guessed_right"], counts["guessed"]),
    }
    return {
        "model": run["architecture"],
        "options": run["options"],
        "group": run["group"][:12],
        "runs": len({case.prediction["run"]["id"] for case in group}),
        **pooled.scores(names),
        "unclassified": counts["unclassified"],
        "subjects": subjects,
        "leakage": leakage,
    }


def _add(tally: Tally, case: Case, common: np.ndarray) -> Counter[str]:
    prediction, labels = case.prediction, case.labels()
    if labels.max() < 0:
        progress.log.warning(f"{case.facts.name} has no labelled pixel, so it is not scored")
    split = prediction.split()
    scorable = (split == TEST) & (labels >= 0) & common
    scored = scorable & (prediction.read("labels/classes/0") != prediction["no_data"])
    for window in tiles(labels.shape, shard_shape(prediction.array("0"))):
        if (chosen := scored[window.slices]).any():
            probabilities = prediction.read("0", (slice(None), *window.slices))
            tally.add(labels[window.slices][chosen], probabilities[:, chosen], prediction["classes"])
    counts = count_leakage(labels, split, scored, prediction["run"]["radius"])
    counts.update(
        labelled=int((labels >= 0).sum()), scored=int(scored.sum()), unclassified=int((scorable & ~scored).sum())
    )
    return counts


def _why_nothing(group: list[Case], counts: Counter[str], groups: int) -> str:
    names = listing(case.facts.name for case in group)
    if not counts["labelled"]:
        return f"there are no labels for {names}. Give --labels with a mask or a study table."
    if counts["unclassified"]:
        return f"no test pixel of {names} has a valid band. Check the cubes' blank."
    if groups > 1:
        return "the models have no test pixel in common. Evaluate them one at a time."
    return f"nothing in {names} can be scored: it is in the model's patch set, but not in the test part."


def _write(results: list[Scores], everything: list[Case], where: Where) -> None:
    recipe = Recipe("evaluate", 1, everything, {})

    def build(folder: Path) -> None:
        for number, scores in enumerate(results):
            name = "confusion" if len(results) == 1 else f"confusion-{number}"
            write_array(folder / name, np.array(scores["confusion"], np.int64), ("truth", "prediction"))
        recipe.seal(folder, "scores", {"scores": results})

    make(recipe, "scores", build, **where)
