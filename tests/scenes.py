"""Small made-up inputs, and ways to run the command and look at what it wrote."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import zarr
from PIL import Image

ROOT = Path(__file__).parents[1]
ENVI_TYPES = {"u1": 1, "i2": 2, "i4": 3, "f4": 4, "f8": 5, "u2": 12, "u4": 13, "i8": 14, "u8": 15}


def environment():
    """`hsitool` is the one beside this Python."""
    return os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def shell(command, stdin=""):
    result = subprocess.run(
        ["bash", "-o", "pipefail", "-c", command], input=stdin, capture_output=True, text=True, env=environment()
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result


def scene(seed=0, shape=(24, 30), bands=6, ids=(1, 10, 14)):
    """A float32 (band, y, x) cube of stripes, each with its class's spectrum, and its labels."""
    rng = np.random.default_rng(seed)
    stripe = (np.arange(shape[1]) * len(ids) // shape[1] + seed) % len(ids) + np.zeros(shape, int)
    spectra = np.random.default_rng(99).uniform(0.2, 0.9, (bands, len(ids)))
    cube = spectra[:, stripe] + rng.normal(0, 0.02, (bands, *shape))
    return cube.astype(np.float32), np.array(ids, np.uint8)[stripe]


def write_envi(path, cube, interleave="bsq", offset=0, extra=""):
    """A (band, y, x) cube as `path`, a header, and its `.raw`."""
    path = Path(path)
    order = {"bsq": (0, 1, 2), "bil": (1, 0, 2), "bip": (1, 2, 0)}[interleave.lower()]
    with path.with_suffix(".raw").open("wb") as file:
        file.write(b"\xff" * offset + cube.transpose(order).tobytes())
    path.write_text(
        f"ENVI\nsamples = {cube.shape[2]}\nlines = {cube.shape[1]}\nbands = {cube.shape[0]}\n"
        f"data type = {ENVI_TYPES[cube.dtype.str[1:]]}\ninterleave = {interleave}\nheader offset = {offset}\n"
        f"byte order = {int(cube.dtype.str[0] == '>')}\n{extra}"
    )
    return path


def write_scene(name, cube, labels):
    """A cube and its mask, as a source."""
    import hsitool

    np.save(f"{name}-labels.npy", labels)
    return hsitool.Source(write_envi(f"{name}.hdr", cube), labels=f"{name}-labels.npy")


def write_study(folder, subjects=4, each=1):
    folder = Path(folder)
    blank = np.random.default_rng(0).integers(2000, 3000, (6, 24, 30)).astype("u2")
    wavelengths = "wavelength = {500, 550, 600, 650, 700, 750}"
    write_envi(folder / "blank.hdr", blank, extra=wavelengths)
    lines = ["image,blank,labels,subject"]
    for number in range(subjects * each):
        cube, labels = scene(number)
        write_envi(folder / f"scan{number}.hdr", (cube * blank).astype("u2"), extra=wavelengths)
        Image.fromarray(labels).save(folder / f"scan{number}.png")
        lines.append(f"scan{number}.hdr,blank.hdr,scan{number}.png,{number // each:03}")
    (folder / "study.csv").write_text("\n".join(lines) + "\n")
    return folder / "study.csv"


def array(store, name="0"):
    """Read with plain zarr, as another program would."""
    return zarr.open_array(Path(store) / name, mode="r")[...]


def attributes(store):
    return zarr.open_group(store, mode="r").attrs["hsitool"]


def files(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
