"""PNG pictures of cubes, predictions and explanations."""

import colorsys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Unpack

import cv2
import numpy as np
from PIL import Image, PngImagePlugin

from hsitool.algorithms.splits import TEST
from hsitool.algorithms.windows import Window
from hsitool.errors import HsiError, UsageError
from hsitool.formats.sources import Source, as_source
from hsitool.reports.heat_map import heat_map
from hsitool.steps.truth import Case, cases
from hsitool.stores.cube import Core, Cube
from hsitool.stores.explanation import Explanation
from hsitool.stores.facts import captions
from hsitool.stores.images import block_shape
from hsitool.stores.outputs import PNG_KEY, Input, Recipe, Where, make
from hsitool.stores.prediction import Prediction
from hsitool.stores.store import PathLike, peek

Colour = tuple[int, ...]
Legend = list[tuple[Colour, str]]

BLACK, GREY, WHITE, GREEN, RED = (0, 0, 0), (110, 110, 110), (255, 255, 255), (0, 160, 0), (230, 0, 0)
# Okabe and Ito's colours, which colour-blind readers can tell apart, and then others that show on white and on black.
_FIRST_COLOURS = (
    *("0072b2", "e69f00", "009e73", "cc79a7", "56b4e9", "d55e00", "f0e442"),
    *("882255", "8c8c1e", "4030c0", "ffa8a0", "7d5233", "b040ff", "7fe03c", "a8a8a8", "00dcdc"),
)
_RGB_NM = (640, 550, 460)
_SMALLEST_SIDE = 512


def show(
    source: Source | PathLike, *, errors: bool = False, bands: Sequence[int] | None = None, **where: Unpack[Where]
) -> Path:
    """Draw a cube in false colour, a prediction as a class map or an error map, or an explanation.

    `bands` are those for red, green and blue, counted from 1. A source's `labels` replace a prediction's own.
    """
    source = as_source(source)
    subject: Input
    if (kind := peek(Path(source.path)).get("kind")) == Explanation.kind and not errors:
        subject = explanation = Explanation.open(source.path)
        name, draw = explanation["name"] + "-bands", partial(_explanation, explanation)
    elif errors or kind == Prediction.kind:
        [subject] = [case] = cases([Prediction.open(source.path)], source.labels, source.zero, source.variables)
        name, draw = case.facts.name + "-errors" * errors, partial(error_map if errors else _class_map, case)
    else:
        subject = cube = source.open()
        name, draw = cube.facts.name, partial(false_colour, cube, bands)
    if (bands and not isinstance(subject, Cube)) or (source.labels and not errors):
        raise UsageError("--bands is for cubes, and --labels is for --errors. Leave out the one that does not apply.")
    recipe = Recipe("show", 2, [subject], {"errors": errors, "bands": bands})
    text = PngImagePlugin.PngInfo()
    text.add_text(PNG_KEY, recipe.hash)
    return make(
        recipe,
        name,
        lambda path: _compose(*draw()).save(path, "PNG", pnginfo=text, compress_level=1),
        suffix=".png",
        **where,
    )


