"""Classify every pixel of a cube, the tissue of a slide, or each picture of a stack."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from hsitool.algorithms import grid
from hsitool.algorithms.resampling import framed
from hsitool.algorithms.splits import TEST, strictest
from hsitool.algorithms.windows import Window
from hsitool.errors import HsiError, UsageError
from hsitool.formats.axes import Hint
from hsitool.formats.sources import READING, Source, as_given, as_source
from hsitool.learning.devices import choose_device, exact_float32, running_on
from hsitool.progress import log
from hsitool.steps.ensemble import Ensemble, Models
from hsitool.steps.painting import Painter
from hsitool.steps.patchify import as_read, open_member
from hsitool.steps.prepare import prepared
from hsitool.steps.rewrite import check_complete
from hsitool.steps.tiling import check_grid
from hsitool.stores.cube import Cube
from hsitool.stores.model import ModelStore
from hsitool.stores.outputs import Recipe, Where, digest, make_resumably
from hsitool.stores.patches import Member, PatchSet
from hsitool.stores.prediction import Prediction, class_codes, scored_points
from hsitool.stores.shelf import Shelf
from hsitool.stores.slide import Slide
from hsitool.stores.stack import Stack, write_pictures
from hsitool.stores.store import PathLike, link, peek

MOST_CANDIDATES = 5_000
Origin = tuple[PatchSet, Member] | None  # the patch set whose test part is wanted


def predict(
    cube: Source | PathLike,
    *,
    model: Models,
    threshold: float | None = None,
    stride: int | None = None,
    prepare: bool = False,
    as_is: bool = False,
    device: str = "auto",
    **where: Unpack[Where],
) -> Path:
    """Write the probabilities and classes of one cube.

    `model` is a path or a registered name, or a list of them, whose probabilities are averaged. Of two classes, the
    higher id is chosen from a probability of `threshold` up. `prepare` replays the preprocessing that the cube
    lacks, and `as_is` accepts a cube that was prepared elsewhere. A tile classifier takes a tile every `stride`
    pixels: by default side by side, unless it was trained on whole pictures.
    """
    _check_flags(prepare, as_is)
    ensemble, source = Ensemble.open(model, threshold), as_source(cube)
    wanted = ensemble.members[0]["preprocessing"]
    may_change_bands = prepare and any(step.startswith("select") for step in wanted)
    opened = original = source.open(None if may_change_bands else Hint(bands=ensemble.members[0]["bands"]))
    if prepare and opened.facts.preprocessing != wanted:
        source = prepared(as_read(source, opened.facts), wanted, out_dir=where.get("out_dir"))
        opened = source.open()
    given = as_given([(source, opened)], (*READING, "subject_from")) | {
        "model": [member.history[-1] for member in ensemble.members]
    }
    path = _predict(ensemble, opened, None, given, stride=stride, as_is=as_is, device=device, **where)
    return check_complete(path, original)


def predict_test_part(model: Models, patches: PathLike | None = None, **options: Any) -> list[Path]:
    """`predict` each cube that holds the test part of a patch set: by default, the model's own."""
    return [job() for job in jobs_for_test_part(model, patches, **options)]


def jobs_for_test_part(
    model: Models,
    patches: PathLike | None = None,
    *,
    threshold: float | None = None,
    prepare: bool = False,
    **options: Any,
) -> list[Callable[[], Path]]:
    """A call for each of those cubes."""
    _check_flags(prepare, options.get("as_is", False))
    ensemble = Ensemble.open(model, threshold)
    first, patch_set = ensemble.members[0], patch_set_for(ensemble, patches)
    if not (members := patch_set.holding(TEST)):
        advice = "Pipe each fold's model into predict, or name" if patch_set.folds else "Name"
        raise HsiError(
            f"{patch_set.path} has no test part{' beside its folds' * bool(patch_set.folds)}. "
            f"{advice} the cubes to predict, with --model."
        )

    models = [member.history[-1] for member in ensemble.members]
    is_own = len(models) == 1 and first["patch_set"]["recipe"] == patch_set["recipe"]
    given = {"inputs": models} if is_own else {"inputs": patch_set.history[-1:], "model": models, "prepare": prepare}

    return [partial(_predict_member, ensemble, patch_set, member, given, prepare, **options) for member in members]


def _predict_member(
    ensemble: Ensemble, patch_set: PatchSet, member: Member, given: dict[str, Any], prepare: bool, **options: Any
) -> Path:
    cube, wanted = open_member(patch_set, member), ensemble.members[0]["preprocessing"]
    # Only -o can name another of the study's cubes, and checking them all for each one is quadratic.
    cube = replace(cube, files=patch_set.files if options.get("output") else (patch_set.path, *cube.files))
    if prepare and cube.facts.preprocessing != wanted:
        cube = _prepared_member(cube, wanted, options.get("out_dir"))
    return _predict(ensemble, cube, (patch_set, member), given, **options)


