"""Find the bands that decide each class: those whose swapping with another class's makes the model doubt."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from hsitool.algorithms.windows import Window
from hsitool.errors import HsiError, UsageError
from hsitool.formats.axes import Hint
from hsitool.formats.sources import Source, sources
from hsitool.learning.attribution import PatchJudge, map_views
from hsitool.learning.devices import choose_device, running_on
from hsitool.learning.predictor import sharing_cores
from hsitool.learning.weights import load_model
from hsitool.progress import log, track
from hsitool.steps.classes import without_unlabelled
from hsitool.steps.ensemble import Ensemble, Models
from hsitool.steps.patchify import open_member
from hsitool.steps.predict import patch_set_for
from hsitool.stores.cube import Cube
from hsitool.stores.explanation import Explanation
from hsitool.stores.outputs import Recipe, Where, make
from hsitool.stores.patches import PatchSet
from hsitool.stores.prediction import class_codes
from hsitool.stores.store import PathLike, peek, write_array

SAMPLES, FEWEST_OF_A_CLASS = 256, 16
CANDIDATES = 4  # for each sample that is wanted
Probabilities = Callable[[np.ndarray], np.ndarray]  # from (n, y, x, band) patches to (class, n)


def explain(
    cubes: Sequence[Source | PathLike] | Source | PathLike = (),
    *,
    model: Models,
    groups: int = 30,
    samples: int | None = None,
    seed: int = 0,
    as_is: bool = False,
    device: str = "auto",
    **where: Unpack[Where],
) -> Path:
    """Write one explanation from all the cubes: by default, those of the model's patch set, with its test cubes first.

    The bands are swapped in `groups` of neighbours, on `samples` pixels of each class. Views are mapped on the first
    cube. It describes the model and not the tissue: a band that repeats others can score nothing.
    """
    if groups < 1 or (samples is not None and samples < 1):
        raise UsageError("--groups and --samples need positive numbers.")
    ensemble, chosen_device = Ensemble.open(model), choose_device(device)
    study = _open(ensemble, [cubes] if isinstance(cubes, str | os.PathLike | Source) else cubes)
    for cube in study:
        ensemble.check_alike(cube, as_is, "Prepare the cube the same way")
    first, classes = ensemble.members[0], ensemble.classes
    each = samples or max(FEWEST_OF_A_CLASS, SAMPLES // len(classes))
    runs = np.array_split(np.arange(first["bands"]), min(groups, first["bands"]))
    recipe = Recipe("explain", 1, [*ensemble.members, *study], {"groups": len(runs), "samples": each, "seed": seed})

    def build(folder: Path) -> None:
        networks, rng = [load_model(member.path) for member in ensemble.members], np.random.default_rng(seed)
        with running_on(chosen_device, "Free it, or use --device cpu."):
            judge = PatchJudge(networks, chosen_device)

            def probabilities(patches: np.ndarray) -> np.ndarray:
                return ensemble.mean(judge(patches))

            candidates = _candidates(study, ensemble.zero, CANDIDATES * each * len(classes), rng)
            patches, called = _sample(candidates, judge, probabilities, len(classes), each)
            importance = swap_importance(patches, called, probabilities, runs, rng)
            with sharing_cores():
                views = map_views(networks[0], study[0], chosen_device) if len(networks) == 1 else None
        wavelengths = first["wavelengths_nm"] or study[0].facts.wavelengths_nm
        attributes: dict[str, Any] = {"name": first["name"], "architecture": ensemble.name, "classes": classes}
        attributes |= {"class_names": ensemble.class_names, "wavelengths_nm": wavelengths}
        attributes["samples"] = np.bincount(called, minlength=len(classes)).tolist()
        attributes["decisive"] = [_decisive(row, runs, wavelengths) for row in importance]
        write_array(folder / "importance", importance, ("class", "band"))
        for class_id, found in zip(classes, attributes["decisive"], strict=True):
            words = ", ".join(f"{run['words']} ({run['importance']:.1%})" for run in found) or "no band stands out"
            log.info(f"class {ensemble.class_names.get(class_id, class_id)}: {words}")
        if views:
            attributes |= {"view_weights": views[0], "view_image": study[0].facts.name}
            write_array(folder / "views", class_codes(classes)[views[1]], ("view", "y", "x"))
            log.info("the views' weights are " + ", ".join(f"{weight:.2f}" for weight in views[0]))
        recipe.seal(folder, Explanation.kind, attributes)

    return make(recipe, first["name"], build, **where)


def _open(ensemble: Ensemble, given: Sequence[Source | PathLike]) -> list[Cube]:
    found = []
    items: Sequence[Source | PathLike | None] = given or (None,)
    for item in items:
        if item is None or (not isinstance(item, Source) and peek(Path(item)).get("kind") == PatchSet.kind):
            patch_set = patch_set_for(ensemble, item)
            # All of them, since a test part can be of one class. Nothing is scored here.
            members = sorted(patch_set.members, key=lambda member: not member.counts["test"])
            found += [open_member(patch_set, member) for member in members]
        else:
            hint = Hint(bands=ensemble.members[0]["bands"])
            found += [source.open(hint) for source in ([item] if isinstance(item, Source) else sources(item))]
    return found


def _candidates(
    study: list[Cube], zero: str | None, count: int, rng: np.random.Generator
) -> list[tuple[Cube, int, int]]:
    """Pixels in a random order: as many of each cube, and in a cube that has labels, as many of each class."""
    found = []
    for cube in study:
        labels = without_unlabelled(cube.labels(), cube.facts.zero or zero) if cube.labels else np.full(1, -1)
        strata = [np.flatnonzero(labels == class_id) for class_id in np.unique(labels[labels >= 0])]
        for pixels in strata or [np.arange(cube.shape[1] * cube.shape[2])]:
            drawn = rng.choice(pixels, min(len(pixels), -(-count // (len(study) * max(1, len(strata))))), replace=False)
            found += [(cube, *divmod(pixel, cube.shape[2])) for pixel in drawn.tolist()]
    return [found[number] for number in rng.permutation(len(found))]


def _sample(
    candidates: list[tuple[Cube, int, int]], judge: PatchJudge, probabilities: Probabilities, classes: int, each: int
) -> tuple[np.ndarray, np.ndarray]:
    """Up to `each` patches that the model calls each class, and those classes' positions."""
    kept: list[list[np.ndarray]] = [[] for _ in range(classes)]
    for start in range(0, len(candidates), 32):
        patches = np.stack(
            [
                cube.read_padded(Window(y, y + 1, x, x + 1).grown(judge.reach), judge.outside).transpose(1, 2, 0)
                for cube, y, x in candidates[start : start + 32]
            ]
        )
        for patch, called in zip(patches, probabilities(patches).argmax(0), strict=True):
            if len(kept[called]) < each and not np.isnan(patch[judge.reach, judge.reach]).all():
                kept[called].append(patch.copy())
        if min(map(len, kept)) == each:
            break
    if sum(map(bool, kept)) < 2:
        raise HsiError("the model finds fewer than two classes in these cubes. Add cubes that hold the other classes.")
    return np.stack([patch for one in kept for patch in one]), np.repeat(np.arange(classes), list(map(len, kept)))


