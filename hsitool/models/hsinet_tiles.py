"""hsinet's forms for masks and for classes: a thin pyramid, which sees far and does most of its work on small maps."""

import math
from dataclasses import replace
from itertools import pairwise

from torch import Tensor, nn

from hsitool.models.hsinet import DEFAULTS
from hsitool.models.layers import Mean, Skip
from hsitool.models.network import Classifier, Segmenter
from hsitool.models.registry import register
from hsitool.models.stages import enlarge

WIDTHS = (1, 2, 3, 4, 6)  # of each level, over the first's


def _unit(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


def _levels(bands: int, width: int, halvings: int) -> list[nn.Sequential]:
    """The last `halvings` of them halve the map."""
    return [
        nn.Sequential(
            *_unit(inputs, outputs, 1 + (level >= len(WIDTHS) - halvings)),
            Skip(*_unit(outputs, outputs)[:2]),
            nn.ReLU(inplace=True),
        )
        for level, (inputs, outputs) in enumerate(pairwise([bands, *(width * factor for factor in WIDTHS)]))
    ]


@register("hsinet", replace(DEFAULTS, epochs=30, batch_size=8, lr=5e-3, crop=256, balance=0), ("mask",), smallest=33)
class MaskNet(Segmenter):
    """The pyramid gives logits at a quarter of the size, to which each pixel's own spectrum adds its vote."""

    grain, reach = 32, 182

    def __init__(self, bands: int, classes: int, size: int, *, width: int = 16) -> None:
        super().__init__(bands)
        self.down = nn.ModuleList(_levels(bands, width, len(WIDTHS)))
        steps = list(pairwise(width * factor for factor in WIDTHS[:0:-1]))
        self.narrow = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for coarse, fine in steps)
        self.join = nn.ModuleList(nn.Sequential(*_unit(fine, fine)) for _, fine in steps)
        self.classify = nn.Conv2d(steps[-1][1], classes, 1)
        self.spectral = nn.Conv2d(bands, classes, 1)

    def logits(self, x: Tensor) -> Tensor:
        own = self.spectral(x)
        *maps, x = [x := level(x) for level in self.down]
        for narrow, join in zip(self.narrow, self.join, strict=True):
            x = join(enlarge(narrow(x), 2) + maps.pop())
        return enlarge(self.classify(x), 4) + own


@register("hsinet", replace(DEFAULTS, epoch_size=20_000, batch_size=32, lr=5e-3, crop=None, balance=0), ("class",))
class ClassNet(Classifier):
    """The pyramid halves a tile until 4 to 7 pixels are left, or five times."""

    def __init__(self, bands: int, classes: int, size: int, *, width: int = 24) -> None:
        levels = _levels(bands, width, int(math.log2(max(1, size / 4))))
        super().__init__(bands, size, levels, [Mean(), nn.Linear(width * WIDTHS[-1], classes)])