def patch_set_for(ensemble: Ensemble, patches: PathLike | None) -> PatchSet:
    """The given patch set or else the model's own, in the model's fold."""
    first = ensemble.members[0]
    if not (patch_set := PatchSet.open(patches) if patches else _own_patch_set(first)):
        raise HsiError(
            f"{first.patch_set_path}, the patch set of {first.path}, is gone or changed. Name the cubes, with --model."
        )
    return patch_set.in_fold(ensemble.shared("fold")) if patch_set["folds"] == ensemble.shared("folds") else patch_set


def _check_flags(prepare: bool, as_is: bool) -> None:
    if prepare and as_is:
        raise UsageError("--prepare changes the cube, and --as-is takes it unchanged. Give one of them.")


def _prepared_member(cube: Cube, wanted: list[str], out_dir: PathLike | None) -> Cube:
    """A patch set's cube after the missing steps, still with the labels and subject that it has there."""
    facts, labels = cube.facts, cube.labels
    source = Source(cube.path, wavelengths=facts.wavelengths_nm, pixel_size_um=facts.pixel_size_um)
    ready = prepared(as_read(source, facts), wanted, out_dir=out_dir).open()
    changed = "wavelengths_nm", "pixel_size_um", "preprocessing", "framing", "earlier_sizes"
    return replace(
        ready,
        facts=replace(facts, **{key: getattr(ready.facts, key) for key in changed}),
        labels=(lambda: framed(labels(), ready.facts.framing[len(facts.framing) :])) if labels else None,
        identity=digest([cube.identity, ready.identity]),
        files=(*ready.files, *cube.files),
    )


def _own_patch_set(model: ModelStore) -> PatchSet | None:
    with suppress(PermissionError):  # a published model's may lie in a colleague's folder
        if peek(model.patch_set_path).get("recipe") == model["patch_set"]["recipe"]:
            return PatchSet.open(model.patch_set_path)
    return None


def _predict(
    ensemble: Ensemble,
    cube: Cube,
    origin: Origin,
    given: dict[str, Any],
    *,
    stride: int | None = None,
    as_is: bool = False,
    device: str = "auto",
    **where: Unpack[Where],
) -> Path:
    chosen_device = choose_device(device)
    cube = cube.at_pixel_size(ensemble.members[0]["pixel_size_um"])
    ensemble.check_alike(cube, as_is)
    stride = _stride(ensemble, cube, stride, origin)
    options = {"threshold": ensemble.threshold} | ({"stride": stride} if ensemble.classifies_tiles else {})
    recipe = Recipe("predict", 3, [cube, *ensemble.members], options, given | {"as_is": as_is})

    def build(folder: Path, shelf: Shelf) -> None:
        if ensemble.threshold is not None:
            positive = ensemble.classes[1]
            log.info(f"--threshold is on class {positive} {ensemble.class_names.get(positive, '')}".strip())
        if isinstance(cube, Slide):
            cube.check_tissue()
        known = cube.fingerprinted() if ensemble.classifies_tiles or isinstance(cube, Stack) else cube
        with running_on(chosen_device, "Free it, or use --device cpu."), exact_float32():
            painter = Painter(ensemble, known, folder, shelf, chosen_device)
            canvas, known = (painter.tiles(stride), known) if ensemble.classifies_tiles else painter.pixels()
        step = stride or (1 if isinstance(known, Stack) else max(known.shape[1:]))
        if isinstance(known, Stack):
            write_pictures(folder, known.pictures)
            planes = _stack_planes(ensemble, known, origin, canvas.shape[1:])
        else:
            known, planes = _planes(ensemble, known, origin, scored_points(known.shape, step, canvas.scored_level))
        facts, no_data = known.facts, int(class_codes(ensemble.classes)[-1])
        ome = canvas.finish(planes, facts.pixel_size_um, step)
        if canvas.unclassified and not isinstance(known, Stack):
            log.warning(
                f"{facts.name}: {canvas.unclassified:,} pixels have no valid band, and get the no-data id {no_data}"
            )
        if origin:
            expected = {str(member.facts.fingerprint): member.facts.name for member in origin[0].holding(TEST)}
        attributes: dict[str, Any] = {
            "facts": facts.save(folder),
            "shape": canvas.shape,
            "image_shape": known.shape[1:],
            "original_shape": known.full_shape if isinstance(known, Slide) else known.shape[1:],
            "stride": step,
            "level": canvas.scored_level,
            "downsample": known.downsample if isinstance(known, Slide) else None,
            "pictures": len(known.pictures) if isinstance(known, Stack) else None,
            "unreadable": known.unreadable if isinstance(known, Stack) else [],
            "planes": ["classes", *planes],
            "run": ensemble.run(expected if origin else ensemble.tested(facts.fingerprint)),
            "cube": link(cube.path, folder),
        }
        attributes |= {"no_data": no_data, "classes": ensemble.classes}
        attributes |= {"class_names": ensemble.class_names, "zero": ensemble.zero}
        recipe.seal(folder, Prediction.kind, attributes, ome)

    return make_resumably(recipe, cube.facts.name, build, **where)


