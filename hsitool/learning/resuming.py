"""The pieces of a long prediction, which a rerun need not compute again."""

from collections.abc import Callable
from itertools import count

import numpy as np
import torch

from hsitool.progress import log
from hsitool.stores.cube import Cube
from hsitool.stores.outputs import digest
from hsitool.stores.shelf import Shelf


class Pieces:
    """Use it from any number of threads."""

    def __init__(self, shelf: Shelf, cube: Cube, device: torch.device) -> None:
        self._shelf, self._facts, self._device, self._taken = shelf, cube.facts, device, count()

    def recall(
        self, place: object, compute: Callable[[], np.ndarray], if_saved: Callable[[], object] = lambda: None
    ) -> np.ndarray:
        """`place` says, in JSON's types, what the piece covers and how that is cut up."""
        computed = []

        def anew() -> np.ndarray:
            computed.append(True)
            return compute()

        # Other arithmetic rounds otherwise. The fingerprint tells which of a stack's pictures could be read.
        arithmetic = torch.__version__, torch.get_num_threads() if self._device.type == "cpu" else self._device.type
        values = self._shelf.recall(digest([place, arithmetic, self._facts.fingerprint]), anew)
        if not computed:
            if not next(self._taken):
                log.info(f"resuming the prediction of {self._facts.name}")
            if_saved()
        return values
