"""Steps on a folder of photos, beside a plain OpenCV loop; and how much text is found. Nothing else should be running.

    python -m tests.benchmarks.photos [import] [resize] [mask] [text] [finder] [--count 1000]

Times are those of whole commands, start-up, reading and writing included. It needs 1 GB of temporary disk.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from hsitool.algorithms.overlays import find_text
from tests.benchmarks.accuracy import DATA
from tests.benchmarks.speed import HSITOOL, run
from tests.endoscopy import frame, held_out, scores

# What a researcher would write without hsitool. Frozen: never tune these, and never slow them.
LOOP = """
import glob, os, cv2, numpy as np
os.mkdir("out")
mask = cv2.imread("mask.png", 0)
for number, path in enumerate(sorted(glob.glob("photos/*/*.jpg"))):
    photo = cv2.imread(path)
    np.save(f"out/{{number}}.npy", {})
"""
BRIGHT = "cv2.dilate((photo[..., 1] > 200).view('u1'), np.ones((5, 5), 'u1'))"  # glints and white tissue too
JOBS = {
    "import": (["import"], "photo"),
    "resize": (["select", "--resize", "256x256"], "cv2.resize(photo, (256, 256), interpolation=cv2.INTER_AREA)"),
    "mask": (
        ["denoise", "--method", "inpaint", "--mask", "mask.png"],
        "cv2.inpaint(photo, mask, 3, cv2.INPAINT_TELEA)",
    ),
    "text": (["denoise", "--method", "inpaint"], f"cv2.inpaint(photo, {BRIGHT}, 3, cv2.INPAINT_TELEA)"),
}


def write_photos(folder, count):
    frames = [frame(tissue, seed) for seed, tissue in enumerate(held_out(DATA))]
    Image.fromarray(frames[0][1]).save(folder / "mask.png")
    for number in range(count):
        path = folder / f"photos/{number % 2}/{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(frames[number % len(frames)][0]).save(path, quality=92)


def timed(folder, command):
    shutil.rmtree(folder / "out", ignore_errors=True)
    before = sum(os.times()[2:4])
    seconds, megabytes, _ = run(folder, command)
    return f"{seconds:5.1f} s ({sum(os.times()[2:4]) - before:5.1f} of CPU) {megabytes:4.0f} MB"


def finder():
    fonts = [None, *sorted(Path("/usr/share/fonts").rglob("Liberation*-Regular.ttf"))]
    fonts += sorted(Path("/usr/share/fonts").rglob("Liberation*-Bold.ttf"))
    tissues = held_out(DATA)
    frames = (frame(tissue, 1000 + seed, fonts) for seed, tissue in enumerate(4 * tissues))
    found, pixels = sum(scores(find_text(photo.transpose(2, 0, 1)), ink) for photo, ink in frames).T
    print(f"{4 * len(tissues)} frames in {len(fonts)} fonts: ", end="")
    print("found {:.1%} of the ink on the border, {:.1%} over tissue, and {:.2%} of the rest".format(*found / pixels))
    clean = [frame(tissue, 2000 + seed, lines=0)[0] for seed, tissue in enumerate(4 * tissues)]
    for name, photos in (("frames without text", clean), ("pictures as they are", tissues)):
        areas = [find_text(photo.transpose(2, 0, 1)).mean() for photo in photos]
        print(f"{np.count_nonzero(areas)} of {len(photos)} {name} would change, by at most {max(areas):.2%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=[*JOBS])
    parser.add_argument("--count", type=int, default=1000)
    arguments = parser.parse_args()
    if "finder" in arguments.jobs:
        finder()
    if jobs := [job for job in arguments.jobs if job != "finder"]:
        with tempfile.TemporaryDirectory() as name:
            write_photos(folder := Path(name), arguments.count)
            for job in jobs:
                ours = timed(folder, [*HSITOOL, *JOBS[job][0], "photos", "--out-dir", "out"])
                plain = timed(folder, [sys.executable, "-c", LOOP.format(JOBS[job][1])])
                print(f"{job:7} hsitool {ours}   OpenCV loop {plain}", flush=True)


if __name__ == "__main__":
    main()
