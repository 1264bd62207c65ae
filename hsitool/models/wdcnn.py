"""WDCNN, and its twins with ordinary pooling."""

from typing import Literal

from torch import nn

from hsitool.models.layers import Mean
from hsitool.models.network import Classifier
from hsitool.models.registry import Schedule, cosine, register
from hsitool.models.sparse_layers import TileConv
from hsitool.models.wavelet_pooling import Wavelet, WaveletPooling

PAPER = Schedule(epochs=30, batch_size=32, lr=1e-3, rate=cosine)


@register("wdcnn", PAPER, ("class",), size=256, smallest=4)
class WDCNN(Classifier):
    """Five convolutions for pathology tiles, pooled by wavelets."""

    def __init__(
        self,
        bands: int,
        classes: int,
        size: int,
        *,
        wavelet: Wavelet = "bior2.2",
        pooling: Literal["wavelet", "max", "average"] = "wavelet",
    ) -> None:
        def halve(channels: int) -> nn.Module:
            if pooling == "wavelet":
                return WaveletPooling(channels, wavelet)
            pool = nn.MaxPool2d if pooling == "max" else nn.AvgPool2d
            return nn.Sequential(pool(2, ceil_mode=True), convolution(channels, channels))

        features = [convolution(bands, 64), halve(64), convolution(64, 128), halve(128), convolution(128, 256)]
        super().__init__(bands, size, features, [Mean(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, classes)])


def convolution(inputs: int, outputs: int) -> nn.Sequential:
    """With a bias, which the paper counts although BatchNorm cancels it."""
    return nn.Sequential(TileConv(inputs, outputs), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
