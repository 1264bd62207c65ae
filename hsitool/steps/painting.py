"""Run an ensemble over an image, a slide or a stack, and write what it finds."""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from hsitool import progress
from hsitool.algorithms import grid
from hsitool.algorithms.windows import Window, tiles
from hsitool.learning.devices import Device
from hsitool.learning.predictor import Predictor, sharing_cores
from hsitool.learning.tile_predictor import TilePredictor
from hsitool.learning.weights import load_model
from hsitool.steps.ensemble import Ensemble
from hsitool.stores.canvas import Canvas
from hsitool.stores.cube import Core, Cube
from hsitool.stores.prediction import class_codes
from hsitool.stores.slide import Slide
from hsitool.stores.stack import Stack
from hsitool.threads import threaded, threaded_lazily


class Painter:
    def __init__(self, ensemble: Ensemble, folder: Path, device: Device) -> None:
        self._ensemble, self._folder, self._device = ensemble, folder, device
        self._networks = [load_model(member.path) for member in ensemble.members]

    def _canvas(self, cube: Cube, shape: tuple[int, ...], block: tuple[int, int] = (1024, 1024)) -> Canvas:
        ensemble = self._ensemble
        codes = class_codes(ensemble.classes)
        return Canvas(
            self._folder, (shape[-2], shape[-1]), codes, ensemble.decide, None if isinstance(cube, Slide) else block
        )

    def tiles(self, cube: Cube, stride: int | None) -> Canvas:
        """A pixel for each tile of a grid or, with no `stride`, for each picture: the mean of crops that cover it."""
        pictures = cube.cubes()
        chosen = cube.tissue_at(*grid.middles(cube.shape, stride)) if stride else np.ones((len(pictures), 1), bool)

        def classify(run: TilePredictor) -> np.ndarray:
            if not stride:
                return run([(one, Window.whole(one.shape)) for one in pictures], name)
            return run(
                [(cube, grid.tile(y, x, stride, run.size, cube.shape)) for y, x in np.argwhere(chosen).tolist()], name
            )

        name, members = cube.facts.name, zip(self._networks, self._ensemble.members, strict=True)
        probabilities = np.full((len(self._ensemble.classes), *chosen.shape), np.nan, np.float32)
        if chosen.any():
            runs = (TilePredictor(network, member["size"], self._device) for network, member in members)
            probabilities[:, chosen] = self._ensemble.mean(map(classify, runs))
        canvas = self._canvas(cube, chosen.shape)
        for window in canvas.blocks:
            canvas.paint(window, probabilities[:, *window.slices])
        return canvas

    def pixels(self, cube: Cube) -> tuple[Canvas, Cube]:
        """It also gives the cube, with its fingerprint."""
        runs = [Predictor(network, self._device) for network in self._networks]
        block = min((run.block_shape(cube.shape) for run in runs), key=math.prod)
        margin = max(run.margin for run in runs)

        def classify(image: Cube, window: Window, values: np.ndarray | None = None) -> np.ndarray:
            outer = window.grown(margin).clipped(image.shape)
            held = image.read(outer) if values is None else values
            return self._ensemble.mean(run(held, outer, window, image.shape) for run in runs)

        def assembled(image: Cube, region: Window, windows: Iterable[Window]) -> np.ndarray:
            found = np.full((len(self._ensemble.classes), *region.shape), np.nan, np.float32)

            def fill(window: Window) -> None:
                if (tissue := image.tissue_at(*grid.pixels(window))).any():
                    found[:, *window.within(region)] = np.where(tissue, classify(image, window), np.nan)

            list(threaded(fill, windows))
            return found

        with sharing_cores() if all(run.shares_cores for run in runs) else nullcontext():
            if isinstance(cube, Stack):  # the pictures lie one above the other, each in a frame of the largest
                frame, pictures = Window.whole(cube.shape), cube.cubes()
                each = max(1, (1 << 22) // math.prod(frame.shape))
                canvas = self._canvas(
                    cube, (len(pictures) * frame.bottom, frame.right), (each * frame.bottom, frame.right)
                )
                found = threaded_lazily(lambda one: assembled(one, frame, tiles(one.shape, block)), pictures)
                with progress.track(cube.facts.name, len(pictures)) as advance:
                    canvas.paint_rows(advance(1) or rows for rows in found)
            elif isinstance(cube, Slide):
                canvas = self._canvas(cube, cube.shape)
                regions = [one for one in canvas.blocks if cube.tissue_at(*grid.pixels(one)).any()]
                with progress.track(cube.facts.name, len(regions)) as advance:
                    for region in regions:
                        windows = (one.moved(region.top, region.left) for one in tiles(region.shape, block))
                        canvas.paint(region, assembled(cube, region, windows))
                        advance(1)
            else:
                canvas = self._canvas(cube, cube.shape, block)

                def work(window: Window, values: np.ndarray, core: Core) -> None:
                    canvas.paint(window, classify(cube, window, values))

                cube = replace(cube, facts=cube.sweep(canvas.blocks[0].shape, work, margin=margin))
        return canvas, cube
