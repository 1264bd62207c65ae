"""MATLAB files: version 5 to 7 through SciPy, and 7.3, which is HDF5 with the axes reversed."""

import re
from pathlib import Path

import h5py
import scipy.io

from hsitool.formats.raster import Raster, Request

_NUMERIC = re.compile(r"double|single|logical|u?int\d+")


def read(path: Path, request: Request) -> Raster:
    if h5py.is_hdf5(path):
        file = h5py.File(path)
        shapes = {name: item.shape[::-1] for name, item in file.items() if isinstance(item, h5py.Dataset)}
        name = request.choose(path, shapes)
        array = file[name]
        return Raster(array, [path], {2: "xy", 3: "bxy"}.get(array.ndim), axes_are_reversed=True, variable=name)
    name = request.choose(
        path, {name: shape for name, shape, kind in scipy.io.whosmat(path) if _NUMERIC.fullmatch(kind)}
    )
    array = scipy.io.loadmat(path, variable_names=[name])[name]
    return Raster(array, [path], "yxb" if array.ndim == 3 else None, variable=name)
