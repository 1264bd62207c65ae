"""VGG16, and the same with WDCNN's wavelet pooling."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise, starmap

from torch import nn

from hsitool.models.layers import FullyConnected
from hsitool.models.network import Classifier
from hsitool.models.registry import register
from hsitool.models.stages import vgg16_widths
from hsitool.models.wavelet_pooling import Wavelet, WaveletPooling
from hsitool.models.wdcnn import PAPER, convolution

SCHEDULE = replace(PAPER, lr=1e-4)


class _VGG(Classifier):
    def __init__(self, bands: int, classes: int, size: int, pool: Callable[[int], nn.Module]) -> None:
        layers: list[nn.Module] = []
        for widths in vgg16_widths(bands, 64):
            layers += [*starmap(convolution, pairwise(widths)), pool(widths[-1])]
        # The last pooling is the head's, so that activation maps are twice as fine.
        head = [layers.pop(), FullyConnected(widths[-1], min(7, math.ceil(size / 32)), classes)]
        super().__init__(bands, size, layers, head)


@register("vgg16", SCHEDULE, ("class",), size=256, smallest=16)
class VGG16(_VGG):
    """Thirteen convolutions with BatchNorm, and three wide linear layers."""

    def __init__(self, bands: int, classes: int, size: int) -> None:
        super().__init__(bands, classes, size, lambda channels: nn.MaxPool2d(2, ceil_mode=True))


@register("wd-vgg16", SCHEDULE, ("class",), size=256, smallest=16)
class WaveletVGG16(_VGG):
    """VGG16 with wavelet pooling in place of all five max-pools."""

    def __init__(self, bands: int, classes: int, size: int, *, wavelet: Wavelet = "bior2.2") -> None:
        super().__init__(bands, classes, size, lambda channels: WaveletPooling(channels, wavelet))
