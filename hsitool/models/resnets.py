"""SR-CAGnet, and the ResNet-32 from which it was made."""

from typing import Literal

from torch import Tensor, nn
from torch.nn import functional

from hsitool.models.layers import ConvUnit, Mean, SqueezeExcite
from hsitool.models.network import Classifier
from hsitool.models.registry import Schedule, cosine, register
from hsitool.models.sparse_layers import TileConv

PAPER = Schedule(epochs=40, epoch_size=12_800, batch_size=128, lr=1e-3, rate=cosine)  # 4,000 steps


class Block(nn.Module):
    """Two convolutions. One that widens also halves the size, and its shortcut skips pixels and adds zeros."""

    def __init__(self, inputs: int, outputs: int, *, excite: bool) -> None:
        super().__init__()
        self.added = outputs - inputs
        self.branch = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False) if self.added else TileConv(inputs, outputs, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            TileConv(outputs, outputs, bias=False),
            nn.BatchNorm2d(outputs),
            SqueezeExcite(outputs) if excite else nn.Identity(),
        )

    def forward(self, x: Tensor) -> Tensor:
        shortcut = functional.pad(x[..., ::2, ::2], (0, 0, 0, 0, 0, self.added)) if self.added else x
        return self.branch(x).add_(shortcut).relu_()


class _ResNet(Classifier):
    """A stem, and three stages of `depth` blocks, each stage twice as wide as the last."""

    def __init__(self, bands: int, classes: int, size: int, *, stem: int, width: int, depth: int, excite: bool) -> None:
        features: list[nn.Module] = [ConvUnit(bands, width, (stem, stem))]
        for outputs in [width << stage for stage in range(3) for _ in range(depth)]:
            features.append(Block(width, outputs, excite=excite))
            width = outputs
        super().__init__(bands, size, features, [Mean(), nn.Linear(width, classes)])


@register("sr-cagnet", PAPER, ("class",), size=224, smallest=4)
class SRCAGnet(_ResNet):
    """Nine wide residual blocks with squeeze-and-excitation, for gastroscopy photos."""

    def __init__(self, bands: int, classes: int, size: int, *, attention: Literal["se", "none"] = "se") -> None:
        super().__init__(bands, classes, size, stem=5, width=32, depth=3, excite=attention == "se")


@register("resnet32", PAPER, ("class",), size=224, smallest=4)
class ResNet32(_ResNet):
    """Fifteen narrow residual blocks, as first made for CIFAR-10."""

    def __init__(self, bands: int, classes: int, size: int) -> None:
        super().__init__(bands, classes, size, stem=3, width=16, depth=5, excite=False)
