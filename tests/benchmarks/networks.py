"""The papers' patch networks beside their frozen baselines, with the same weights. Nothing else should be running.

    python -m tests.benchmarks.networks [MODEL...] [--device cuda]

The baselines get patches that are already scaled and in memory, and prediction's gets its best batch size. hsitool's
times include reading, scaling and writing, and a command's include its start-up.
"""

import argparse
import logging
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

import hsitool
from hsitool.models.registry import REGISTRY
from tests.benchmarks import baselines
from tests.benchmarks.paper_networks import NETWORKS
from tests.benchmarks.speed import HSITOOL, run
from tests.scenes import array, scene, write_scene

PATCHES = 1024
# Lengths that take some seconds each.
EPOCHS = {"densenet-fsca": 10, "ssftt": 10, "ssrn": 2, "s3at": 2, "ctmixer": 2}
SCANS = {
    "hybridsn": (400, 500),
    "ssrn": (400, 500),
    "dbda": (300, 400),
    "ssftt": (700, 900),
    "densenet-fsca": (300, 400),
}


def timed(work, *arguments, **options):
    start = time.perf_counter()
    return work(*arguments, **options), time.perf_counter() - start


def noisy_cube(bands, shape, folder, noise=0.0):
    values, labels = scene(0, shape, bands, ids=range(1, 17))
    if noise:
        values += noise * np.random.default_rng(1).standard_normal(values.shape, "f4")
    return values, hsitool.import_cube(write_scene(folder / f"x{bands}-{shape[0]}", values, labels), out_dir=folder)


def patch_set(name, cube, count, folder):
    options = {"split": "random", "fractions": "90,0,10", "max_per_class": count // 16}
    return hsitool.patchify(cube, size=REGISTRY[name].size, out_dir=folder, **options)


def prepare(name, bands, shape, folder):
    values, cube = noisy_cube(bands, shape, folder)
    return values, cube, patch_set(name, cube, PATCHES, folder)


def paper_side(name, model, values, device):
    """The paper's network with the model's weights, and a (y, x, band, side, side) view of the patches it takes."""
    ours, size = hsitool.load_model(model), REGISTRY[name].size
    padded = np.pad(values, ((0, 0), *[(ours.reach,) * 2] * 2))
    if name == "inception-fsca":  # it scales them itself
        paper = baselines.inception_like(ours)
    else:
        paper = baselines.paper_like(name, ours, len(values))
        padded = ours.scale(torch.from_numpy(padded)[None])[0].contiguous().numpy()
    return paper.to(device), np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2)).transpose(
        1, 2, 0, 3, 4
    )


def corner(name, model, values, shape, device):
    """Likewise, with the patches of the top left corner cut."""
    size = REGISTRY[name].size
    paper, windows = paper_side(name, model, values[:, : shape[0] + size, : shape[1] + size], device)
    return paper, torch.from_numpy(windows[: shape[0], : shape[1]].copy()).flatten(0, 1)


def train_loop(name, model, cube, patches, epochs, device):
    schedule, chosen = REGISTRY[name].schedule, array(patches, "split") == 1
    paper, windows = paper_side(name, model, array(cube), device)
    x = torch.from_numpy(np.ascontiguousarray(windows[array(patches, "y")[chosen], array(patches, "x")[chosen]]))
    y = torch.from_numpy(array(patches, "label")[chosen] - 1).long()
    optimizer = (torch.optim.RMSprop if name == "ssrn" else torch.optim.Adam)(paper.parameters(), schedule.lr)
    if name == "inception-fsca":
        loop = partial(baselines.train_by_patch, paper, device=device)
    else:
        loop = partial(
            baselines.train_plainly, paper, batch_size=schedule.batch_size, optimizer=optimizer, device=device
        )
    loop(x[:16], y[:16], 1)
    return len(x) * epochs, timed(loop, x, y, epochs)[1]


def training_rates(name, cube, patches, epochs, device, folder):
    """The model, and the patches a second of hsitool and of the loop."""
    options = {"model": name, "device": device, "out_dir": folder}
    hsitool.train(patches, epochs=1, epoch_size=16, **options)
    model, seconds = timed(hsitool.train, patches, epochs=epochs, epoch_size="all", **options)
    # In a process of its own, as a user would run it. Ours has tuned this one's allocator.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        count, theirs = pool.submit(train_loop, name, model, cube, patches, epochs, device).result()
    return model, count / seconds, count / theirs


