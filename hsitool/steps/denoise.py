"""Filter a cube."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from hsitool.algorithms import spectral_filters
from hsitool.algorithms.noise import Noise, Sample
from hsitool.algorithms.windows import Window
from hsitool.errors import HsiError, UsageError, check_choice
from hsitool.formats.masks import Mask
from hsitool.formats.sources import Source, as_given, as_source
from hsitool.progress import log
from hsitool.steps.rewrite import rewrite
from hsitool.stores import images
from hsitool.stores.cube import Cube, Edit
from hsitool.stores.outputs import Recipe, Where
from hsitool.stores.store import PathLike

# Each method's options and their defaults. None leaves the choice to the cube's noise.
METHODS: dict[str, dict[str, Any]] = {
    "median": {"size": 3},
    "wavelet": {"wavelet": "db2", "levels": 2, "strength": 1.0},
    "smooth": {"size": None, "order": 2},
    "mnf": {"components": None},
    "inpaint": {"mask": None},
}
LARGEST_SIZE = 31
_LIMITS = {"levels": (1, 4), "strength": (0.1, 10), "order": (0, 6), "components": (1, 100_000)}


def denoise(
    source: Source | PathLike,
    *,
    method: str = "median",
    size: int | None = None,
    order: int | None = None,
    wavelet: str | None = None,
    levels: int | None = None,
    strength: float | None = None,
    components: int | None = None,
    mask: PathLike | None = None,
    **where: Unpack[Where],
) -> Path:
    """Write the filtered cube or stack. `METHODS` lists the options that each method takes."""
    given = {"size": size, "order": order, "wavelet": wavelet, "levels": levels, "strength": strength}
    options = _settle(method, **given, components=components, mask=mask)
    options.pop("mask", None)  # a file enters the recipe by what it holds
    source = as_source(source)
    cube = source.open()
    _check_bands(cube, method, options)
    masks = [Mask.open(Path(mask), source.variables)] if mask else []
    typed = as_given([(source, cube)]) | ({"mask": Path(mask)} if mask else {})
    recipe = Recipe("denoise", 2, [cube, *masks], {"method": method} | options, typed)
    flags = (f"--{name} {value if name == 'wavelet' else format(value, '.15g')}" for name, value in options.items())
    steps = [" ".join(["denoise --method", method, *flags, *["--mask"] * len(masks)])]
    if method == "inpaint":
        from hsitool.steps.inpaint import Inpainter

        return rewrite(recipe, cube, Inpainter(masks[0] if masks else None, steps), **where)

    def change(cube: Cube) -> Edit:
        if method != "median":
            return Edit(*_fit(cube, method, options), steps)
        from hsitool.algorithms.filters import median

        dtype = np.uint8 if cube.dtype == np.uint8 else np.float32

        def transform(window: Window, values: np.ndarray) -> np.ndarray:
            return median(values.astype(dtype, copy=False), **options)

        return Edit(cube, transform, options["size"] // 2, steps, dtype=dtype)

    return rewrite(recipe, cube, change, **where)


def _settle(method: str, **given: Any) -> dict[str, Any]:
    check_choice("--method", method, METHODS)
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        if name not in METHODS[method]:
            owners = " or ".join(other for other, names in METHODS.items() if name in names)
            own = ", ".join(f"--{option}" for option in METHODS[method])
            raise UsageError(f"--{name} is for --method {owners}, but the method is {method}, which takes {own}.")
        if name in _LIMITS and not _LIMITS[name][0] <= value <= _LIMITS[name][1]:
            raise UsageError("--{} cannot be {}. Give a number from {} to {}.".format(name, value, *_LIMITS[name]))
    options = {name: value for name, value in (METHODS[method] | given).items() if value is not None}
    if (size := options.get("size")) is not None:
        least, most = (3, LARGEST_SIZE) if method == "median" else (_least_size(options["order"]), 999)
        if size % 2 == 0 or not least <= size <= most:
            lower = ", or a lower --order" * (method == "smooth" and 3 <= size < least)
            raise UsageError(f"--size cannot be {size}. Give an odd number from {least} to {most}{lower}.")
    if "wavelet" in given:
        from hsitool.algorithms.wavelets import WAVELETS

        check_choice("--wavelet", given["wavelet"], WAVELETS)
    return options


def _least_size(order: int) -> int:
    """A polynomial passes through every point of a smaller window."""
    return (order + 2) | 1


def _check_bands(cube: Cube, method: str, options: dict[str, Any]) -> None:
    if method == "smooth":
        least, advice = options.get("size", _least_size(options["order"])), "a smaller --size or --order"
    elif method == "mnf":
        least, advice = options.get("components", 1) + 1, "fewer --components"
    else:
        return
    if cube.shape[0] < least:
        raise HsiError(
            f"{cube.path} has {cube.shape[0]} bands, but --method {method} needs {least} with these options. "
            f"Use {advice}, or --method wavelet."
        )


def _fit(
    cube: Cube, method: str, options: dict[str, Any]
) -> tuple[Cube, Callable[[Window, np.ndarray], np.ndarray], int]:
    """The cube with what a first pass has learnt, the filter, and the margin that it needs."""
    if "size" in options:
        spectral = spectral_filters.fixed_smoothing(cube.shape[0], **options)
    else:
        cube, noise = _survey(cube)
        if method == "wavelet":
            from hsitool.algorithms.wavelets import WaveletFilter

            spatial = WaveletFilter(noise, **options)
            return cube, spatial, spatial.margin
        spectral = (spectral_filters.mnf if method == "mnf" else spectral_filters.adaptive_smoothing)(noise, **options)
    return cube, lambda window, values: spectral(values), 0


def _survey(cube: Cube) -> tuple[Cube, Noise]:
    sample = Sample(cube.shape)
    facts = cube.sweep(images.block_shape(cube.shape), sample.add, margin=1)
    noise = sample.noise()
    if idle := cube.shape[0] - len(noise.live):
        log.info(f"{facts.name}: {idle} of {cube.shape[0]} bands are constant or mostly invalid, and stay as they are")
    return replace(cube, facts=facts), noise