def swap_importance(
    patches: np.ndarray,
    called: np.ndarray,
    probabilities: Probabilities,
    runs: list[np.ndarray],
    rng: np.random.Generator,
) -> np.ndarray:
    """(class, band): the mean fall of a class's probability when the band's run comes from a patch of another class.

    It is NaN for a class that has no patch.
    """
    donors = [rng.choice(np.flatnonzero(called != position)) for position in called]
    own = called, np.arange(len(called))
    before = probabilities(patches)
    importance = np.full((len(before), patches.shape[-1]), np.nan, np.float32)
    with track("swapping bands", len(runs)) as advance:
        for run in runs:
            bands = slice(run[0], run[-1] + 1)
            saved = patches[..., bands].copy()
            patches[..., bands] = saved[donors]
            fall = before[own] - probabilities(patches)[own]
            patches[..., bands] = saved
            for position in np.unique(called):
                importance[position, bands] = fall[called == position].mean()
            advance(1)
    return importance


def _decisive(importance: np.ndarray, runs: list[np.ndarray], wavelengths: list[float] | None) -> list[dict[str, Any]]:
    """The three runs of bands that matter most, if they matter at all."""
    found = []
    for run in sorted((run for run in runs if importance[run[0]] > 5e-4), key=lambda run: -importance[run[0]])[:3]:
        ends = sorted({int(run[0]), int(run[-1])})
        words = f"band{'s' * (len(ends) > 1)} " + "–".join(str(band + 1) for band in ends)
        words += " at " + "–".join(f"{wavelengths[band]:.0f}" for band in ends) + " nm" if wavelengths else ""
        found.append({"bands": (run + 1).tolist(), "words": words, "importance": float(importance[run[0]])})
    return found
