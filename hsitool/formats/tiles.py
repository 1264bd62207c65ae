"""Windows of an RGB TIFF page, from only the tiles that they touch."""

import os
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import cv2
import numpy as np
from imagecodecs import jpeg8_decode
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffPage

from hsitool.algorithms.windows import Window
from hsitool.errors import HsiError, reading

CACHE_BYTES = 160 << 20  # two rows of tiles across 100,000 pixels
_DECODED_AS_RGB = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.APERIO_JP2000_YCBC)
_BASELINE_FRAME, _SCAN = 0xC0, 0xDA
_ALPHAS = ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))


def is_rgb(page: TiffPage) -> bool:
    is_converted = page.photometric == PHOTOMETRIC.YCBCR and page.compression in _DECODED_AS_RGB
    has_three = page.samplesperpixel == 3 or (page.samplesperpixel == 4 and page.extrasamples in _ALPHAS)
    return (page.photometric == PHOTOMETRIC.RGB or is_converted) and has_three and page.dtype == np.uint8


@dataclass(slots=True)
class _Slot:
    size: int
    lock: Lock = field(default_factory=Lock)  # held while decoding, so that a second reader waits for the first
    values: np.ndarray | None = None


class _Cache:
    """The tiles last used. One serves all slides, so that memory does not grow with a study."""

    def __init__(self) -> None:
        self._slots: OrderedDict[object, _Slot] = OrderedDict()
        self._size, self._lock = 0, Lock()

    def __contains__(self, key: object) -> bool:
        return key in self._slots

    def slot(self, key: object, size: int) -> _Slot:
        with self._lock:
            if slot := self._slots.get(key):
                self._slots.move_to_end(key)
                return slot
            self._size += size
            while self._slots and self._size > CACHE_BYTES:
                self._size -= self._slots.popitem(last=False)[1].size
            slot = self._slots[key] = _Slot(size)
            return slot


_cache = _Cache()


class Tiled:
    """Holds no open file, and is safe for threads. A strip counts as a tile."""

    def __init__(self, path: Path, page: TiffPage) -> None:
        self._path, self._key = path.absolute(), object()
        self.shape = page.imagelength, page.imagewidth
        self._tile = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)
        self._across = -(-self.shape[1] // self._tile[1])
        grid = page.shaped[0], -(-self.shape[0] // self._tile[0]) * self._across  # planes, and the tiles of each
        self._offsets = np.array(page.dataoffsets, np.int64).reshape(grid)
        self.counts = np.array(page.databytecounts, "<u4").reshape(grid) * (self._offsets > 0)
        if (end := (self._offsets + self.counts).max()) > (size := path.stat().st_size):
            raise HsiError(f"{path} has {size} bytes, but its tiles reach to {end}. It is truncated: copy it again.")
        self._decode: Any = page.decode
        self._tables, self._jpeg = page.jpegtables, None
        if page.compression == COMPRESSION.JPEG and page.shaped[-1] == 3:
            stored = "RGB" if page.photometric == PHOTOMETRIC.RGB and not page.is_jfif else None
            self._jpeg = partial(jpeg8_decode, tables=self._tables, colorspace=stored, outcolorspace="RGB")
        self._is_premultiplied = page.extrasamples == _ALPHAS[0]
        # The decoder keeps the page alive, whose own lists of these are six times as large.
        page.dataoffsets = page.databytecounts = ()
        for tag in filter(None, map(page.tags.get, ("TileOffsets", "TileByteCounts"))):
            tag.value = ()

    def read(self, window: Window) -> np.ndarray:
        """uint8 (3, y, x). As in slicing, what lies past the rim is left off."""
        top, bottom, left, right = map(int, window.clipped(self.shape))
        height, width = self._tile
        values = np.empty((3, bottom - top, right - left), np.uint8)
        # A window that continues no earlier one is unlikely to be continued, so the rows below it are not decoded.
        is_alone = (self._key, top // height * self._across + left // width) not in _cache
        for y in range(top - top % height, bottom, height):
            y0, y1 = max(y, top), min(y + height, bottom)
            for x in range(left - left % width, right, width):
                x0, x1 = max(x, left), min(x + width, right)
                tile = self._cached(y // height * self._across + x // width, y1 - y, is_alone)
                part = 255 if tile is None else tile[:, y0 - y : y1 - y, x0 - x : x1 - x]
                values[:, y0 - top : y1 - top, x0 - left : x1 - left] = part
        return values

    def heaviest(self, count: int) -> list[Window]:
        corners = (divmod(int(index), self._across) for index in np.argsort(self.counts[0], kind="stable")[-count:])
        height, width = self._tile
        return [Window(0, height, 0, width).moved(row * height, column * width) for row, column in corners]

    def _cached(self, index: int, rows: int, is_alone: bool) -> np.ndarray | None:
        """At least the first `rows` of a tile, or None if the file lacks it."""
        if not self.counts[0, index]:
            return None
        slot = _cache.slot((self._key, index), 3 * self._tile[0] * self._tile[1])
        with slot.lock:
            if slot.values is None or slot.values.shape[1] < rows:
                with reading(self._path):
                    slot.values = self._decoded(index, rows if is_alone and slot.values is None else None)
            return slot.values

    def _decoded(self, index: int, rows: int | None) -> np.ndarray:
        places = zip(self.counts[:, index].tolist(), self._offsets[:, index].tolist(), strict=True)
        file = os.open(self._path, os.O_RDONLY)
        try:
            data = [os.pread(file, *place) for place in places]
        finally:
            os.close(file)
        if rows and self._jpeg and (start := _shortened(data[0], rows)):
            values = self._jpeg(start)[:rows]
        else:
            planes = [self._decode(plane, index, jpegtables=self._tables)[0][0] for plane in data]
            values = planes[0] if len(planes) == 1 else np.concatenate(planes, -1)
        if values.shape[-1] == 4:
            colours, alpha = values[..., :3], values[..., 3:].astype(np.uint16)
            colours = colours if self._is_premultiplied else (colours * alpha + 127) // 255
            values = np.minimum(colours + (255 - alpha), 255).astype(np.uint8)
        bands = np.empty((3, *values.shape[:2]), np.uint8)
        cv2.split(values, list(bands))
        return bands


def _shortened(jpeg: bytes, rows: int) -> bytes | None:
    """A baseline JPEG whose header says that it ends just after `rows`, so that decoding stops there."""
    rows += 2  # subsampled colour is interpolated from the row below
    at = 2
    while jpeg[at] == 0xFF and jpeg[at + 1] not in (_BASELINE_FRAME, _SCAN):
        at += 2 + int.from_bytes(jpeg[at + 2 : at + 4])
    if jpeg[at + 1] != _BASELINE_FRAME or int.from_bytes(jpeg[at + 5 : at + 7]) <= rows:
        return None
    return jpeg[: at + 5] + rows.to_bytes(2) + jpeg[at + 7 :]
