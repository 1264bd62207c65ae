"""Accuracy on a fixed sample of the validation part."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hsitool.learning.pool import Pool
from hsitool.learning.team import Team
from hsitool.learning.tiles import Tile
from hsitool.models.network import Classifier, Network

PATCHES, DENSE_TILES, CLASS_TILES = 20_000, 16, 2_000


class Validation:
    """Whole tiles for a dense network, and otherwise patches. A classifier's may take several pools in turn."""

    def __init__(
        self,
        network: Network,
        tiles: list[Tile],
        fill: Callable[[list[Tile]], Pool],
        side: int,
        batch_size: int,
        rng: np.random.Generator,
    ) -> None:
        self._network, self._side, self._batch_size, self._rng = network, side, batch_size, rng
        if network.dense or isinstance(network, Classifier):
            tiles = [tiles[n] for n in rng.permutation(len(tiles))[: DENSE_TILES if network.dense else PATCHES]]
        first = fill(tiles)
        slots = max(1, len(first.values) // 4)  # of a pool that is filled anew, beside the one before
        is_streamed = isinstance(network, Classifier) and not first.is_whole
        self._turns = math.ceil(min(len(tiles), CLASS_TILES) / slots) if is_streamed else 1
        self.is_empty = not len(first.pixels)
        if self._turns == 1 and not self.is_empty:
            held = self._batches(first)
            self._turn = lambda turn: held
        else:
            self._turn = lambda turn: self._batches(fill(tiles[turn * slots :][:slots]))

    def _batches(self, pool: Pool) -> tuple[Pool, tuple[Tensor, ...], tuple[int, int]]:
        if self._network.dense:
            return pool, pool.samples(pool.pixels, pool.shape).unique(dim=0).split(1), pool.shape
        shape = self._side, self._side
        return pool, pool.samples(self._rng.permutation(pool.pixels)[:PATCHES], shape).split(self._batch_size), shape

    @torch.no_grad()
    def tally(self, team: Team) -> tuple[int, int]:
        """How many targets are right, and how many there are. The team shares out the batches, and pads none."""
        team.follow(self._network)
        forward = self._network.eval().accelerated()
        right = count = torch.zeros((), dtype=torch.int64)
        for pool, batches, shape in map(self._turn, range(self._turns)):
            for samples in batches[team.rank :: team.size]:
                x, targets = pool.examples(samples, shape, dense=self._network.dense)
                if self._network.dense:  # a tile's margin is the next tile's core
                    targets = targets.where(torch.from_numpy(pool.core).to(x.device), -1)
                right, count = right + (forward(x).argmax(1) == targets).sum(), count + (targets >= 0).sum()
        totals = team.total(torch.stack([right, count]).cpu())
        return int(totals[0]), int(totals[1])

    def accuracy(self, team: Team) -> float:
        right, count = self.tally(team)
        return right / max(count, 1)
