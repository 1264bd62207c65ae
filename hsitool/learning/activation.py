"""Class activation maps: where in a picture a tile classifier finds its evidence."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hsitool.algorithms.windows import Window
from hsitool.learning.devices import placed
from hsitool.learning.tile_predictor import TilePredictor
from hsitool.models.network import Classifier
from hsitool.stores.cube import Cube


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
        self.probabilities = TilePredictor(network, size, device)
        self._network, self._device = placed(network, device), device

    def evidence(self, cube: Cube, window: Window, position: int) -> np.ndarray:
        """(y, x) `grad_cam`, enlarged to the window's pixels and averaged where crops overlap."""
        total, count = np.zeros((2, *window.shape), np.float32)
        for crop in self.probabilities.crops(window):
            x = torch.from_numpy(cube.read_padded(crop, np.nan))[None].to(self._device)
            coarse = grad_cam(self._network, x.contiguous(memory_format=torch.channels_last), position)
            fine, common = functional.interpolate(coarse[None], crop.shape, mode="bilinear"), crop.inside(window)
            total[common.within(window)] += fine[0, 0].cpu().numpy()[common.within(crop)]
            count[common.within(window)] += 1
        return total / count
