"""U-Net and UNet++: five levels, where the way up is joined with what was found at that level before."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from hsitool.models.network import Segmenter
from hsitool.models.registry import register
from hsitool.models.stages import SCHEDULE, TILE, enlarge, stage

LEVELS = 5
GRAIN = 2 ** (LEVELS - 1)
SMALLEST = GRAIN + 1  # BatchNorm needs more than one pixel at the lowest level
# Two convolutions a level on the way down, two on the way up, and a pixel's place in the grain.
REACH = 2 * (2 * GRAIN - 1) + 2 * (GRAIN - 1) + GRAIN - 1


class Descent(nn.ModuleList):
    """Two convolutions at each level, with max-pools between. It gives every level's map."""

    def __init__(self, bands: int, widths: list[int], bias: bool) -> None:
        super().__init__(stage(inputs, outputs, outputs, bias=bias) for inputs, outputs in pairwise([bands, *widths]))

    def forward(self, x: Tensor) -> list[Tensor]:
        maps: list[Tensor] = []
        for level in self:
            maps.append(level(functional.max_pool2d(maps[-1], 2) if maps else x))
        return maps


@register("unet", SCHEDULE, ("mask",), size=TILE, smallest=SMALLEST)
class UNet(Segmenter):
    """An encoder and a decoder, joined at each level."""

    grain, reach = GRAIN, REACH

    def __init__(self, bands: int, classes: int, size: int, *, width: int = 64) -> None:
        super().__init__(bands)
        widths = [width * 2**level for level in range(LEVELS)]
        self.down = Descent(bands, widths, bias=False)
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * own, own, 2, stride=2) for own in widths[:-1])
        self.join = nn.ModuleList(stage(2 * own, own, own, bias=False) for own in widths[:-1])
        self.classify = nn.Conv2d(width, classes, 1)

    def logits(self, x: Tensor) -> Tensor:
        *maps, x = self.down(x)
        for up, join in zip(reversed(self.up), reversed(self.join), strict=True):
            x = join(torch.cat([maps.pop(), up(x)], 1))
        return self.classify(x)


@register("unet++", SCHEDULE, ("mask",), size=TILE, smallest=SMALLEST)
class NestedUNet(Segmenter):
    """U-Nets of every depth, nested and densely joined."""

    grain, reach = GRAIN, REACH + GRAIN - 1  # bilinear enlarging sees one pixel further at each level

    def __init__(self, bands: int, classes: int, size: int, *, width: int = 32) -> None:
        super().__init__(bands)
        widths = [width * 2**level for level in range(LEVELS)]
        self.down = Descent(bands, widths, bias=True)
        # A node takes all those before it in its row, and one of twice the width from the row below.
        self.nodes = nn.ModuleDict(
            {
                f"{level}_{column}": stage((column + 2) * own, own, own)
                for level, own in enumerate(widths)
                for column in range(1, LEVELS - level)
            }
        )
        self.classify = nn.Conv2d(width, classes, 1)

    def logits(self, x: Tensor) -> Tensor:
        below: list[Tensor] = []
        for level, first in reversed(list(enumerate(self.down(x)))):
            row = [first]
            for coarse in below:
                row.append(self.nodes[f"{level}_{len(row)}"](torch.cat([*row, enlarge(coarse, 2)], 1)))
            below = row
        return self.classify(below[-1])
