"""The patch set: an index of patch centres in some cubes, each with its label and part."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hsitool import progress
from hsitool.algorithms.splits import PARTS
from hsitool.algorithms.windows import tiles
from hsitool.stores import images
from hsitool.stores.cube import Cube
from hsitool.stores.facts import Facts
from hsitool.stores.store import Store, create_array, link

_COLUMNS = {"image": np.int32, "y": np.int32, "x": np.int32, "label": np.int32, "split": np.uint8}


@dataclass(frozen=True)
class Member:
    """One cube of a patch set."""

    path: Path
    recipe: str | None  # None for a foreign file
    has_mask: bool
    shape: tuple[int, int, int]
    facts: Facts
    rows: slice
    counts: dict[str, int]  # pixels in each part


class PatchSet(Store):
    kind = "patch set"

    @cached_property
    def members(self) -> list[Member]:
        return [
            Member(
                self.follow(saved["path"]),
                saved["recipe"],
                saved["has_mask"],
                tuple(saved["shape"]),
                Facts.load(saved["facts"], self),
                slice(*saved["rows"]),
                saved["counts"],
            )
            for saved in self["cubes"]
        ]

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path, *(member.path for member in self.members))

    def holding(self, part: int) -> list[Member]:
        return [member for member in self.members if member.counts[PARTS[part]]]

    def labelled(self, cube: Cube, member: Member) -> Cube:
        """A member's image, with the labels and facts that it has in this patch set."""
        facts = replace(member.facts, zero=self["zero"], preprocessing=cube.facts.preprocessing)
        return replace(cube, facts=facts, labels=(lambda: self.planes(member)[0]) if member.has_mask else None)

    def planes(self, member: Member) -> tuple[np.ndarray, np.ndarray]:
        """A member's rows as two (y, x) planes: labels (-1 where there is none) and parts."""
        y, x = self.read("y", member.rows), self.read("x", member.rows)
        labels, split = np.full(member.shape[1:], -1, np.int32), np.zeros(member.shape[1:], np.uint8)
        labels[y, x], split[y, x] = self.read("label", member.rows), self.read("split", member.rows)
        return labels, split


def write_index(folder: Path, cubes: Iterable[tuple[Cube, np.ndarray | None, np.ndarray]]) -> list[dict[str, Any]]:
    """Index each cube's labelled pixels (all pixels, if its labels are None), and return what describes the members."""
    arrays = {
        name: create_array(folder / name, (0,), dtype, chunks=(1 << 16,), shards=(1 << 22,), axes=("patch",))
        for name, dtype in _COLUMNS.items()
    }
    members = []
    for image, (cube, labels, split) in enumerate(cubes):
        y, x = np.nonzero(np.ones_like(split) if labels is None else labels >= 0)
        label = np.full(len(y), -1) if labels is None else labels[y, x]
        start = arrays["y"].shape[0]
        for array, values in zip(arrays.values(), (np.full(len(y), image), y, x, label, split[y, x]), strict=True):
            array.append(values.astype(array.dtype))
        members.append(
            {
                "path": link(cube.path, folder),
                "recipe": cube.recipe,
                "has_mask": cube.labels is not None,
                "shape": cube.shape,
                "facts": cube.facts.save(folder),
                "rows": (start, start + len(y)),
                "counts": dict(zip(PARTS, np.bincount(split[y, x], minlength=4).tolist(), strict=True)),
            }
        )
    return members


def write_patches(folder: Path, cubes: Iterable[tuple[Cube, np.ndarray]], shape: tuple[int, int, int, int]) -> None:
    """Copy out the patch around each pixel of each cube's mask, zero-padded at the rim, in the index's order."""
    count, bands, size, _ = shape
    chunk = max(1, min(count, (1 << 18) // (bands * size * size)))
    shard = chunk * min(32, -(-count // chunk))
    array = create_array(
        folder / "patches",
        shape,
        np.float32,
        chunks=(chunk, *shape[1:]),
        shards=(shard, *shape[1:]),
        axes=("patch", "c", "y", "x"),
    )
    buffer = np.empty((shard, *shape[1:]), np.float32)
    done = 0
    with progress.track("patches", count) as advance:
        for cube, indexed in cubes:
            rows = max(1, images.BLOCK_VALUES // (bands * cube.shape[2]))
            for window in tiles(cube.shape, (rows, cube.shape[2])):
                y, x = np.nonzero(indexed[window.slices])
                views = sliding_window_view(cube.read_padded(window.grown(size // 2), 0), (size, size), (1, 2))
                while len(y):  # fill the buffer, so that each shard is written once
                    held = done % shard
                    take = min(len(y), shard - held)
                    buffer[held : held + take] = views[:, y[:take], x[:take]].swapaxes(0, 1)
                    y, x, done = y[take:], x[take:], done + take
                    if held + take == shard or done == count:
                        array[done - held - take : done] = buffer[: held + take]
                    advance(take)
