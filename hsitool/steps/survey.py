"""From a patch set to the tiles that a model learns from, and the record of what it has seen."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hsitool.algorithms import grid
from hsitool.algorithms.splits import PARTS, TEST, TRAIN, UNUSED, VALIDATION, near
from hsitool.algorithms.windows import Window, even_step
from hsitool.learning import tiles
from hsitool.learning.tiles import Tile
from hsitool.steps.classes import Classes
from hsitool.steps.patchify import open_member
from hsitool.stores.cube import Cube
from hsitool.stores.facts import by_id
from hsitool.stores.model import ModelStore, write_seen
from hsitool.stores.patches import Member, PatchSet
from hsitool.stores.stack import Stack

MOST_TILES = 500_000  # of a part; a sample of a larger grid is taken


class Survey:
    """Opens the cubes that train or validate, and never a test cube. The record goes in `folder`, if any."""

    def __init__(self, patch_set: PatchSet, folder: Path | None, *, dense: bool, reach: int, seed: int) -> None:
        self._patch_set, self._rng = patch_set, np.random.default_rng([seed, 1])
        self._classes, size = list(patch_set.training_counts), patch_set["size"]
        self.tiles: dict[int, list[Tile]] = {TRAIN: [], VALIDATION: []}
        self.images: list[dict[str, Any]] = []
        used = [member for member in patch_set.members if member.counts["train"] or member.counts["validation"]]
        cubes = {member.number: open_member(patch_set, member) for member in used}
        self._shape = self._tile_shape([cubes[member.number] for member in patch_set.holding(TRAIN)], dense)
        self._shares = {p: MOST_TILES / max(1, sum(m.counts[PARTS[p]] for m in used)) for p in self.tiles}
        for member in patch_set.members:
            (labels, split), cube = patch_set.planes(member), cubes.get(member.number)
            prints = [picture.fingerprint for picture in cube.pictures] if isinstance(cube, Stack) else None
            if folder:
                write_seen(folder, member.number, split, prints)
            if cube:
                targets = self._targets(labels)
                for part, found in self.tiles.items():
                    found += self._find(cube, member, targets, split, part)
            subjects = {name for name, part in patch_set.subjects(member, cube) if name and part in self.tiles}
            radius = min(size // 2, reach) if patch_set["target"] == "center" else grid.reach(size, member.stride)
            self.images.append(
                {key: getattr(member.facts, key) for key in ("name", "fingerprint", "framing")}
                | {"subjects": sorted(subjects), "counts": member.counts, "shape": member.shape[1:]}
                | {"stride": member.stride, "radius": 0 if prints else radius, "is_stack": bool(prints)}
                | {"tile": size if patch_set["target"] == "class" and not member.is_whole else None}
                | {"may_overlap": patch_set["split"] == "random"}
            )

    def _targets(self, labels: np.ndarray) -> np.ndarray:
        return np.where(np.isin(labels, self._classes), np.searchsorted(self._classes, labels), -1)

    def _tile_shape(self, cubes: list[Cube], dense: bool) -> tuple[int, int]:
        """Larger than a crop where the images allow, so that crops vary."""
        size, target = self._patch_set["size"], self._patch_set["target"]
        if target == "center":
            return tiles.tile_shape((cube.shape for cube in cubes), dense=dense, size=size)
        if target == "mask":
            height, width = np.max([cube.shape[1:] for cube in cubes], 0).tolist()
            return max(size, even_step(height, 2 * size)), max(size, even_step(width, 2 * size))
        if not self._patch_set["whole"]:
            return size, size
        smallest = np.min([picture.shape[1:] for cube in cubes for picture in cube.cubes()], 0)
        height, width = smallest.clip(size, 3 * size).tolist()
        return height, width

    def _find(self, cube: Cube, member: Member, targets: np.ndarray, split: np.ndarray, part: int) -> Iterator[Tile]:
        patch_set, shape = self._patch_set, self._shape
        if patch_set["target"] == "center":
            yield from tiles.around_pixels(cube, targets, split, part, patch_set["size"] // 2, shape)
        elif patch_set["target"] == "mask":
            classes = Classes(by_id(patch_set["class_names"]), patch_set["zero"])

            def mask(cube: Cube, window: Window) -> np.ndarray:
                return self._targets(classes.within(cube, window))

            for picture, chosen in zip(cube.cubes(), np.split(split == part, len(cube.pictures)), strict=True):
                stride = max(picture.shape[1:]) if isinstance(cube, Stack) else member.stride
                yield from tiles.with_masks(picture, mask, chosen, stride, shape)
        else:
            cells, pictures = np.argwhere((split == part) & (targets >= 0)), cube.cubes()
            for y, x in cells[self._rng.random(len(cells)) < self._shares[part]].tolist():
                if member.is_whole and part == VALIDATION:
                    yield Tile(
                        pictures[y], grid.centred(pictures[y].shape, (patch_set["size"],) * 2), int(targets[y, x])
                    )
                elif member.is_whole:
                    yield tiles.of_picture(pictures[y], int(targets[y, x]), shape)
                else:
                    yield Tile(cube, grid.tile(y, x, member.stride, patch_set["size"], cube.shape), int(targets[y, x]))


def bequest(parent: ModelStore, folder: Path, start: int) -> list[dict[str, Any]]:
    """Copy what the parent and its ancestors learnt from. Pixels that none of their patches held remain fit to test."""
    for position, (number, image) in enumerate(parent.used.items(), start):
        split = parent.read(f"seen/{number}")
        split[(split == UNUSED) & ~near(np.isin(split, (TRAIN, VALIDATION)), image["radius"])] = TEST
        write_seen(folder, position, split, parent.fingerprints(number) if image["is_stack"] else None)
    return list(parent.used.values())