def false_colour(cube: Cube, bands: Sequence[int] | None) -> tuple[np.ndarray, Legend]:
    count, wavelengths = cube.shape[0], cube.facts.wavelengths_nm
    if bands:
        if len(bands) != 3 or not all(1 <= band <= count for band in bands):
            raise HsiError(f"{cube.path} has bands 1 to {count}. Give --bands as three of them: red,green,blue.")
        chosen = [band - 1 for band in bands]
    elif wavelengths and min(wavelengths) < 500 and max(wavelengths) > 600:
        chosen = [int(abs(np.array(wavelengths) - nm).argmin()) for nm in _RGB_NM]
    else:
        chosen = [0, 1, 2] if count == 3 and not wavelengths else [count * 3 // 4, count // 2, count // 8]
    planes = np.empty((3, *cube.shape[1:]), np.float32)

    def keep(window: Window, values: np.ndarray, core: Core) -> None:
        planes[:, *window.slices] = values[chosen]

    cube.sweep(block_shape(cube.shape), keep)
    for plane in planes:
        valid = plane[~np.isnan(plane)]
        low, high = np.percentile(valid, (1, 99)) if len(valid) else (0, 1)
        plane[:] = np.nan_to_num((plane - low) * (255 / (high - low or 1))).clip(0, 255)
    bands_said = [f"band {band + 1}" + (f", {wavelengths[band]:.0f} nm" if wavelengths else "") for band in chosen]
    return planes.astype(np.uint8).transpose(1, 2, 0), list(zip((RED, GREEN, (0, 0, 230)), bands_said, strict=True))


def class_colour(number: int) -> Colour:
    if number < len(_FIRST_COLOURS):
        return tuple(bytes.fromhex(_FIRST_COLOURS[number]))
    return tuple(
        round(255 * part) for part in colorsys.hls_to_rgb(number * 0.618 % 1, (0.3, 0.7, 0.5)[number % 3], 0.7)
    )


def _caption(prediction: Prediction, class_id: int) -> str:
    return captions([class_id], prediction["class_names"])[0]


def _class_map(case: Case) -> tuple[np.ndarray, Legend]:
    prediction = case.prediction
    ids, plane = prediction["classes"], prediction.called()
    legend: Legend = [(class_colour(number), _caption(prediction, class_id)) for number, class_id in enumerate(ids)]
    index = np.searchsorted(ids, plane)
    if (empty := plane == prediction["no_data"]).any():
        index[empty] = len(legend)
        legend.append((BLACK, "no data"))
    return _paint(index, legend)


def error_map(case: Case, common: np.ndarray | bool = True) -> tuple[np.ndarray, Legend]:
    """The Inception-FSCA paper's colours. What the model has seen is grey, since being right there proves nothing."""
    prediction, labels = case.prediction, case.labels()
    if labels.max() < 0:
        raise HsiError(f"there are no labels for {prediction.path}. Give --labels with a mask or a study table.")
    plane, ids = prediction.called(), prediction["classes"]
    legend: Legend = [(BLACK, "unlabelled or no data"), (GREY, "not in the test part"), (RED, "mistake")]
    if len(ids) == 2:
        legend += [
            (GREEN, f"true negative ({_caption(prediction, ids[0])})"),
            (WHITE, f"true positive ({_caption(prediction, ids[1])})"),
        ]
    else:
        legend += [(GREEN, "right")]
    conditions = [
        (labels < 0) | (plane == prediction["no_data"]),
        ~((prediction.split() == TEST) & common),
        plane != labels,
        plane == ids[0],
    ]
    return _paint(np.select(conditions, range(4), len(legend) - 1), legend)


def _explanation(explanation: Explanation) -> tuple[np.ndarray, Legend]:
    legend = [(class_colour(number), caption) for number, caption in enumerate(explanation.captions)]
    pixels = heat_map(explanation, np.array([*(colour for colour, _ in legend), BLACK], np.uint8))
    return pixels, legend if "view_weights" in explanation.attributes else []


def _paint(index: np.ndarray, legend: Legend) -> tuple[np.ndarray, Legend]:
    return np.array([colour for colour, _ in legend], np.uint8)[index], legend


def _compose(pixels: np.ndarray, legend: Legend) -> Image.Image:
    """The picture at the top left, enlarged by a whole factor if it is small, and the legend to its right."""
    factor = -(-_SMALLEST_SIDE // max(pixels.shape[:2]))
    pixels = pixels.repeat(factor, 0).repeat(factor, 1)
    height, width = pixels.shape[:2]
    unit = max(16, max(height, width) // 48)
    font, line = cv2.FontFace("sans"), unit * 3 // 2  # Pillow's own font has no accents
    longest = max((cv2.getTextSize((0, 0), caption, (0, 0), font, unit)[2] for _, caption in legend), default=-4 * unit)
    canvas = np.full((max(height, line * (len(legend) + 1)), width + 4 * unit + longest, 3), 240, np.uint8)
    canvas[:height, :width] = pixels
    for number, (colour, caption) in enumerate(legend):
        left, top = width + unit, unit + number * line
        canvas[top - 1 : top + unit + 1, left - 1 : left + unit + 1] = 60
        canvas[top : top + unit, left : left + unit] = colour
        cv2.putText(canvas, caption, (left + line, top + unit * 7 // 8), (20, 20, 20), font, unit, 500)
    return Image.fromarray(canvas)
