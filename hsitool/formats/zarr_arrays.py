"""Zarr v2 and v3 from other programs: a bare array, a group of arrays, or the finest level of an OME-Zarr image."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import zarr

from hsitool.formats.raster import Raster, Request

MARKERS = ("zarr.json", ".zarray", ".zgroup")


def read(path: Path, request: Request) -> Raster:
    node = zarr.open(path, mode="r")
    if isinstance(node, zarr.Group):
        attributes: Any = node.attrs.get("ome", node.attrs)
        if "multiscales" in attributes:
            return _read_ome(path, node, attributes["multiscales"][0])
        arrays = dict(node.arrays())
        node = arrays[request.choose(path, {name: array.shape for name, array in arrays.items()})]
    names: Any = getattr(node.metadata, "dimension_names", None) or node.attrs.get("_ARRAY_DIMENSIONS")
    return Raster(node, [path], _letters(names, node.shape) if names else None, variable=node.basename or None)


def _read_ome(path: Path, group: zarr.Group, image: dict[str, Any]) -> Raster:
    level = image["datasets"][0]
    array = group[level["path"]]
    assert isinstance(array, zarr.Array)
    is_in_um = image["axes"][-1].get("unit") == "micrometer"
    pixel_size_um = level["coordinateTransformations"][0]["scale"][-1] if is_in_um else None
    return Raster(
        array, [path], _letters([axis["name"] for axis in image["axes"]], array.shape), pixel_size_um=pixel_size_um
    )


def _letters(names: Sequence[str | None], shape: tuple[int, ...]) -> str | None:
    lowered = (str(name).lower() for name in names)
    axes = "".join(
        name if name in ("y", "x") else "b" if n > 1 else "1" for name, n in zip(lowered, shape, strict=True)
    )
    return axes if axes.count("y") == axes.count("x") == 1 and axes.count("b") < 2 else None
