"""What the report takes from the images themselves: maps, and the classes' spectra."""

import base64
import io
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from hsitool import progress
from hsitool.algorithms.metrics import divide
from hsitool.algorithms.windows import Window
from hsitool.reports.show import BLACK, Colour, Legend, error_map, false_colour
from hsitool.steps.evaluate import Evaluation
from hsitool.steps.truth import Case
from hsitool.stores.cube import Core, Cube
from hsitool.stores.images import block_shape

MOST_IMAGES = 12
MOST_MAPS = 36  # of images times groups, so that more models get fewer images
LONGEST_SIDE = 400


@dataclass
class Gallery:
    images: list[dict[str, Any]] = field(default_factory=list)
    error_legend: Legend = field(default_factory=list)
    without_cube: list[str] = field(default_factory=list)
    wavelengths_nm: list[float] | None = None
    # For each true class, the (3, band) count, sum and sum of squares of its values.
    sums: defaultdict[int, Any] = field(default_factory=lambda: defaultdict(int))

    def spectra(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Each class's mean and standard deviation by band."""
        moments = {id_: divide(sums[1:], sums[0]) for id_, sums in sorted(self.sums.items())}
        return {id_: (mean, np.sqrt((square - mean**2).clip(0))) for id_, (mean, square) in moments.items()}

    def add_spectra(self, cube: Cube, labels: np.ndarray) -> None:
        blocks = {}

        def add(window: Window, values: np.ndarray, core: Core) -> None:
            here = labels[window.slices]
            for class_id in np.unique(here[here >= 0]).tolist():
                spectra = values[:, here == class_id].astype(float)
                valid = np.isfinite(spectra)
                spectra[~valid] = 0
                blocks[class_id, window] = np.array([valid.sum(1), spectra.sum(1), np.vecdot(spectra, spectra)])

        cube.sweep(block_shape(cube.shape), add)
        for class_id, window in sorted(blocks):  # in one order, however the threads ran
            self.sums[class_id] += blocks[class_id, window]
        self.wavelengths_nm = self.wavelengths_nm or cube.facts.wavelengths_nm


def gallery(evaluation: Evaluation, colours: Mapping[int, Colour]) -> Gallery:
    """Of a large study, images at even steps from the first group's worst to its best."""
    groups = [
        {case.image: (case, row) for case, row in zip(cases, scores["images"], strict=True)}
        for cases, scores in zip(evaluation.scored_images, evaluation.scores, strict=True)
    ]
    ranked = sorted(groups[0].values(), key=lambda pair: pair[1]["overall_accuracy"])
    count = min(len(ranked), MOST_IMAGES, max(2, MOST_MAPS // len(groups)))
    found = Gallery()
    with progress.track("drawing", count) as advance:
        for case, _ in (ranked[round(place)] for place in np.linspace(0, len(ranked) - 1, count)):
            labels, common, cube = case.labels(), evaluation.common(case), case.cube()
            if cube:
                found.add_spectra(cube, np.where(case.scorable() & common, labels, -1))
            else:
                found.without_cube.append(case.facts.name)
            models = []
            for group, images in zip(evaluation.groups, groups, strict=True):
                if case.image in images:
                    twin, row = images[case.image]
                    errors, legend = error_map(twin, common)
                    found.error_legend = list(dict.fromkeys([*found.error_legend, *legend]))
                    pictures = {"classes": _classes(twin, colours), "errors": _embedded(errors[_thinned(errors)])}
                    models.append({"name": group.name, "accuracy": row["overall_accuracy"], **pictures})
            photo = _embedded(false_colour(cube, None)[0], is_photo=True) if cube else None
            truth = _painted(labels, colours)
            found.images.append({"facts": case.facts, "photo": photo, "truth": truth, "models": models})
            advance(1)
    return found


def _thinned(plane: np.ndarray) -> tuple[slice, slice]:
    every = slice(None, None, -(-max(plane.shape[:2]) // LONGEST_SIDE))
    return every, every


def _classes(case: Case, colours: Mapping[int, Colour]) -> str:
    plane = case.prediction.called().astype(np.int32)
    return _painted(np.where(plane == case.prediction["no_data"], -1, plane), colours)


def _painted(ids: np.ndarray, colours: Mapping[int, Colour]) -> str:
    ids = ids[_thinned(ids)]
    present, index = np.unique(ids, return_inverse=True)
    return _embedded(np.array([colours.get(id_, BLACK) for id_ in present.tolist()], np.uint8)[index])


def _embedded(pixels: np.ndarray, *, is_photo: bool = False) -> str:
    """A data address. Maps, and photos that the browser will enlarge, keep their exact colours."""
    picture, file = Image.fromarray(pixels), io.BytesIO()
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    kind = "jpeg" if is_photo and max(picture.size) > LONGEST_SIDE // 2 else "png"
    (picture if is_photo else picture.quantize()).save(file, kind, quality=85, optimize=True)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