def train(name, cube, patches, device, folder):
    model, ours, theirs = training_rates(name, cube, patches, EPOCHS.get(name, 1), device, folder)
    return model, f"{ours:7.0f} patches/s | loop {theirs:6.0f} | {ours / theirs:.2f}×"


def compare(name, model, values, prediction, seconds, device):
    """Against the loop over the top left corner of the cube, which takes it a few seconds."""
    side = 48 if name in ("ssftt", "densenet-fsca") else 16
    paper, x = corner(name, model, values, (2 * side, side), device)

    @torch.inference_mode()
    def loop(x, batch_size):
        return torch.cat([paper(batch.to(device)).softmax(1) for batch in x.split(batch_size)]).cpu()

    loop(x[:16], 16)
    turns = [timed(loop, x, batch_size) for batch_size in ((16, 64, 256) if device == "cpu" else (256, 1024))]
    theirs, rate = len(x) / min(turn[1] for turn in turns), values[0].size / seconds
    difference = abs(array(prediction)[:, : 2 * side, :side].reshape(-1, len(x)).T - turns[0][0].numpy()).max()
    return f"{rate:7.0f} pixels/s  | loop {theirs:6.0f} | {rate / theirs:.1f}×, within {difference:.0e}"


def measure(name, device, folder):
    values, cube, patches = prepare(name, 200, (145, 145), folder)
    model, line = train(name, cube, patches, device, folder)
    yield f"train   200×145×145 {line}"
    prediction, seconds = timed(hsitool.predict, cube, model=model, device=device, out_dir=folder)
    yield f"predict 200×145×145 {compare(name, model, values, prediction, seconds, device)}, from Python"

    shape = SCANS.get(name, (200, 300))
    values, cube, patches = prepare(name, 60, shape, folder)
    model, line = train(name, cube, patches, device, folder)
    yield f"train    60×{shape[0]}×{shape[1]} {line}"
    seconds, peak, prediction = run(folder, [*HSITOOL, "predict", cube, "--model", model, "--device", device])
    line = compare(name, model, values, prediction, seconds, device)
    yield f"predict  60×{shape[0]}×{shape[1]} {line}, as a command in {peak:.0f} MB"


def per_pixel(name, device, folder):
    """Against scikit-learn's own prediction, on spectra that overlap as tissues' do."""
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.svm import SVC

    values, labels = scene(0, (300, 400), 60, ids=range(1, 5))
    values += np.random.default_rng(1).normal(0, 0.6, values.shape).astype("f4")
    cube = hsitool.import_cube(write_scene(folder / "x", values, labels), out_dir=folder)
    patches = hsitool.patchify(cube, size=1, split="random", fractions="5,0,95", out_dir=folder)
    model, ours = timed(hsitool.train, patches, model=name, device=device, out_dir=folder)
    spectra, chosen = values.reshape(60, -1).T, array(patches, "split") == 1
    spectra = (spectra - spectra[chosen].mean(0)) / spectra[chosen].std(0)
    estimator = SVC(C=100) if name == "svm" else RandomForestClassifier(n_jobs=-1)
    theirs = timed(estimator.fit, spectra[chosen], labels.ravel()[chosen])[1]
    yield f"train    60×300×400 {ours:5.2f} s | scikit-learn {theirs:5.2f} s | {theirs / ours:.1f}×"
    ours = timed(hsitool.predict, cube, model=model, device=device, out_dir=folder)[1]
    theirs = timed(estimator.predict, spectra)[1]
    yield f"predict  60×300×400 {ours:5.2f} s | scikit-learn {theirs:5.2f} s | {theirs / ours:.1f}×, from Python"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=[*NETWORKS, "svm", "random-forest"])
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    logging.getLogger("hsitool").setLevel("ERROR")
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            for line in (measure if name in NETWORKS else per_pixel)(name, arguments.device, Path(folder)):
                print(f"{name:15}{line}", flush=True)


if __name__ == "__main__":
    main()
