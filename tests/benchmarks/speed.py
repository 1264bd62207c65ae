"""Time and peak memory of hsitool beside the frozen baselines, in one run. Nothing else should be running.

    python -m tests.benchmarks.speed [preprocess] [predict] [train] [--device cuda]

It needs about 15 GB of temporary disk. hsitool's times are those of whole commands, start-up, reading and writing
included.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr

from tests.benchmarks import baselines
from tests.scenes import ROOT, array, write_envi

BANDS, LOOP_LINES = 60, 40
SIZES = {"small": (200, 300), "usual": (1024, 1280), "ten times": (3200, 4096)}
HSITOOL = [sys.executable, "-m", "hsitool"]
# Linux counts a parent's memory in its child's peak, so each command is started by a small process of its own.
MEASURE = (
    "import resource, subprocess, sys; code = subprocess.call(sys.argv[2:]); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=open(sys.argv[1], 'w')); sys.exit(code)"
)


def write_scan(folder, shape):
    """Noisy 12-bit counts of two tissues and of their blank, written a band at a time, and their labels."""
    rng = np.random.default_rng(0)
    y, x = np.ogrid[: shape[0], : shape[1]]
    labels = 1 + (np.sin(y / 23) * np.cos(x / 31) > 0).astype("u1")
    noise = rng.normal(0, 30, (shape[0] + 2 * BANDS, shape[1])).astype("f4")
    for number, name in enumerate(("raw", "blank")):
        header = write_envi(folder / f"{name}.hdr", np.zeros((BANDS, 1, shape[1]), "u2"))
        header.write_text(header.read_text().replace("lines = 1\n", f"lines = {shape[0]}\n"))
        with header.with_suffix(".raw").open("wb") as file:
            for band in range(BANDS):
                light = (2000 + 20 * band) * (
                    1 if name == "blank" else 0.6 + 0.2 * np.sin(band / 9 + labels, dtype="f4")
                )
                file.write((light + noise[2 * band + number :][: shape[0]]).astype("u2").tobytes())
    np.save(folder / "labels.npy", labels)


def run(folder, *stages):
    """Run commands as a pipe. Returns the seconds, the most MB that one process held, and the last one's output."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    processes, stdin = [], subprocess.DEVNULL
    os.sync()
    start = time.perf_counter()
    with (folder / "log").open("w") as log:
        for number, stage in enumerate(stages):
            command = [sys.executable, "-S", "-c", MEASURE, f"peak{number}", *map(str, stage)]
            processes.append(
                subprocess.Popen(command, cwd=folder, env=environment, stdin=stdin, stdout=subprocess.PIPE, stderr=log)
            )
            stdin = processes[-1].stdout
        output = processes[-1].communicate()[0].decode().strip()
    assert not any(process.wait() for process in processes), (folder / "log").read_text()
    seconds = time.perf_counter() - start
    return seconds, max(int((folder / f"peak{number}").read_text()) for number in range(len(stages))) / 1000, output


def preprocess_ours(folder):
    shutil.rmtree(folder / "out", ignore_errors=True)
    out = "--out-dir", "out"
    return run(folder, [*HSITOOL, "correct", "raw.hdr", "blank.hdr", *out], [*HSITOOL, "denoise", *out])


def preprocess_theirs(folder):
    shutil.rmtree(folder / "theirs.zarr", ignore_errors=True)
    return run(folder, [sys.executable, "-m", baselines.__name__, "raw.hdr", "blank.hdr", "theirs.zarr"])


def preprocess(folders):
    print("correct | denoise, the median of five turns each")
    for size, folder in folders.items():
        turns = [(preprocess_ours(folder), preprocess_theirs(folder)) for _ in range(5)]
        ours, theirs = (np.median([turn[side][:2] for turn in turns], axis=0) for side in (0, 1))
        stores = Path(turns[-1][0][2], "0"), folder / "theirs.zarr"
        np.testing.assert_array_equal(*(zarr.open_array(store)[:, :150] for store in stores))
        shutil.rmtree(folder / "theirs.zarr")
        print(
            f"  {size:10} {ours[0]:6.2f} s {ours[1]:5.0f} MB | "
            f"script {theirs[0]:6.2f} s {theirs[1]:5.0f} MB | {theirs[0] / ours[0]:.1f}×"
        )
    for size in ("small", "usual"):
        ours, theirs = np.median([preprocess_from_python(folders[size]) for _ in range(5)], axis=0)
        print(f"  {size:10} {ours:6.2f} s from Python | script's function {theirs:6.2f} s | {theirs / ours:.1f}×")


