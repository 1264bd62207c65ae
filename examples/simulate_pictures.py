"""Write small SIMULATED inputs for wdcnn_paper.sh, epscgan_paper.sh and sr_cagnet_paper.sh.

Nothing here is real tissue or a real patient, and scores and rules on it say nothing about either.

    slides.csv    pyramidal slides, of which two in three have a tumour and its QuPath polygon
    sections.csv  pictures of stained sections, with masks: 0 stroma, 1 epithelium
    photos/       gastroscopy frames with burnt-in text, in a folder for each class
    findings.csv  a row for each patient of the photos

Usage: python simulate_pictures.py FOLDER
"""

import csv
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

SLIDES, SLIDE_SHAPE, PIXEL_UM = 6, (256, 320), 2
SECTIONS, SECTION_SHAPE = 6, (64, 64)
PATIENTS, PHOTOS_EACH, PHOTO_SHAPE = 20, 2, (120, 160)
GLASS, EOSIN, HAEMATOXYLIN = (243, 243, 243), (228, 150, 195), (105, 60, 150)
MUCOSA, PALE_MUCOSA, VESSEL = (205, 95, 80), (215, 150, 115), (150, 45, 50)

Rows = Iterator[dict[str, object]]


def field(rng: np.random.Generator, shape: tuple[int, int], scale: float) -> np.ndarray:
    """Smooth noise with a mean of 0 and a spread of 1."""
    values = gaussian_filter(rng.normal(size=shape), scale)
    return (values - values.mean()) / values.std()


def ellipse(shape: tuple[int, int], share: float) -> np.ndarray:
    y, x = np.ogrid[-1 : 1 : shape[0] * 1j, -1 : 1 : shape[1] * 1j]
    return np.hypot(y, x) < share


def photograph(rng: np.random.Generator, colours: np.ndarray) -> Image.Image:
    noisy = colours * rng.uniform(0.96, 1.02, 3) + rng.normal(0, 3, colours.shape)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def stained(rng: np.random.Generator, is_dense: np.ndarray) -> np.ndarray:
    """(y, x, 3) colours of tissue, which has more nuclei in some places."""
    nuclei = field(rng, is_dense.shape, 1.3) > np.where(is_dense, 0, 1.4)
    return np.where(nuclei[..., None], HAEMATOXYLIN, EOSIN)


def slides(folder: Path, rng: np.random.Generator) -> Rows:
    for number in range(1, SLIDES + 1):
        name, tumour, has_tumour = f"slides/case{number}", Image.new("1", SLIDE_SHAPE[::-1]), number % 3 > 0
        if has_tumour:
            angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
            radii, centre = rng.uniform(55, 80, (12, 1)), np.array(tumour.size) / 2 + rng.uniform(-25, 25, 2)
            ring = (centre + radii * np.column_stack([np.cos(angles), np.sin(angles)])).round().tolist()
            ImageDraw.Draw(tumour).polygon(list(map(tuple, ring)), 1)
            feature = {"type": "Feature", "properties": {"classification": {"name": "Tumor"}}}
            feature["geometry"] = {"type": "Polygon", "coordinates": [[*ring, ring[0]]]}
            (folder / f"{name}.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
        tissue = stained(rng, np.asarray(tumour))
        picture = photograph(rng, np.where(ellipse(SLIDE_SHAPE, 0.9)[..., None], tissue, GLASS))
        with tifffile.TiffWriter(folder / f"{name}.tif") as file:
            for factor in (1, 4):
                level: dict[str, Any] = {"subfiletype": int(factor > 1), "resolution": (1e4 / PIXEL_UM / factor,) * 2}
                file.write(np.asarray(picture.reduce(factor)), tile=(64, 64), resolutionunit="CENTIMETER", **level)
        yield {
            "image": f"{name}.tif",
            "labels": f"{name}.geojson" if has_tumour else "",
            "class": "tumor" if has_tumour else "normal",
            "subject": f"case{number}",
        }


def sections(folder: Path, rng: np.random.Generator) -> Rows:
    for number in range(1, SECTIONS + 1):
        name, epithelium = f"sections/case{number}", field(rng, SECTION_SHAPE, 9) > 0.2
        photograph(rng, stained(rng, epithelium)).save(folder / f"{name}.png")
        Image.fromarray(epithelium.astype(np.uint8)).save(folder / f"{name}-mask.png")
        yield {"image": f"{name}.png", "labels": f"{name}-mask.png", "subject": f"case{number}"}


def patients(folder: Path, rng: np.random.Generator) -> Rows:
    """Atrophic mucosa is pale and shows its vessels. It goes with age and with H. pylori."""
    for number in range(1, PATIENTS + 1):
        patient, is_ill = f"patient{number:02}", number % 2
        diagnosis = "atrophy" if is_ill else "normal"
        for photo in range(1, PHOTOS_EACH + 1):
            vessels = abs(field(rng, PHOTO_SHAPE, 5)) < 0.15 * is_ill
            mucosa = np.where(vessels[..., None], VESSEL, PALE_MUCOSA if is_ill else MUCOSA)
            light = (0.8 + 0.08 * field(rng, PHOTO_SHAPE, 20)) * ellipse(PHOTO_SHAPE, 1.05)
            picture = photograph(rng, mucosa * light[..., None])
            ImageDraw.Draw(picture).text((3, 2), f"ID {number:04}", "white")
            picture.save(folder / "photos" / diagnosis / f"{patient}-{photo}.jpg", quality=90)
        yield {
            "patient": patient,
            "sex": rng.choice(["F", "M"]),
            "age": int(rng.normal(62 if is_ill else 45, 8)),
            "h_pylori": "yes" if rng.random() < (0.85 if is_ill else 0.2) else "no",
            "diagnosis": diagnosis,
        }


def write_table(path: Path, rows: Iterable[dict[str, object]]) -> Path:
    first, *rest = rows
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([first, *(row.values() for row in (first, *rest))])
    return path


def simulate(folder: Path, seed: int = 0) -> list[Path]:
    rng = np.random.default_rng(seed)
    for name in ("slides", "sections", "photos/atrophy", "photos/normal"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    makers = {"slides": slides, "sections": sections, "findings": patients}
    return [write_table(folder / f"{name}.csv", make(folder, rng)) for name, make in makers.items()]


if __name__ == "__main__":
    print(*simulate(Path(sys.argv[1])), sep="\n")
