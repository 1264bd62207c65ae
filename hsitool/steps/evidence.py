"""Choose the pictures or tiles on which a tile classifier is explained, and map its evidence over them."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hsitool.algorithms import grid
from hsitool.algorithms.splits import TEST, TRAIN, VALIDATION
from hsitool.algorithms.windows import Window
from hsitool.errors import HsiError, listing
from hsitool.learning.activation import Mapper
from hsitool.learning.devices import choose_device
from hsitool.learning.tile_predictor import Region
from hsitool.models.network import Classifier, Network
from hsitool.progress import log, track
from hsitool.steps.classes import Classes
from hsitool.steps.colours import in_colour, shrunk
from hsitool.steps.ensemble import Ensemble
from hsitool.steps.tiling import check_grid
from hsitool.stores.cube import Cube
from hsitool.stores.explanation import write_maps
from hsitool.stores.patches import Member, PatchSet
from hsitool.stores.slide import Slide
from hsitool.stores.stack import Stack

EACH, FEW, MOST = 4, 24, 256  # by default, of each class; so few that all are mapped; in all, whatever is asked
LONGEST_SIDE = 512

Opened = tuple[Cube, tuple[PatchSet, Member] | None]  # and the patch set that it is from


class Place(NamedTuple):
    group: int  # the class that it is an example of
    merit: float
    cube: Cube
    window: Window
    truth: int


class Evidence:
    def __init__(self, ensemble: Ensemble, networks: Sequence[Network], device: str, seed: int) -> None:
        self._ensemble, self._rng, self._mappers = ensemble, np.random.default_rng(seed), []
        self._size = min(member["size"] for member in ensemble.members)
        for member, network in zip(ensemble.members, networks, strict=True):
            if not isinstance(network, Classifier):
                raise HsiError(f"{member.path} has no feature map to explain. Derive its network from `Classifier`.")
            self._mappers.append(Mapper(network, member["size"], choose_device(device)))

    def write(self, folder: Path, study: Sequence[Opened], samples: int | None) -> list[dict[str, Any]]:
        """Write the maps and their pictures, and return what describes each."""
        ensemble, places = self._ensemble, self._choose(study, samples)
        found = self._probabilities([(place.cube, place.window) for place in places], "classifying")
        pictures, maps, rows = [], [], []
        with track("mapping", len(places)) as advance:
            for (_, _, cube, window, truth), probabilities in zip(places, found.T, strict=True):
                advance(1)
                if np.isnan(probabilities[0]):
                    continue
                called, inside = ensemble.classes[probabilities.argmax()], window.clipped(cube.shape)
                each = [
                    mapper.evidence(cube, window, member["classes"].index(called))[inside.within(window)]
                    for mapper, member in zip(self._mappers, ensemble.members, strict=True)
                    if called in member["classes"]
                ]
                maps.append(shrunk(np.mean(each, 0), LONGEST_SIDE))
                pictures.append(in_colour(cube, window=inside, side=LONGEST_SIDE))
                scale = cube.downsample if isinstance(cube, Slide) else 1  # as a slide's viewer counts
                place = [round(end * scale) for end in inside] if inside.shape != cube.shape[1:] else None
                row: dict[str, Any] = {"name": cube.facts.name, "window": place}
                row |= {"size": maps[-1].shape, "class": called, "probability": float(probabilities.max())}
                rows.append(row | {"truth": truth if truth >= 0 else None})
        if not rows:
            raise HsiError("the chosen pictures have no valid value. Check their blank.")
        write_maps(folder, pictures, maps)
        return rows

    def _probabilities(self, regions: Sequence[Region], name: str) -> np.ndarray:
        return self._ensemble.mean(mapper.probabilities(regions, name) for mapper in self._mappers)

    def _choose(self, study: Sequence[Opened], samples: int | None) -> list[Place]:
        places = [place for opened in study for place in self._best(*opened, min(MOST, samples or FEW) + 1)]
        places.sort(key=lambda place: (place.group, -place.merit))
        groups = len({place.group for place in places}) or 1
        each = samples or (FEW if len(places) <= FEW else EACH)
        if len(places) > MOST:
            each = min(each, max(1, MOST // groups))
        if not places:
            raise HsiError(f"there is no valid value in {listing(cube.path for cube, _ in study)}. Check the blank.")
        chosen = [place for _, own in groupby(places, lambda place: place.group) for place in islice(own, each)]
        if len(chosen) < len(places):
            log.info(f"mapping {each} of each class; --samples changes this, up to {MOST} in all")
        return chosen

    def _best(self, cube: Cube, origin: tuple[PatchSet, Member] | None, count: int) -> Iterator[Place]:
        """Of labelled pictures and rows, some of each true class, test first. Else the surest of each predicted one."""
        ensemble, pictures = self._ensemble, cube.cubes()
        classes = Classes(ensemble.class_names, cube.facts.zero or ensemble.zero)
        stride = None
        if origin and not origin[1].is_whole:
            stride, (y, x), (labels, parts) = origin[1].stride, origin[0].cells(origin[1]), origin[0].planes(origin[1])
            truth, parts = labels[y, x], parts[y, x]
        elif isinstance(cube, Slide):
            check_grid(cube, stride := self._size)
            y, x = np.nonzero(cube.tissue_at(*(points := grid.middles(cube.shape, stride))))
            truth, parts = classes.at(cube, points)[y, x], None
        else:
            y = x = np.arange(len(pictures))
            truth = np.array([classes.at(one, grid.middles(one.shape, max(one.shape[1:]))).item() for one in pictures])
            if cube.labels and not isinstance(cube, Stack):  # a mask gives the whole no one class
                truth[:] = -1
            parts = origin[0].planes(origin[1])[1][:, 0] if origin else ensemble.members[0].picture_parts(cube)
        region = partial(self._region, pictures, stride, y, x)
        if parts is not None and (truth >= 0).any():
            groups, merit = truth, np.select([parts == TEST, parts == VALIDATION, parts == TRAIN], [3, 2, 1], 0)
            merit = merit + self._rng.random(len(truth))
        elif len(truth):
            found = self._probabilities([*map(region, range(len(truth)))], cube.facts.name)
            groups, merit = np.where(np.isnan(found[0]), -1, np.take(ensemble.classes, found.argmax(0))), found.max(0)
        else:
            return
        for group in np.unique(groups[groups >= 0]).tolist():
            own = np.flatnonzero(groups == group)
            for n in own[np.argsort(-merit[own], kind="stable")[:count]].tolist():
                yield Place(group, float(merit[n]), *region(n), int(truth[n]))

    def _region(self, pictures: Sequence[Cube], stride: int | None, y: np.ndarray, x: np.ndarray, n: int) -> Region:
        if stride:
            return pictures[0], grid.tile(int(y[n]), int(x[n]), stride, self._size, pictures[0].shape)
        return pictures[n], Window.whole(pictures[n].shape)
