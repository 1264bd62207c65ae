"""The OME-Zarr 0.5 layout that cubes and predictions share."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from hsitool.algorithms.windows import even_step
from hsitool.stores.store import create_array, write_array, write_group

BLOCK_VALUES = 5 << 20
_CHUNK_ROWS, _CHUNK_COLUMNS = 16, 256


def block_shape(shape: tuple[int, ...], *, rows: int = 64, values: int = BLOCK_VALUES) -> tuple[int, int]:
    """The (y, x) size of a block of about `values` values: at least `rows` high, and full width where that fits."""
    bands, height, width = shape
    columns = even_step(width, max(16, values // (bands * rows)))
    return even_step(height, max(rows, values // (bands * columns))), columns


def create_image(folder: Path, shape: tuple[int, int, int], dtype: Any, block: tuple[int, int]) -> zarr.Array:
    """Array `0`, in shards that are `block` rounded up to whole chunks.

    Chunks hold whole spectra, and few rows, so that a filter's margin costs little. They are not compressed:
    lz4 saves about a tenth of a noisy float32 cube and doubles the time to write and read it.
    """
    chunks = even_step(block[0], _CHUNK_ROWS), even_step(block[1], _CHUNK_COLUMNS)
    shards = (math.ceil(length / side) * side for length, side in zip(block, chunks, strict=True))
    return create_array(
        folder / "0",
        shape,
        dtype,
        chunks=(shape[0], *chunks),
        shards=(shape[0], *shards),
        axes=("c", "y", "x"),
        compress=False,
    )


def shard_shape(array: zarr.Array) -> tuple[int, int]:
    assert array.shards
    return array.shards[1], array.shards[2]


def multiscales(axes: str, pixel_size_um: float | None, scales: Sequence[float] = (1,)) -> dict[str, Any]:
    """`scales` are the sides of each level's pixels, in those of the image."""
    space = {"type": "space"} | ({"unit": "micrometer"} if pixel_size_um else {})
    sides = [[1.0 if axis == "c" else (pixel_size_um or 1.0) * scale for axis in axes] for scale in scales]
    image = {
        "name": "image",
        "axes": [{"name": axis} | ({"type": "channel"} if axis == "c" else space) for axis in axes],
        "datasets": [
            {"path": str(level), "coordinateTransformations": [{"type": "scale", "scale": side}]}
            for level, side in enumerate(sides)
        ],
    }
    return {"version": "0.5", "multiscales": [image]}


def write_labels(folder: Path, planes: Mapping[str, np.ndarray], pixel_size_um: float | None, scale: float = 1) -> None:
    describe_labels(folder, list(planes), pixel_size_um, [scale])
    for name, plane in planes.items():
        write_array(folder / "labels" / name / "0", plane, ("y", "x"))


def describe_labels(folder: Path, names: list[str], pixel_size_um: float | None, scales: Sequence[float]) -> None:
    if names:
        write_group(folder / "labels", {"ome": {"version": "0.5", "labels": names}})
    for name in names:
        ome = multiscales("yx", pixel_size_um, scales) | {"image-label": {"source": {"image": "../../"}}}
        write_group(folder / "labels" / name, {"ome": ome})
