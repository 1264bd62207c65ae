"""The patch set: an index of patches, tiles or pictures in some cubes, each with its label and part."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from hsitool import progress
from hsitool.algorithms.splits import PARTS
from hsitool.errors import HsiError
from hsitool.stores.cube import Cube
from hsitool.stores.facts import Facts, by_id
from hsitool.stores.slide import with_stored_labels, write_labels_of
from hsitool.stores.stack import Stack
from hsitool.stores.store import Store, create_array, link, write_group

_COLUMNS = {"image": np.int32, "y": np.int32, "x": np.int32, "label": np.int32, "split": np.uint8}
_CHUNK_ROWS, _BATCH_ROWS = 1 << 16, 1 << 20


@dataclass(frozen=True)
class Member:
    """One cube of a patch set."""

    number: int
    path: Path
    recipe: str | None  # None for a foreign file
    has_mask: bool
    shape: tuple[int, int, int]
    facts: Facts
    rows: slice
    counts: dict[str, int]  # rows in each part
    stride: int  # of its grid
    cells: tuple[int, int]
    is_whole: bool  # each of its pictures is one cell


@dataclass(frozen=True)
class PatchSet(Store):
    fold: int | None = None  # whose parts and counts it gives

    kind = "patch set"

    @property
    def folds(self) -> range:
        return range(1, (self["folds"] or 0) + 1)

    def in_fold(self, fold: int | None) -> Self:
        if fold is not None and fold not in self.folds:
            choices = f"Choose from: 1 to {self['folds']}." if self.folds else "Make folds with `patchify --folds`."
            raise HsiError(f"{self.path} has no fold {fold}. {choices}")
        return replace(self, fold=fold)

    @property
    def training_counts(self) -> dict[int, int]:
        """Rows of each class, or the pixels of masks, in order of id."""
        return dict(sorted((int(id_), count) for id_, count in self["training_counts"][self.fold or 0].items()))

    @cached_property
    def members(self) -> list[Member]:
        return [
            Member(
                number,
                self.follow(saved["path"]),
                saved["recipe"],
                saved["has_mask"],
                tuple(saved["shape"]),
                Facts.load(saved["facts"], self),
                slice(*saved["rows"]),
                saved["fold_counts"][self.fold - 1] if self.fold else saved["counts"],
                saved["stride"],
                tuple(saved["cells"]),
                saved["is_whole"],
            )
            for number, saved in enumerate(self["cubes"])
        ]

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path, *(member.path for member in self.members))

    def holding(self, part: int) -> list[Member]:
        return [member for member in self.members if member.counts[PARTS[part]]]

    def labelled(self, cube: Cube, member: Member) -> Cube:
        """A member's image, with the labels and facts that it has in this patch set."""
        facts = replace(member.facts, zero=self["zero"], preprocessing=cube.facts.preprocessing)
        if not member.has_mask:
            return replace(cube, facts=facts, labels=None)
        if self["target"] != "center":
            return with_stored_labels(replace(cube, facts=facts), self.path / "truth" / str(member.number))
        if facts.by_name:
            facts = replace(facts, by_name=False, class_names=by_id(self["class_names"]))
        return replace(cube, facts=facts, labels=lambda: self.planes(member)[0])

    def cells(self, member: Member) -> tuple[np.ndarray, np.ndarray]:
        return self.read("y", member.rows) // member.stride, self.read("x", member.rows) // member.stride

    def subjects(self, member: Member, cube: Cube | None) -> set[tuple[str | None, int]]:
        """Each subject with each of its parts. Only a stack needs its `cube`."""
        if isinstance(cube, Stack):
            parts = self.planes(member)[1][:, 0].tolist()
            return {(picture.subject, part) for picture, part in zip(cube.pictures, parts, strict=True)}
        return {((cube or member).facts.subject, part) for part, name in enumerate(PARTS) if member.counts[name]}

    def planes(self, member: Member) -> tuple[np.ndarray, np.ndarray]:
        """A member's rows as two planes of cells: labels (-1 where there is none) and parts."""
        y, x = self.cells(member)
        labels, split = np.full(member.cells, -1, np.int32), np.zeros(member.cells, np.uint8)
        labels[y, x] = self.read("label", member.rows)
        split[y, x] = self.read("folds", (self.fold - 1, member.rows)) if self.fold else self.read("split", member.rows)
        return labels, split


