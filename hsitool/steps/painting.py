"""Run an ensemble over an image, a slide or a stack, and write what it finds."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from hsitool import progress
from hsitool.algorithms import grid
from hsitool.algorithms.windows import Window, tiles
from hsitool.learning.devices import Device, placed
from hsitool.learning.predictor import Predictor, sharing_cores
from hsitool.learning.resuming import Pieces
from hsitool.learning.tile_predictor import TilePredictor
from hsitool.learning.weights import load_model
from hsitool.models.network import Network
from hsitool.steps.ensemble import Ensemble
from hsitool.stores.canvas import Canvas
from hsitool.stores.cube import Core, Cube
from hsitool.stores.model import WEIGHTS
from hsitool.stores.outputs import stamp
from hsitool.stores.prediction import class_codes
from hsitool.stores.shelf import Shelf
from hsitool.stores.slide import Slide
from hsitool.stores.stack import Stack
from hsitool.threads import threaded, threaded_lazily

PIECE_BLOCKS = 16  # of a slide or stack, that are saved together
STRIP_PIXELS = 1 << 22  # of a stack, that are written together
Classify = Callable[[Cube, Window], np.ndarray]


@lru_cache(maxsize=1)
def _ready(paths: tuple[Path, ...], version: str, device: Device) -> list[Network]:
    """The last ensemble is kept for the next cube, since building it can take longer than a GPU needs for that."""
    return [placed(load_model(path).accelerated(), device) for path in paths]


class Painter:
    def __init__(self, ensemble: Ensemble, cube: Cube, folder: Path, shelf: Shelf, device: Device) -> None:
        self._ensemble, self._cube, self._folder, self._device = ensemble, cube, folder, device
        self._pieces, paths = Pieces(shelf, cube, device), tuple(member.path for member in ensemble.members)
        version = [member.identity for member in ensemble.members], stamp([path / WEIGHTS for path in paths])
        self._networks = _ready(paths, str(version), device)

    def _canvas(self, shape: tuple[int, ...], block: tuple[int, int] = (1024, 1024)) -> Canvas:
        codes, shards = class_codes(self._ensemble.classes), None if isinstance(self._cube, Slide) else block
        return Canvas(self._folder, (shape[-2], shape[-1]), codes, self._ensemble.decide, shards)

    def _blank(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.full((len(self._ensemble.classes), *shape), np.nan, np.float32)

    def tiles(self, stride: int | None) -> Canvas:
        """A pixel for each tile of a grid or, with no `stride`, for each picture: the mean of crops that cover it."""
        cube, pictures = self._cube, self._cube.cubes()
        chosen = cube.tissue_at(*grid.middles(cube.shape, stride)) if stride else np.ones((len(pictures), 1), bool)

        def classify(number: int) -> np.ndarray:
            run = TilePredictor(self._networks[number], self._ensemble.members[number]["size"], self._device)
            regions = (
                [(cube, grid.tile(y, x, stride, run.size, cube.shape)) for y, x in np.argwhere(chosen).tolist()]
                if stride
                else [(one, Window.whole(one.shape)) for one in pictures]
            )
            return run(regions, cube.facts.name, lambda place, *work: self._pieces.recall((number, place), *work))

        probabilities = self._blank(chosen.shape)
        if chosen.any():
            probabilities[:, chosen] = self._ensemble.mean(map(classify, range(len(self._networks))))
        canvas = self._canvas(chosen.shape)
        for window in canvas.blocks:
            canvas.paint(window, probabilities[:, *window.slices])
        return canvas

    def pixels(self) -> tuple[Canvas, Cube]:
        """It also gives the cube, with its fingerprint."""
        cube, runs = self._cube, [Predictor(network, self._device) for network in self._networks]
        block = min((run.block_shape(cube.shape) for run in runs), key=math.prod)
        margin = max(run.margin for run in runs)

        def classify(image: Cube, window: Window, values: np.ndarray | None = None) -> np.ndarray:
            outer = window.grown(margin).clipped(image.shape)
            held = image.read(outer) if values is None else values
            return self._ensemble.mean(run(held, outer, window, image.shape) for run in runs)

        with sharing_cores() if all(run.shares_cores for run in runs) else nullcontext():
            if isinstance(cube, Stack):  # a piece is as much work as a slide's, however small the pictures
                full = min(math.prod(run.block_shape((cube.shape[0], 4096, 4096))) for run in runs)
                return self._stack(classify, block, min(PIECE_BLOCKS * full, STRIP_PIXELS)), cube
            if isinstance(cube, Slide):
                return self._slide(classify, block), cube
            canvas = self._canvas(cube.shape, block)

            def work(window: Window, values: np.ndarray, core: Core) -> None:
                canvas.paint(window, self._pieces.recall(window, partial(classify, cube, window, values)))

            return canvas, replace(cube, facts=cube.sweep(canvas.blocks[0].shape, work, margin=margin))

    def _stack(self, classify: Classify, block: tuple[int, int], piece_pixels: int) -> Canvas:
        """The pictures lie one above the other, each in a frame of the largest."""
        pictures, (height, width) = self._cube.cubes(), self._cube.shape[1:]
        each, step = (max(1, pixels // (height * width)) for pixels in (STRIP_PIXELS, piece_pixels))
        canvas = self._canvas((len(pictures) * height, width), (each * height, width))

        def piece(some: Sequence[Cube]) -> np.ndarray:
            found = self._blank((len(some) * height, width))

            def fill(job: tuple[int, Window]) -> float:
                number, window = job
                found[:, *window.moved(number * height, 0).slices] = classify(some[number], window)
                return math.prod(window.shape) / math.prod(some[number].shape[1:])

            jobs = ((number, window) for number, one in enumerate(some) for window in tiles(one.shape, block))
            for share in threaded_lazily(fill, jobs):
                advance(share)
            return found

        def pieces() -> Iterator[np.ndarray]:
            for start in range(0, len(pictures), step):
                some = pictures[start : start + step]
                yield self._pieces.recall((start, len(some), block), partial(piece, some), partial(advance, len(some)))

        with progress.track(self._cube.facts.name, len(pictures)) as advance:
            canvas.paint_rows(pieces())
        return canvas

    def _slide(self, classify: Classify, block: tuple[int, int]) -> Canvas:
        slide, canvas = self._cube, self._canvas(self._cube.shape)

        def flat(window: Window) -> np.ndarray:
            found = np.where(tissue[window], classify(slide, window), np.nan)
            return found.reshape(len(found), -1)

        def piece(windows: Sequence[Window]) -> np.ndarray:
            return np.concatenate(list(threaded(flat, windows)), 1)

        regions = [one for one in canvas.blocks if slide.tissue_at(*grid.pixels(one)).any()]
        with progress.track(slide.facts.name, len(regions)) as advance:
            for region in regions:
                found = self._blank(region.shape)
                windows = [one.moved(region.top, region.left) for one in tiles(region.shape, block)]
                tissue = {one: slide.tissue_at(*grid.pixels(one)) for one in windows}
                windows = [one for one in windows if tissue[one].any()]
                for start in range(0, len(windows), PIECE_BLOCKS):
                    some = windows[start : start + PIECE_BLOCKS]
                    rest = self._pieces.recall(some, partial(piece, some))
                    for window in some:
                        own, rest = np.split(rest, [math.prod(window.shape)], 1)
                        found[:, *window.within(region)] = own.reshape(-1, *window.shape)
                canvas.paint(region, found)
                advance(1)
        return canvas
