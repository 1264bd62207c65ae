"""How each stage's time and peak memory grow with the study. Nothing else should be running.

    python -m tests.benchmarks.scaling [cubes] [budget] [tiny]

cubes   the whole pipe, a stage at a time, on 10 cubes and on 100
budget  `train` on a study that just fits its 512 MB pool, and on one whose training part is ten times that pool
tiny    the whole pipe on 100 and 1,000 tiny cubes, where anything quadratic stands out

It needs about 10 GB of temporary disk. Times are those of whole commands, start-up included.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from tests.benchmarks.speed import BANDS, HSITOOL, run
from tests.scenes import write_envi

USUAL, TINY = (BANDS, 256, 320), (6, 24, 30)
CUBE_MB = 4 * np.prod(USUAL) / 2**20


def write_study(folder, count, shape):
    """12-bit scans of two tissues, each of its own subject, with their masks, one blank and a table."""
    rng = np.random.default_rng(0)
    band, y, x = np.ogrid[: shape[0], : shape[1], : shape[2]]
    light = np.broadcast_to(2000 + 20 * band, shape)
    write_envi(folder / "blank.hdr", light.astype("u2"))
    noise = rng.normal(0, 300, np.prod(shape) + count).astype("f4")
    spectra = (light[:, 0, :1] * (0.6 + 0.2 * np.sin(band[:, 0] / 9 + [0, 0.2]))).astype("f4")
    lines = ["image,blank,labels,subject"]
    for number in range(count):
        tissue = (np.sin(11 * y[0] / shape[1] + number) * np.cos(10 * x[0] / shape[2] + number) > 0).astype("u1")
        values = spectra[:, tissue] + noise[number : number - count].reshape(shape)
        write_envi(folder / f"scan{number}.hdr", values.clip(0, 4095).astype("u2"))
        Image.fromarray(tissue + 1).save(folder / f"scan{number}.png")
        lines.append(f"scan{number}.hdr,blank.hdr,scan{number}.png,s{number}")
    (folder / "study.csv").write_text("\n".join(lines) + "\n")


def measure(folder, *arguments):
    """The seconds, CPU seconds and peak MB of a command, and the lines that it printed."""
    before = sum(os.times()[2:4])
    seconds, peak, output = run(folder, [*HSITOOL, *arguments])
    return (seconds, sum(os.times()[2:4]) - before, peak), output.splitlines()


def whole_pipe(folder, count, shape):
    write_study(folder, count, shape)
    figures, paths = {}, ["study.csv"]
    # Half are test cubes, so that the last stages have much to do.
    for name, *flags in map(
        str.split, ["import", "correct", "denoise", "patchify --fractions 40,10,50", "train --epochs 2", "predict"]
    ):
        figures[name], paths = measure(folder, name, *paths, *flags)
    assert len(paths) == count // 2
    for name, *flags in map(str.split, ["evaluate", "evaluate --report report.html", "show"]):
        figures[" ".join([name, *flags[:1]])] = measure(folder, name, *paths, *flags)[0]
    figures["clean"] = measure(folder, "clean", "--keep", *paths, "--yes")[0]
    return figures


def training(folder, count, shape):
    """`count` cubes train, and an eighth as many validate. Twelve epochs bring all of the larger study through."""
    write_study(folder, count + count // 8, shape)
    cubes = measure(folder, "correct", "study.csv")[1]
    patches = measure(folder, "patchify", *cubes, "--fractions", f"{800 / 9},{100 / 9},0")[1]
    return {"train": measure(folder, "train", *patches, "--epochs", 12)[0]}


def compare(title, work, counts, shape):
    sides = []
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            sides.append(work(Path(folder), count, shape))
    print(f"{title}: {counts[0]:,} cubes of {'×'.join(map(str, shape))} | {counts[1]:,} | the ratios")
    for name in sides[0]:
        small, large = (np.array(side[name]) for side in sides)
        cells = ["{:6.1f} s {:6.1f} s CPU {:5.0f} MB".format(*figures) for figures in (small, large)]
        print(f"  {name:19}", *cells, "{:4.1f}× {:4.1f}× CPU {:5.2f}× MB".format(*large / small), sep=" | ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["cubes", "budget", "tiny"])
    parts = parser.parse_args().parts
    if "cubes" in parts:
        compare("the pipe", whole_pipe, (10, 100), USUAL)
    if "budget" in parts:
        counts = 24, 280  # the pool also holds each tile's margin
        compare(
            f"training parts of {counts[0] * CUBE_MB:.0f} and {counts[1] * CUBE_MB:,.0f} MB", training, counts, USUAL
        )
    if "tiny" in parts:
        compare("the pipe", whole_pipe, (100, 1000), TINY)


if __name__ == "__main__":
    main()