def preprocess_from_python(folder):
    import hsitool

    files = folder / "raw.hdr", folder / "blank.hdr"
    with tempfile.TemporaryDirectory(dir=folder) as out:
        os.sync()
        start = time.perf_counter()
        hsitool.denoise(hsitool.correct(*files, out_dir=out), out_dir=out)
        ours = time.perf_counter() - start
        os.sync()
        start = time.perf_counter()
        baselines.correct_and_denoise(*files, Path(out, "theirs.zarr"))
        return ours, time.perf_counter() - start


def predict(folders, labels, device):
    import torch

    import hsitool

    cubes = {size: preprocess_ours(folder)[2] for size, folder in folders.items()}
    small = folders["small"]
    patches = hsitool.patchify(cubes["small"], labels=labels, out_dir=small)
    models = {
        name: hsitool.train(patches, model=name, epochs=1, epoch_size=2000, out_dir=small)
        for name in ("hsinet", "inception-fsca")
    }

    paper = baselines.inception_like(hsitool.load_model(models["inception-fsca"])).to(device)
    # On two cores, a patch model takes over ten minutes on the usual cube.
    largest = "small" if device == "cpu" else "usual"
    strip = zarr.open_array(Path(cubes[largest], "0"))[:, :LOOP_LINES]
    rates = {}
    for batch_size in (64, 256, 1024) if device == "cpu" else (256, 1024, 4096):
        baselines.predict_by_patch(paper, strip[:, :4], 7, batch_size, device)
        start = time.perf_counter()
        baselines.predict_by_patch(paper, strip, 7, batch_size, device)
        rates[batch_size] = strip[0].size / (time.perf_counter() - start)
    loop = max(rates.values())
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # on CUDA, the timed loop rounds to TF32
        expected = baselines.predict_by_patch(paper, strip, 7, device=device)
    print(
        f"the loop, on {LOOP_LINES} lines in memory, in pixels/s by batch size:",
        {size: round(rate) for size, rate in rates.items()},
    )

    print("predict, against the fastest of those")
    for name, sizes in (("hsinet", SIZES), ("inception-fsca", dict.fromkeys(["small", largest]))):
        for size in sizes:
            command = [*HSITOOL, "predict", cubes[size], "--model", models[name], "--device", device]
            seconds, peak, output = run(folders[size], command)
            rate = np.prod(SIZES[size]) / seconds
            print(
                f"  {name:15}{size:10} {seconds:7.2f} s {peak:5.0f} MB {rate:11,.0f} pixels/s {rate / loop:7.1f}×",
                flush=True,
            )
    difference = abs(array(output)[:, :LOOP_LINES] - expected)[:, :-3].max()  # the strip's last lines lack neighbours
    print(f"  inception-fsca differs from the loop by at most {difference:.1e}")
    for name, size in (("hsinet", "usual"), ("inception-fsca", largest)):
        for _ in range(2):
            start = time.perf_counter()
            hsitool.predict(cubes[size], model=models[name], device=device, out_dir=small, overwrite=True)
        seconds = time.perf_counter() - start
        print(f"  {name:15}{size:10} {seconds:7.2f} s from Python: {np.prod(SIZES[size]) / seconds / loop:.1f}×")


def train(folder, labels, device):
    import torch

    import hsitool

    cube = preprocess_ours(folder)[2]
    count, epochs = (5120, 2) if device == "cpu" else (20480, 6)
    patches = hsitool.patchify(
        cube, labels=labels, fractions="80,0,20", max_per_class=count // 2, materialize=True, out_dir=folder
    )
    chosen = np.flatnonzero(array(patches, "split") == 1)
    x, y = torch.from_numpy(array(patches, "patches")[chosen]), torch.from_numpy(array(patches, "label")[chosen] - 1)
    options = {"device": device, "out_dir": folder, "overwrite": True}
    for rounds in (1, epochs):  # the first warms both up
        start = time.perf_counter()
        model = hsitool.train(patches, model="inception-fsca", epochs=rounds, epoch_size="all", **options)
        ours = time.perf_counter() - start
        paper = baselines.inception_like(hsitool.load_model(model))
        start = time.perf_counter()
        baselines.train_by_patch(paper, x, y.long(), rounds, device)
        theirs = time.perf_counter() - start
    print(
        f"train inception-fsca from Python, {epochs} epochs of {len(x):,} patches: "
        f"{ours:.1f} s | DataLoader loop {theirs:.1f} s | {theirs / ours:.1f}×"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["preprocess", "predict", "train"])
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sizes = ["small"] if arguments.parts == ["train"] else SIZES
        folders = {size: Path(tempfile.mkdtemp(dir=temporary)) for size in sizes}
        for size, folder in folders.items():
            write_scan(folder, SIZES[size])
        labels = folders["small"] / "labels.npy"
        if "preprocess" in arguments.parts:
            preprocess(folders)
        if "predict" in arguments.parts:
            predict(folders, labels, arguments.device)
        if "train" in arguments.parts:
            train(folders["small"], labels, arguments.device)


if __name__ == "__main__":
    main()