def _stride(ensemble: Ensemble, cube: Cube, given: int | None, origin: Origin) -> int | None:
    """The pixels from one answer to the next; None for an answer a picture."""
    if given is not None and given < 1:
        raise UsageError(f"--stride cannot be {given}. Give a positive number.")
    if given and (isinstance(cube, Stack) or not ensemble.classifies_tiles):
        why = "a stack gets one class a picture" if ensemble.classifies_tiles else f"{ensemble.name} takes every pixel"
        raise UsageError(f"--stride is for a tile classifier on a slide or cube, but {why}. Leave it out.")
    if not ensemble.classifies_tiles:
        return 1
    if isinstance(cube, Stack) or (not given and ensemble.shared("whole") and not isinstance(cube, Slide)):
        return None
    if origin and not given and origin[0]["target"] == "class" and not origin[1].is_whole:
        patch_set, member = origin  # its own tiles, unless they are a large slide's many candidates
        if patch_set.history[-1]["options"]["stride"] or sum(member.counts.values()) <= MOST_CANDIDATES:
            return member.stride
    stride = given or min(member["size"] for member in ensemble.members)
    check_grid(cube, stride)
    return stride


def _planes(ensemble: Ensemble, cube: Cube, origin: Origin, points: grid.Points) -> tuple[Cube, dict[str, np.ndarray]]:
    """The cube with the labels that count, and what scores these pixels of it."""
    seen = [found for model in ensemble.members for found in model.seen(cube, points)]
    splits, planes = [split for split, _ in seen], {}
    if origin:  # only this patch set's test part counts, and of that only what no model has seen
        patch_set, member = origin
        split = patch_set.planes(member)[1]
        if later := cube.facts.framing[len(member.facts.framing) :]:
            split = framed(grid.at(split, member.stride, grid.middles(member.shape, 1)), later)
        splits.append((grid.at(split, 1 if later else member.stride, points) == TEST) * np.uint8(TEST))
    elif seen:
        cube = _with_study_labels(ensemble, cube)
    if cube.labels:
        planes["truth"] = cube.labels_at(*points)
    if splits:
        planes["split"] = reduce(strictest, splits)
    if seen:
        planes["reached"] = np.any([reached for _, reached in seen], 0).view(np.uint8)
    return cube, planes


def _stack_planes(ensemble: Ensemble, stack: Stack, origin: Origin, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    parts = [model.picture_parts(stack) for model in ensemble.members]
    if origin:
        parts.append((origin[0].planes(origin[1])[1][:, 0] == TEST) * np.uint8(TEST))
    frame = Window(0, shape[0] // len(stack.pictures), 0, shape[1])
    planes = {"split": np.broadcast_to(reduce(strictest, parts).repeat(frame.bottom)[:, None], shape)}
    if stack.mask:
        planes["truth"] = np.full(shape, -1, np.int32)
        for rows, one in zip(np.split(planes["truth"], len(stack.pictures)), stack.cubes(), strict=True):
            mask = one.labels_at(*grid.middles(one.shape, max(one.shape[1:]) if ensemble.classifies_tiles else 1))
            rows[: mask.shape[0], : mask.shape[1]] = mask
    return planes


def _with_study_labels(ensemble: Ensemble, cube: Cube) -> Cube:
    """A patch set's labels replaced those of its own cubes, and serve a copy that has none."""
    picture = cube.facts.fingerprint, cube.facts.framing, cube.shape[1:]
    for own in filter(None, map(_own_patch_set, ensemble.members)):
        for member in own.members:
            is_same = (member.facts.fingerprint, member.facts.framing, member.shape[1:]) == picture
            if is_same and (not cube.is_labelled or (cube.recipe and cube.recipe == member.recipe)):
                return own.labelled(cube, member)
    return cube
