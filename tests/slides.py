"""Small slides and annotation files for tests."""

import json
from pathlib import Path

import cv2
import numpy as np
import tifffile

GLASS, PINK, PURPLE = (243, 243, 243), (225, 150, 200), (120, 70, 160)


def painted(shape, *boxes, glass=GLASS, seed=0):
    """A noisy (y, x, 3) picture of glass, with a colour in each (top, bottom, left, right, colour)."""
    picture = np.full((*shape, 3), glass, np.int16)
    for top, bottom, left, right, colour in boxes:
        picture[top:bottom, left:right] = colour
    return (picture + np.random.default_rng(seed).integers(-4, 5, picture.shape, np.int16)).clip(0, 255).astype("u1")


def shrunk(picture, factor):
    height, width = (length // factor for length in picture.shape[:2])
    return cv2.resize(picture[: height * factor, : width * factor], (width, height), interpolation=cv2.INTER_AREA)


def write_pyramid(path, picture, factors=(1, 4), pixel_size_um=0.5, **options):
    """A TIFF of a (y, x, sample) picture: lossless unless told otherwise, and OME if it is named so."""
    options = {"photometric": "rgb", "tile": (64, 64), "metadata": None} | options
    is_ome = ".ome." in Path(path).name
    with tifffile.TiffWriter(path, ome=is_ome) as file:
        for factor in factors:
            level, own = shrunk(picture, factor), {"subfiletype": int(factor > 1)}
            if pixel_size_um:
                own |= {"resolution": (1e4 / pixel_size_um / factor,) * 2, "resolutionunit": "CENTIMETER"}
            if is_ome and factor == 1:
                own["subifds"] = len(factors) - 1
            is_planar = options.get("planarconfig") == "separate"
            file.write(np.moveaxis(level, 2, 0) if is_planar else level, **own | options)
    return Path(path)


def box(top, bottom, left, right):
    """A ring of (x, y)."""
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def write_asap(path, *annotations):
    """Each annotation is a group and a ring."""
    text = ""
    for group, ring in annotations:
        points = "".join(f'<Coordinate Order="{n}" X="{x}" Y="{y}"/>' for n, (x, y) in enumerate(ring))
        text += f'<Annotation Type="Polygon" PartOfGroup="{group}"><Coordinates>{points}</Coordinates></Annotation>'
    Path(path).write_text(f"<ASAP_Annotations><Annotations>{text}</Annotations></ASAP_Annotations>", "utf-8")
    return Path(path)


def write_geojson(path, *annotations):
    """Each annotation is a class, an outline and any holes."""
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [np.array([*ring, ring[0]]).tolist() for ring in rings]},
            "properties": {"classification": {"name": name}},
        }
        for name, *rings in annotations
    ]
    Path(path).write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return Path(path)
