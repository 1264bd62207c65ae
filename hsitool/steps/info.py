"""What a file or store is."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hsitool.algorithms.splits import PARTS, count_classes
from hsitool.formats.sources import Source, as_source
from hsitool.stores.slide import Slide
from hsitool.stores.stack import Stack
from hsitool.stores.store import PathLike, peek

_SHOWN = {
    "cube": ("invalid_values",),
    "stack": ("invalid_values",),
    "patch set": ("size", "target", "stride", "split", "folds", "classes", "class_names", "zero"),
    "model": (
        *("architecture", "options", "size", "target", "bands", "wavelengths_nm", "pixel_size_um", "preprocessing"),
        *("classes", "class_names", "zero", "fold", "folds"),
    ),
    "prediction": ("shape", "stride", "pictures", "classes", "class_names", "no_data", "planes"),
    "explanation": ("architecture", "classes", "class_names", "samples", "decisive", "mapped", "view_weights"),
    "scores": ("scores",),
}


def info(source: Source | PathLike) -> dict[str, Any]:
    """The facts of any of our stores, or of a foreign cube as it will be read."""
    source = as_source(source)
    stored = peek(Path(source.path))
    found: dict[str, Any] = {"path": str(source.path), "kind": stored.get("kind", "cube")}
    if found["kind"] in ("cube", "stack"):
        cube = source.open()
        found |= {"shape": list(cube.shape), "bands": cube.shape[0], "dtype": cube.dtype.name} | asdict(cube.facts)
        found |= {key: str(path) for key, path in found.pop("links").items()}
        if isinstance(cube, Slide):
            found |= {"levels": [list(level.shape) for level in cube.pyramid.levels], "labelled": bool(cube.labels)}
        else:
            found["labels"] = count_classes(cube.labels()) if cube.labels else None
        if isinstance(cube, Stack):
            found |= _of_stack(cube)
    if images := stored.get("cubes") or stored.get("images"):
        found["images"] = len(images)
        found["pixels" if stored["target"] == "center" else "tiles"] = {
            part: sum(image["counts"][part] for image in images) for part in PARTS
        }
    keys = (*_SHOWN.get(found["kind"], ()), "format_version", "recipe", "history")
    return found | {key: stored[key] for key in keys if key in stored}


def _of_stack(stack: Stack) -> dict[str, Any]:
    """A foreign stack's pictures are not read through, so their sizes and their damage are unknown."""
    listed = stack.listed
    return {
        "kind": "stack",
        "shape": list(stack.shape) if stack.facts.fingerprint else None,
        "pictures": len(listed),
        "classes": dict(Counter(picture.image_class for picture in listed if picture.image_class)),
        "masks": stack.mask is not None,
        "subjects": len({picture.subject for picture in listed} - {None}),
        "parts": dict(Counter(PARTS[picture.part] for picture in listed if picture.part is not None)),
        "unreadable": list(stack.unreadable),
    }
