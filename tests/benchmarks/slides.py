"""Masking and reading a slide of 100,000² pixels, against OpenSlide.

    python -m tests.benchmarks.slides [--side PIXELS] [--tiles COUNT]

The slide repeats the compressed tiles of the real one, in islands among its glass.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile

from hsitool import Source
from hsitool.algorithms.windows import Window
from hsitool.threads import threaded
from tests.benchmarks import speed
from tests.slides import box, shrunk, write_asap

REAL = Path(os.environ.get("HSITOOL_TEST_DATA", "../shared/data")) / "slide/CMU-1-Small-Region.svs"
TILE, PERIOD, SIZE = 240, 16, 256


def write_large_slide(path, side, real=REAL):
    """A pyramid with the real slide once in every 16×16 tiles, and one of its glass tiles elsewhere."""
    with tifffile.TiffFile(real) as file:
        page = file.pages.first
        tables, across = page.jpegtables, page.chunked[1]
        stored = [data for data, _ in file.filehandle.read_segments(page.dataoffsets, page.databytecounts, sort=False)]
        decoded = [page.decode(data, n, jpegtables=tables)[0][0] for n, data in enumerate(stored)]
        rows, columns = page.imagelength // TILE, page.imagewidth // TILE
    layout = np.ones((PERIOD, PERIOD), int)  # tile 1 is glass
    layout[:rows, :columns] = np.arange(rows)[:, None] * across + np.arange(columns)
    island = np.concatenate([np.concatenate([decoded[n] for n in row], 1) for row in layout])
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for factor in (1, 4, 16):
            period = PERIOD // factor
            if factor == 1:
                pattern = [[stored[n] for n in row] for row in layout]
                options = {"jpegtables": tables, "compressionargs": {"outcolorspace": "rgb"}, "subsampling": (1, 1)}
            else:
                strips = np.split(shrunk(island, factor), period)
                pattern = [[imagecodecs.jpeg8_encode(t.copy(), 80) for t in np.split(s, period, 1)] for s in strips]
                options = {"subfiletype": 1}
            count = -(-(side // factor) // TILE)
            file.write(
                (pattern[y % period][x % period] for y in range(count) for x in range(count)),
                shape=(side // factor, side // factor, 3),
                dtype=np.uint8,
                tile=(TILE, TILE),
                compression="jpeg",
                photometric="rgb",
                resolution=(1e4 / 0.499 / factor,) * 2,
                resolutionunit="CENTIMETER",
                metadata=None,
                **options,
            )
    return Path(path)


def corners(slide, kind, count):
    """Sorted by position: the first rows of a grid, or random places whose centres are tissue."""
    side = slide.shape[1] - SIZE
    if kind == "grid":
        return [(y, x) for y in range(0, side, SIZE) for x in range(0, side, SIZE)][:count]
    random = np.random.default_rng(0)
    rows, columns = (np.sort(random.choice(side, min(side, 2048), replace=False)) for _ in range(2))
    y, x = np.nonzero(slide.tissue_at(rows + SIZE // 2, columns + SIZE // 2))
    chosen = np.sort(random.choice(len(y), count, replace=False))
    return list(zip(rows[y[chosen]].tolist(), columns[x[chosen]].tolist(), strict=True))


def measure(path, job):
    """Each job has a process of its own, and so an empty cache and its own peak memory."""
    places = json.load(sys.stdin)
    if job == "openslide":
        import openslide

        other = openslide.OpenSlide(path)
    elif job != "mask":
        slide = Source(path).open()

    def read(batch):
        return [int(slide.read(Window(y, y + SIZE, x, x + SIZE))[0, 9, 9]) for y, x in batch]

    start, cpu = time.perf_counter(), time.process_time()
    if job == "mask":
        slide = Source(path).open()
        centres = np.arange(SIZE // 2, slide.shape[1], SIZE)
        result = float(slide.tissue_at(centres, centres).mean())
    elif job == "openslide":
        result = [other.read_region((x, y), 0, (SIZE, SIZE)).convert("RGB").getpixel((9, 9))[0] for y, x in places]
    elif job == "one thread":
        result = read(places)
    else:
        batches = [places[first : first + 32] for first in range(0, len(places), 32)]
        result = [value for values in threaded(read, batches) for value in values]
    seconds = time.perf_counter() - start, time.process_time() - cpu
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())  # getrusage's includes the parent's
    print(json.dumps([result, *seconds, int(peak[1]) / 1024]))


def commands(folder, side):
    """From the file to a heat map. A quarter of the slide is called tumour, which nothing can learn."""
    write_asap(folder / "tumour.xml", ("Tumor", box(0, side // 2, 0, side // 2)))
    for command in (
        "import large.tif --labels tumour.xml -o slide.zarr",
        "patchify slide.zarr --stride 256 -o grid.zarr",
        "patchify slide.zarr --target mask -o masks.zarr",
        "patchify slide.zarr -o random.zarr",
        "train random.zarr --epochs 1 --epoch-size 640 -o model.zarr",
        "predict model.zarr -o map.zarr",
        "evaluate map.zarr",
        "show map.zarr",
    ):
        seconds, peak, _ = speed.run(folder, [*speed.HSITOOL, *command.split()])
        print(f"{seconds:6.1f} s {peak:5.0f} MB  hsitool {command}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--side", type=int, default=100_000)
    parser.add_argument("--tiles", type=int, default=4000)
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        return measure(*arguments.job)

    def run(job, places=None):
        command = [sys.executable, "-m", __spec__.name, "--job", str(path), job]
        return json.loads(subprocess.check_output(command, input=json.dumps(places), text=True))

    with tempfile.TemporaryDirectory() as folder:
        path = write_large_slide(Path(folder) / "large.tif", arguments.side)
        share, wall, cpu, peak = run("mask")
        print(f"{arguments.side:,}² pixels, {path.stat().st_size / 1e6:.0f} MB, {share:.0%} tissue")
        print(f"open and mask: {wall:.2f} s, {cpu:.2f} s of CPU, peak {peak:.0f} MB", flush=True)
        slide = Source(path).open()
        for kind in ("grid", "random"):
            places = corners(slide, kind, arguments.tiles)
            runs = {job: run(job, places) for job in ("openslide", "one thread", "threads")}
            expected, their_wall, their_cpu, _ = runs["openslide"]
            for job, (values, wall, cpu, peak) in runs.items():
                assert values == expected
                print(
                    f"{kind:7}{job:11}{len(places) / wall:6.0f} tiles/s {their_wall / wall:5.1f}×;"
                    f"{1e3 * cpu / len(places):6.2f} ms of CPU a tile {their_cpu / cpu:5.1f}×; peak {peak:.0f} MB",
                    flush=True,
                )
        commands(Path(folder), arguments.side)


if __name__ == "__main__":
    main()
