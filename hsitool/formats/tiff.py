"""TIFF: a page a band, samples a pixel, or the axes that OME and ImageJ declare."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tifffile

from hsitool.errors import HsiError, by
from hsitool.formats.raster import Mapped, Raster, Request

_MOST_PYRAMID_BYTES = 1 << 30


def _raise_damage(record: logging.LogRecord) -> bool:
    """tifffile only logs a broken chain of pages, and returns the bands before the break."""
    if record.levelno >= logging.ERROR or "missing" in record.getMessage().lower():
        raise ValueError(record.getMessage())
    return False


@contextmanager
def opened(path: Path) -> Iterator[tifffile.TiffFile]:
    tifffile.logger().addFilter(_raise_damage)
    try:
        with tifffile.TiffFile(path) as file:
            yield file
    finally:
        tifffile.logger().removeFilter(_raise_damage)


def read(path: Path, request: Request) -> Raster:
    with opened(path) as file:
        return _read_series(path, file)


def _read_series(path: Path, file: tifffile.TiffFile) -> Raster:
    series = file.series[0]
    if (file.is_svs or series.is_pyramidal) and series.nbytes > _MOST_PYRAMID_BYTES:
        raise HsiError(
            f"{path} is a pyramid of {by(series.shape)} {series.dtype}, too large to read whole, and only 8-bit RGB "
            "slides are read by tiles. Export a region as a plain TIFF, or a mask as polygons."
        )
    alike = [other for other in file.series if other.shape == series.shape]
    if len(alike) > 1 and series.ndim == 2:  # pages that were appended one by one
        return Raster(np.stack([page.asarray() for page in alike]), [path], "byx")
    if len(alike) > 1:
        raise HsiError(f"{path} holds {len(alike)} images of {by(series.shape)}. Save one cube a file.")
    array: np.ndarray | Mapped
    if series.dataoffset is None:
        array = series.asarray()
    else:
        array = Mapped(path, series.shape, series.dtype.newbyteorder(file.byteorder), series.dataoffset)
    if series.kind == "shaped" and series.axes == "QYX":  # a bare array, saved with no word on its axes
        return Raster(array, [path], usual_axes="byx")
    axes = "".join(
        axis.lower() if axis in "YX" else "b" if length > 1 else "1"
        for axis, length in zip(series.axes, series.shape, strict=True)
    )
    no_data = series.keyframe.tags.valueof("GDAL_NODATA")
    return Raster(array, [path], axes if axes.count("b") < 2 else None, no_data=float(no_data) if no_data else None)