class Indexed(NamedTuple):
    cube: Cube
    stride: int
    is_whole: bool
    chosen: np.ndarray  # the cells that get a row
    labels: np.ndarray
    splits: Sequence[np.ndarray]  # the split's parts, and then each fold's


def write_index(folder: Path, cubes: Iterable[Indexed], folds: int) -> list[dict[str, Any]]:
    """Write the rows, and return what describes the members."""
    arrays = [
        create_array(folder / name, (0,), dtype, chunks=(_CHUNK_ROWS,), shards=(1 << 22,), axes=("patch",))
        for name, dtype in _COLUMNS.items()
    ]
    if folds:  # a row for each fold, so that one fold is read without the others
        by_fold = create_array(
            folder / "folds",
            (folds, 0),
            np.uint8,
            chunks=(1, _CHUNK_ROWS),
            shards=(folds, _BATCH_ROWS),
            axes=("fold", "patch"),
        )
        arrays.append(by_fold)
    members: list[dict[str, Any]] = []
    waiting: list[tuple[np.ndarray, ...]] = []
    start = 0

    def flush() -> None:
        """Appending rewrites a shard, so small images go in together."""
        for array, pieces in zip(arrays, zip(*waiting, strict=True), strict=False):
            array.append(np.concatenate(pieces, -1).astype(array.dtype), array.ndim - 1)
        waiting.clear()

    for image, (cube, stride, is_whole, chosen, labels, splits) in enumerate(cubes):
        y, x = (cells * stride + stride // 2 for cells in np.nonzero(chosen))
        label, parts = labels[chosen], [split[chosen] for split in splits]
        waiting.append((np.full(len(y), image), y, x, label, parts[0], np.array(parts[1:], np.uint8)))
        counts = [{name: int(np.count_nonzero(row == part)) for part, name in enumerate(PARTS)} for row in parts]
        members.append(
            {
                "path": link(cube.path, folder),
                "recipe": cube.recipe,
                "has_mask": cube.labels is not None,
                "shape": cube.shape,
                "stride": stride,
                "cells": chosen.shape,
                "is_whole": is_whole,
                "facts": cube.facts.save(folder),
                "rows": (start, start + len(y)),
                "counts": counts[0],
                "fold_counts": counts[1:],
            }
        )
        start += len(y)
        if start - arrays[0].shape[0] >= _BATCH_ROWS:
            flush()
    flush()
    return members


def write_truth(folder: Path, cubes: Sequence[Cube]) -> None:
    """A tile's row cannot hold its mask, so the cubes' masks and polygons are kept beside the rows."""
    write_group(folder / "truth")
    for number, cube in enumerate(cubes):
        if cube.labels:
            write_group(folder / "truth" / str(number))
            write_labels_of(cube, folder / "truth" / str(number))


def write_copies(
    path: Path, batches: Iterable[np.ndarray], shape: tuple[int, ...], dtype: Any, axes: tuple[str, ...]
) -> None:
    """One array of all the batches, through a buffer, so that each shard is written once."""
    count = shape[0]
    chunk = max(1, min(count, (1 << 18) // math.prod(shape[1:])))
    shard = chunk * min(32, -(-count // chunk))
    array = create_array(path, shape, dtype, chunks=(chunk, *shape[1:]), shards=(shard, *shape[1:]), axes=axes)
    buffer = np.empty((shard, *shape[1:]), dtype)
    done = 0
    with progress.track(path.name, count) as advance:
        for batch in batches:
            while len(batch):
                held = done % shard
                take = min(len(batch), shard - held)
                buffer[held : held + take] = batch[:take]
                batch, done = batch[take:], done + take
                if held + take == shard or done == count:
                    array[done - held - take : done] = buffer[: held + take]
                advance(take)
