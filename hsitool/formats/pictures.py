"""PNG, JPEG and BMP, as masks or as cubes of one or three bands."""

from pathlib import Path

import numpy as np
from PIL import Image

from hsitool.errors import HsiError
from hsitool.formats.raster import Raster, Request


def read(path: Path, request: Request) -> Raster:
    is_mask = request.dimensions == 2
    with Image.open(path) as picture:
        lossy = picture.format == "JPEG"
        if picture.format == "PNG" and picture.mode != "I;16" and ";16" in str(picture.tile[0][3]):
            raise HsiError(f"{path} is a 16-bit colour PNG, which is not supported. Save it as a TIFF.")
        if picture.mode == "LA" or (is_mask and lossy):
            values = np.asarray(picture.convert("L"))
        elif len(picture.getbands()) == 1 and (is_mask or picture.mode != "P"):
            values = np.asarray(picture)  # of a palette, the indices
        else:
            values = np.asarray(picture.convert("RGBA"))[..., :3]
    return Raster(values, [path], "yxb"[: values.ndim], axes_are_certain=True, lossy=lossy)
