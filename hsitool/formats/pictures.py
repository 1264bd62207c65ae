"""PNG, JPEG and BMP, as masks or as cubes of one or three bands."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLESPERPIXEL, TILEWIDTH, TiffImageFile

from hsitool.errors import HsiError
from hsitool.formats.raster import Raster, Request


def read(path: Path, request: Request) -> Raster:
    is_mask = request.dimensions == 2
    with Image.open(path) as picture:
        lossy = picture.format == "JPEG"
        if picture.format == "PNG" and picture.mode != "I;16" and ";16" in str(picture.tile[0][3]):
            raise HsiError(f"{path} is a 16-bit colour PNG, which is not supported. Save it as a TIFF.")
        ImageOps.exif_transpose(picture, in_place=True)
        if picture.mode == "LA" or (lossy if is_mask else picture.mode == "1"):
            values = np.asarray(picture.convert("L"))
        elif picture.mode == "RGB" or (len(picture.getbands()) == 1 and (is_mask or picture.mode != "P")):
            values = np.asarray(picture)  # of a palette, the indices
        else:
            values = np.asarray(picture.convert("RGBA"))[..., :3]
    return Raster(values, [path], "yxb"[: values.ndim], axes_are_certain=True, lossy=lossy)


def photo_mode(path: Path) -> str | None:
    """Pillow's name for a photo's colours, from its header. None for a cube, a slide, or a damaged file."""
    with suppress(Exception), Image.open(path) as picture:
        if not isinstance(picture, TiffImageFile):
            return picture.mode
        tags = picture.tag_v2
        if not picture.is_animated and TILEWIDTH not in tags and tags.get(SAMPLESPERPIXEL, 1) <= 4:
            return picture.mode if max(tags.get(BITSPERSAMPLE, (1,))) <= 8 else f"{picture.mode};16"
    return None
