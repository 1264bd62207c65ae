"""Accuracy on real pictures: cell nuclei by class, and glands by mask.

    python -m tests.benchmarks.pictures validation|test [RUN...] [--seeds N] [--device cuda]

Settings are chosen on `validation`, which holds out training subjects and never reads a test picture.
"""

import argparse
import csv
import logging
import os
import tempfile
import time
from pathlib import Path

import numpy as np

import hsitool
from tests.scenes import ROOT

DATA = (ROOT / os.environ.get("HSITOOL_TEST_DATA", "../shared/data")).resolve()


def nuclei(part, folder, fold=1):
    """Every fifth patient is tested. The other patients make four folds to validate on."""
    data = dict(np.load(DATA / "nuclei/patches.npz"))
    if part == "validation":
        data = {name: values[data["patient"] % 5 != 0] for name, values in data.items()}
    split = np.where(data["patient"] % 5 == (fold if part == "validation" else 0), "test", "train")
    np.savez(
        folder / "nuclei.npz", images=data["images"], labels=data["cell_type"], subject=data["patient"], split=split
    )
    return hsitool.patchify(hsitool.import_cube(folder / "nuclei.npz", out_dir=folder), out_dir=folder)


def epithelium(part, folder, resize=None, size=256):
    with (DATA / "epithelium/study.csv").open() as file:
        rows = list(csv.DictReader(file))
    if part == "validation":
        rows = [row for row in rows if row["split"] == "train"]
        held_out = sorted({row["subject"] for row in rows})[1::3]
        rows = [row | {"split": "test" if row["subject"] in held_out else "train"} for row in rows]
    with (folder / "study.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, rows[0])
        table.writeheader()
        table.writerows(row | {key: DATA / "epithelium" / row[key] for key in ("image", "labels")} for row in rows)
    cubes = hsitool.sources(folder / "study.csv")
    if resize:
        cubes = [hsitool.select(cube, resize=(resize, resize), out_dir=folder) for cube in cubes]
    return hsitool.patchify(cubes, target="mask", size=size, out_dir=folder)


WDCNN = {"model": "wdcnn", "epochs": 10}
EPSCGAN = {"model": "epscgan", "epochs": 10, "options": {"width": 16, "discriminator_width": 8}}
# A problem, its options, and train's.
RUNS = {
    "wdcnn-default": (nuclei, {}, {"model": "wdcnn"}),
    "wdcnn": (nuclei, {}, WDCNN),
    "wdcnn-max": (nuclei, {}, WDCNN | {"options": {"pooling": "max"}}),
    "wdcnn-average": (nuclei, {}, WDCNN | {"options": {"pooling": "average"}}),
    "sr-cagnet": (nuclei, {}, {"model": "sr-cagnet", "epochs": 10}),
    "hsinet-class": (nuclei, {}, {}),
    "hsinet-mask": (epithelium, {}, {}),
    "epscgan": (epithelium, {"resize": 256, "size": 128}, EPSCGAN),
}


def score(patches, folder, device, **options):
    """The scores, and the seconds of training."""
    start = time.perf_counter()
    model = hsitool.train(patches, device=device, out_dir=folder, **options)
    seconds = time.perf_counter() - start
    return hsitool.evaluate(hsitool.predict_test_part(model, device=device, out_dir=folder)), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["validation", "test"])
    parser.add_argument("runs", nargs="*", default=list(RUNS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    logging.getLogger("hsitool").setLevel("ERROR")
    for name in arguments.runs:
        problem, cutting, options = RUNS[name]
        with tempfile.TemporaryDirectory() as folder:
            patches = problem(arguments.part, Path(folder), **cutting)
            for seed in range(arguments.seeds):
                scores, seconds = score(patches, folder, arguments.device, seed=seed, **options)
                figures = "  ".join(f"{key} {scores[key]:.4f}" for key in ("overall_accuracy", "macro_f1", "mean_iou"))
                print(
                    f"{name:14} seed {seed}  {figures}  of {scores['count']:,}, trained in {seconds:.0f} s", flush=True
                )


if __name__ == "__main__":
    main()
