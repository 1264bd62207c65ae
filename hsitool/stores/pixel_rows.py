"""Pictures of any sizes, end to end in one (pixel, band) array, each row by row."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import zarr

from hsitool.errors import reading
from hsitool.stores.store import Store, create_array

CHUNK_BYTES = 1 << 19
SHARD_CHUNKS = 128
_CACHED_CHUNKS = 64


class RowWriter:
    """Holds one shard in memory. `flush` comes last, and an array that was given nothing is not made."""

    def __init__(self, path: Path, *, compress: bool) -> None:
        self._path, self._compress = path, compress
        self._array: zarr.Array | None = None
        self._filled = 0

    def append(self, values: np.ndarray) -> None:
        rows = values.transpose(1, 2, 0).reshape(-1, len(values))
        if self._array is None:
            chunk = max(1, CHUNK_BYTES // rows[0].nbytes)
            self._shard = np.empty((chunk * SHARD_CHUNKS, len(values)), values.dtype)
            self._array = create_array(
                self._path,
                (0, len(values)),
                values.dtype,
                chunks=(chunk, len(values)),
                shards=self._shard.shape,
                axes=("pixel", "c"),
                compress=self._compress,
            )
        while len(rows):
            room = self._shard[self._filled :][: len(rows)]
            np.copyto(room, rows[: len(room)], "no")
            rows, self._filled = rows[len(room) :], self._filled + len(room)
            if self._filled == len(self._shard):
                self.flush()

    def flush(self) -> None:
        if self._array is not None and self._filled:
            self._array.append(self._shard[: self._filled])
            self._filled = 0


class RowReader:
    """Gives a picture's (band, y, x) by its number, in any thread."""

    def __init__(self, store: Store, name: str, sizes: np.ndarray) -> None:
        self.array = store.array(name)
        self._path, self._step = store.path, self.array.chunks[0]
        self._sizes, self._starts = sizes.tolist(), [0, *sizes.prod(1).cumsum().tolist()]
        self._chunk = lru_cache(_CACHED_CHUNKS)(lambda start: self._read(start, start + self._step))

    def _read(self, start: int, stop: int) -> np.ndarray:
        with reading(self._path):
            return np.asarray(self.array[start:stop])

    def __call__(self, number: int) -> np.ndarray:
        start, stop, step = self._starts[number], self._starts[number + 1], self._step
        if stop - start > step:
            rows = self._read(start, stop)
        else:  # a read costs a millisecond however small it is, so neighbours share it
            tops = range(start // step * step, stop, step)
            rows = np.concatenate([self._chunk(top)[max(start - top, 0) : stop - top] for top in tops])
        return rows.reshape(*self._sizes[number], -1).transpose(2, 0, 1)
