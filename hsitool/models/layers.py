"""Layers that more than one network can use."""

import math
from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor, nn

Attention = Literal["fsca", "se", "none"]


class ConvUnit(nn.Sequential):
    """A convolution that keeps the size, BatchNorm and ReLU."""

    def __init__(self, inputs: int, outputs: int, kernel: tuple[int, int]) -> None:
        padding = kernel[0] // 2, kernel[1] // 2
        super().__init__(
            nn.Conv2d(inputs, outputs, kernel, padding=padding, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
        )


class Mean(nn.Module):
    """Global average pooling."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


class FullyConnected(nn.Sequential):
    """AlexNet's and VGG's head: a map averaged to side×side, two hidden layers with dropout, and the logits."""

    def __init__(self, channels: int, side: int, classes: int) -> None:
        super().__init__(nn.AdaptiveAvgPool2d(side), nn.Flatten())
        for inputs in (channels * side**2, 4096):
            self.extend([nn.Linear(inputs, 4096), nn.ReLU(inplace=True), nn.Dropout()])
        self.append(nn.Linear(4096, classes))


class Dense(nn.ModuleList):
    """Each layer takes all the channels before it, and adds its own."""

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = torch.cat([x, layer(x)], 1)
        return x


class Skip(nn.Sequential):
    """Layers whose output is added to their input."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).add_(x)


class Branches(nn.ModuleList):
    """Parallel branches, joined along the channels."""

    def __init__(self, branches: Iterable[nn.Sequential], channels: int) -> None:
        super().__init__(branches)
        self.channels = channels

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], 1)


class Residual(nn.Module):
    """Project the branches back to the input's width, scale, add and ReLU, as in Inception-ResNet."""

    def __init__(self, branches: Branches, channels: int, scale: float) -> None:
        super().__init__()
        self.branches, self.project, self.scale = branches, nn.Conv2d(branches.channels, channels, 1), scale

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(x, self.project(self.branches(x)), alpha=self.scale).relu_()


class SqueezeExcite(nn.Module):
    """Channel attention from each channel's mean."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(1, channels // 16)
        self.excite = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.excite(x.mean((2, 3)))[..., None, None]


class FSCA(nn.Module):
    """Frequency-selecting channel attention, from `size` Fourier magnitudes of each size×size channel map.

    The frequencies form a V in the centred spectrum: from one top corner down to the mean and up to the other.
    """

    basis: Tensor

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        across = torch.arange(size, dtype=torch.float64) - size // 2
        y, x = torch.cartesian_prod(torch.arange(size), torch.arange(size)).T
        angle = 2 * math.pi * (-across.abs()[:, None] * y + across[:, None] * x) / size
        # One product gives the real and imaginary parts of just these frequencies.
        self.register_buffer("basis", torch.cat([angle.cos(), angle.sin()]).float() / size**2, persistent=False)
        hidden = max(1, channels // 16)
        self.excite = nn.Sequential(nn.Linear(size * channels, hidden), nn.Linear(hidden, channels), nn.Sigmoid())

    def magnitudes(self, x: Tensor) -> Tensor:
        """(n, frequency, channel). The small constant keeps the gradient finite at zero."""
        real, imaginary = (self.basis.expand(len(x), -1, -1) @ x.flatten(2).mT).chunk(2, 1)
        return (real * real + imaginary * imaginary + 1e-12).sqrt()

    def forward(self, x: Tensor) -> Tensor:
        return x * self.excite(self.magnitudes(x).flatten(1))[..., None, None]


def channel_attention(kind: Attention, channels: int, size: int) -> nn.Module:
    return FSCA(channels, size) if kind == "fsca" else SqueezeExcite(channels) if kind == "se" else nn.Identity()
