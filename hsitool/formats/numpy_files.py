"""NumPy's `.npy` and `.npz`. Pickled objects are never loaded."""

import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from hsitool.formats.raster import Mapped, Raster, Request


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def read(path: Path, request: Request) -> Raster:
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            shape, fortran, dtype = _header(file)
            return Raster(Mapped(path, shape, dtype, file.tell(), "F" if fortran else "C"), [path])
    with zipfile.ZipFile(path) as archive:
        shapes = {}
        for name in archive.namelist():
            with archive.open(name) as member:
                shape, _, dtype = _header(member)
            if dtype.kind in "biuf":
                shapes[name.removesuffix(".npy")] = shape
        name = request.choose(path, shapes)
        with archive.open(f"{name}.npy") as member:
            return Raster(np.lib.format.read_array(member, allow_pickle=False), [path], variable=name)
