"""Layers that more than one network can use."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn


class Standardize(nn.Module):
    """Z-scores of each band of (n, band, y, x), by the training pixels. An invalid value becomes the mean."""

    mean: Tensor
    gain: Tensor

    # A nearly dead blank pixel gives huge values, which must not swamp the statistics or their neighbours.
    TAIL = 0.001
    LIMIT = 20.0

    def __init__(self, bands: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(bands, 1, 1))
        self.register_buffer("gain", torch.ones(bands, 1, 1))

    def fit(self, spectra: Tensor) -> None:
        """A band that is dead or constant in training gets no gain, so it is ignored from then on."""
        for band, values in enumerate(spectra.T.double()):
            values = values[~values.isnan()]
            if len(values) > 1:
                values = values.clamp(*values.quantile(values.new_tensor([self.TAIL, 1 - self.TAIL])))
            spread = values.std() if len(values) > 1 else 0
            self.mean[band] = values.mean().nan_to_num()
            self.gain[band] = 1 / spread if spread > 1e-6 * abs(self.mean[band].item()) else 0

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean).mul_(self.gain).nan_to_num_().clamp_(-self.LIMIT, self.LIMIT)


class ConvUnit(nn.Sequential):
    """A convolution that keeps the size, BatchNorm and ReLU."""

    def __init__(self, inputs: int, outputs: int, kernel: tuple[int, int]) -> None:
        padding = kernel[0] // 2, kernel[1] // 2
        super().__init__(
            nn.Conv2d(inputs, outputs, kernel, padding=padding, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
        )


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
