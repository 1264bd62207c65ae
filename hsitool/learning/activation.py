"""Class activation maps: where in a picture a tile classifier finds its evidence."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hsitool.algorithms import grid
from hsitool.algorithms.windows import Window
from hsitool.learning.devices import placed
from hsitool.learning.tile_predictor import TilePredictor
from hsitool.models.network import Classifier
from hsitool.stores.cube import Cube

Region = tuple[Cube, Window]


def grad_cam(network: Classifier, x: Tensor, position: int) -> Tensor:
    """(n, y, x) evidence for one class on the grid of the features: Grad-CAM (Selvaraju et al.) before its ReLU.

    It is in logits, so for a head of average pooling and one linear layer it is Zhou et al.'s CAM.
    """
    with torch.no_grad():
        features = network.features(network.encode(x))
    with torch.enable_grad():  # of the map itself, since a frozen backbone has no gradients
        [gradient] = torch.autograd.grad(network.head(features.requires_grad_().clone())[:, position].sum(), features)
    return (gradient.sum((2, 3), keepdim=True) * features.detach()).sum(1)


class Mapper:
    """It sees a region of any size through the crops that cover it, as `predict` does a picture."""

    def __init__(self, network: Classifier, size: int, device: torch.device) -> None:
        self._predictor = TilePredictor(network, size, device)
        self._network, self._size, self._device = placed(network, device), size, device

    def _crops(self, window: Window) -> list[Window]:
        crops = grid.covering(window.shape, (self._size, self._size), self._size)
        return [crop.moved(window.top, window.left) for crop in crops]

    def probabilities(self, regions: Sequence[Region], name: str) -> np.ndarray:
        """(class, region), NaN for one with no valid value."""
        crops = [[(cube, crop) for crop in self._crops(window)] for cube, window in regions]
        found = self._predictor([crop for own in crops for crop in own], name)
        sums = np.add.reduceat(np.nan_to_num(found), np.cumsum([0, *map(len, crops)])[:-1], 1)
        with np.errstate(invalid="ignore"):
            return sums / sums.sum(0)

    def evidence(self, cube: Cube, window: Window, position: int) -> np.ndarray:
        """(y, x) `grad_cam`, enlarged to the window's pixels and averaged where crops overlap."""
        total, count = np.zeros((2, *window.shape), np.float32)
        for crop in self._crops(window):
            x = torch.from_numpy(cube.read_padded(crop, np.nan))[None].to(self._device)
            coarse = grad_cam(self._network, x.contiguous(memory_format=torch.channels_last), position)
            fine, common = functional.interpolate(coarse[None], crop.shape, mode="bilinear"), crop.inside(window)
            total[common.within(window)] += fine[0, 0].cpu().numpy()[common.within(crop)]
            count[common.within(window)] += 1
        return total / count
