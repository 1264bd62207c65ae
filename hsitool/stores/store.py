"""What all our stores share: a zarr v3 group whose `hsitool` attribute holds its kind, version, recipe and history."""

import json
import math
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import zarr
from zarr.codecs import BloscCodec

from hsitool.errors import HsiError, reading

FORMAT_VERSION = 1

PathLike = str | os.PathLike[str]

# Applied only while we open an array, so that a program which imports us keeps its own zarr settings.
_SETTINGS = {"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}


def peek(path: Path) -> dict[str, Any]:
    """Our attributes of the store at `path`; empty if it is anything else."""
    try:
        return dict(json.loads((path / "zarr.json").read_bytes())["attributes"]["hsitool"])
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
        return {}


def check_exists(path: Path) -> None:
    if not path.exists():
        raise HsiError(f"{path} does not exist. Check the path.")


@dataclass(frozen=True)
class Store:
    path: Path
    attributes: dict[str, Any]

    kind: ClassVar[str]

    @classmethod
    def open(cls, path: PathLike) -> Self:
        path = Path(path)
        check_exists(path)
        attributes = peek(path)
        if attributes.get("kind") != cls.kind:
            found = f"a {attributes['kind']}" if attributes else "not an hsitool store"
            raise HsiError(f"{path} is {found}, but a {cls.kind} is needed here. Check the order of the commands.")
        if attributes["format_version"] > FORMAT_VERSION:
            raise HsiError(f"{path} has format version {attributes['format_version']}. Upgrade hsitool to read it.")
        return cls(path, attributes)

    def __getitem__(self, key: str) -> Any:
        return self.attributes[key]

    @property
    def identity(self) -> str:
        return str(self["recipe"])

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path,)

    @property
    def history(self) -> list[dict[str, Any]]:
        return list(self["history"])

    def follow(self, link: str) -> Path:
        return anchored(self.path / link)

    def array(self, name: str) -> zarr.Array:
        with reading(self.path), zarr.config.set(_SETTINGS):
            array = zarr.open_array(self.path / name, mode="r")
        # zarr reads a missing shard as zeros, so a broken copy shows only in their number.
        expected = self["shards"].get(name, 0)
        if (found := sum(1 for _ in (self.path / name).glob("c.*"))) < expected:
            raise HsiError(f"{self.path} has only {found} of the {expected} files of array {name}. Copy it again.")
        return array

    def read(self, name: str, index: Any = ...) -> np.ndarray:
        with reading(self.path):
            return np.asarray(self.array(name)[index])


def anchored(path: Path) -> Path:
    """An absolute path that keeps the file's own name even if it is a symbolic link: ENVI pairs files by name."""
    return path.parent.resolve() / path.name if path.name not in ("", "..") else path.resolve()


def link(target: Path, store: Path) -> str:
    """A reference that holds as long as the two are moved together."""
    return os.path.relpath(anchored(target), store.resolve())


def count_shards(folder: Path) -> dict[str, int]:
    return dict(Counter(shard.parent.relative_to(folder).as_posix() for shard in folder.rglob("c.*")))


def write_group(path: Path, attributes: dict[str, Any] | None = None) -> None:
    zarr.create_group(path, attributes=attributes)


def create_array(
    path: Path,
    shape: tuple[int, ...],
    dtype: Any,
    *,
    chunks: tuple[int, ...],
    shards: tuple[int, ...],
    axes: tuple[str, ...] | None = None,
    compress: bool = True,
    fill: float | None = None,
) -> zarr.Array:
    """An empty array. Two threads must never write to one shard: the later write would drop the earlier."""
    with zarr.config.set(_SETTINGS):
        return zarr.create_array(
            path,
            shape=shape,
            dtype=dtype,
            chunks=chunks,
            shards=shards,
            compressors=BloscCodec(cname="lz4", shuffle="shuffle") if compress else None,
            fill_value=fill,
            chunk_key_encoding={"name": "default", "separator": "."},
            dimension_names=axes,
        )


def write_array(path: Path, values: np.ndarray, axes: tuple[str, ...] | None = None) -> None:
    """Save a label plane or a short list."""
    chunks = tuple(min(length, 512) for length in values.shape)
    shards = tuple(min(math.ceil(length / side), 8) * side for length, side in zip(values.shape, chunks, strict=True))
    create_array(path, values.shape, values.dtype, chunks=chunks, shards=shards, axes=axes)[...] = values
