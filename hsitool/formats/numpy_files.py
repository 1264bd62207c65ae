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


def headers(path: Path) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    """The shape and type of each array. That of an `.npy` is named as the file is."""
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            return {path.stem: _header(file)[::2]}
    found = {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                found[name.removesuffix(".npy")] = _header(member)[::2]
    return found


def load(path: Path, name: str | None) -> np.ndarray | Mapped:
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            shape, fortran, dtype = _header(file)
            return Mapped(path, shape, dtype, file.tell(), "F" if fortran else "C")
    with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
        return np.lib.format.read_array(member, allow_pickle=False)


def read(path: Path, request: Request) -> Raster:
    name = None
    if path.suffix.lower() == ".npz":
        name = request.choose(path, {n: shape for n, (shape, dtype) in headers(path).items() if dtype.kind in "biuf"})
    return Raster(load(path, name), [path], variable=name)
