"""Inception-FSCA: Inception-ResNet-v2's blocks at stride 1, with frequency attention after each."""

from torch import nn

from hsitool.models.layers import Attention, Branches, ConvUnit, Mean, Residual, channel_attention
from hsitool.models.network import PatchNetwork
from hsitool.models.registry import Schedule, register
from hsitool.models.scaling import Standardize

# A layer is a pooling, or a convolution's full width and kernel.
Layer = str | tuple[int, int] | tuple[int, int, int]

STEM: list[Layer] = [(32, 3), (32, 3), (64, 3), "max", (80, 1), (192, 3), "max"]
MIXED: list[list[Layer]] = [[(96, 1)], [(48, 1), (64, 5)], [(64, 1), (96, 3), (96, 3)], ["average", (64, 1)]]
A: list[list[Layer]] = [[(32, 1)], [(32, 1), (32, 3)], [(32, 1), (48, 3), (64, 3)]]
REDUCTION_A: list[list[Layer]] = [[(384, 3)], [(256, 1), (256, 3), (384, 3)], ["max"]]
B: list[list[Layer]] = [[(192, 1)], [(128, 1), (160, 1, 7), (192, 7, 1)]]
REDUCTION_B: list[list[Layer]] = [[(256, 1), (384, 3)], [(256, 1), (288, 3)], [(256, 1), (288, 3), (320, 3)], ["max"]]
C: list[list[Layer]] = [[(192, 1)], [(192, 1), (224, 1, 3), (256, 3, 1)]]

PAPER = Schedule(
    epochs=40,
    batch_size=256,
    lr=5e-4,
    loss="focal",
    rate=lambda done, epochs: 1 if done < 20 else 0.4,
)


@register("inception-fsca", PAPER, size=7)
class InceptionFSCA(PatchNetwork):
    """The bile-duct paper's patch classifier, with Fourier channel attention."""

    takes_float16 = True

    def __init__(
        self,
        bands: int,
        classes: int,
        size: int,
        *,
        width: float = 0.25,
        attention: Attention = "fsca",
    ) -> None:
        stem, channels = _chain(bands, STEM, width)
        blocks: list[nn.Module] = [stem]
        for widening, block, scale in ((MIXED, A, 0.17), (REDUCTION_A, B, 0.1), (REDUCTION_B, C, 0.2)):
            wider = _branches(channels, widening, width)
            channels = wider.channels
            blocks += [wider, Residual(_branches(channels, block, width), channels, scale)]
            blocks.append(channel_attention(attention, channels, size))
        super().__init__(size, Standardize(bands), [], [*blocks, Mean(), nn.Linear(channels, classes)])


def _chain(channels: int, layers: list[Layer], width: float) -> tuple[nn.Sequential, int]:
    chain = nn.Sequential()
    for layer in layers:
        if isinstance(layer, str):
            chain.append(nn.MaxPool2d(3, 1, 1) if layer == "max" else nn.AvgPool2d(3, 1, 1, count_include_pad=False))
        else:
            inputs, channels = channels, max(1, round(layer[0] * width))
            chain.append(ConvUnit(inputs, channels, (layer[1], layer[-1])))
    return chain, channels


def _branches(channels: int, branches: list[list[Layer]], width: float) -> Branches:
    chains, widths = zip(*(_chain(channels, layers, width) for layers in branches), strict=True)
    return Branches(chains, sum(widths))
