"""hsinet: two small experts whose logits are added.

The spectral expert classifies each pixel alone, and its logits are then smoothed up to the edges that it sees. It
cannot learn a region by heart, so it holds on new images. The spatial expert is a few dilated convolutions, for
texture. Each has its own loss, so that neither leans on the other.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hsitool.models.layers import Standardize
from hsitool.models.registry import Network, Schedule, register

SMOOTHING_STEPS = (1, 2, 4, 8, 1)
DILATIONS = (1, 2, 4)
GUIDE_CHANNELS = 8


def _rise_and_fall(done: float, epochs: int) -> float:
    return min(done / epochs / 0.1, (1 - done / epochs) / 0.9)


DEFAULTS = Schedule(
    epochs=20,
    epoch_size=120,
    batch_size=3,
    lr=1e-2,
    loss="cross-entropy",
    rate=_rise_and_fall,
    betas=(0.9, 0.99),
    weight_decay=0.01,
    keep_best=False,
    crop=48,
    balance=0.5,
    label_smoothing=0.1,
)


@register("hsinet", DEFAULTS)
class HsiNet(Network):
    """The default: a fully convolutional spectral-spatial network."""

    dense = True
    reach = sum(SMOOTHING_STEPS)

    def __init__(self, bands: int, classes: int, size: int, *, width: int = 96) -> None:
        super().__init__()
        self.scale = ShapeAndBrightness(bands)
        self.encode = nn.Sequential(nn.Conv2d(bands + 1, width, 1), nn.GELU(), nn.Conv2d(width, width, 1), nn.GELU())
        self.shares = [classes, GUIDE_CHANNELS, texture := max(1, width // 3)]
        self.heads = nn.Conv2d(width, sum(self.shares), 1)
        self.sharpness = nn.Parameter(torch.full((len(SMOOTHING_STEPS),), -1.0))
        self.confidence = nn.Parameter(torch.zeros(()))
        self.activate = nn.Sequential(nn.BatchNorm2d(texture), nn.ReLU(inplace=True))
        self.spatial = nn.ModuleList(PartialBlock(texture, dilation) for dilation in DILATIONS)
        self.classify = nn.Conv2d(texture, classes, 1)

    def fit(self, spectra: Tensor) -> None:
        self.scale.fit(spectra)

    def _per_pixel(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """(row, x, band) to the heads and validity, likewise. With rows as the batch, torch takes its fast 1×1 path."""
        features, valid = self.scale(rows.contiguous())
        return self.heads(self.encode(features[:, None].permute(0, 3, 1, 2))).permute(0, 2, 3, 1)[:, 0], valid

    def supervised(self, x: Tensor) -> list[Tensor]:
        rows = x.permute(0, 2, 3, 1).flatten(0, 1)
        # A few rows at a time stay in a CPU's cache.
        pieces = rows.split(16) if x.is_cpu and not self.training else [rows]
        heads, valid = (
            torch.cat(parts).unflatten(0, (len(x), -1)) for parts in zip(*map(self._per_pixel, pieces), strict=True)
        )
        alone, guide, texture = (part.permute(0, 3, 1, 2) for part in heads.split(self.shares, 3))
        valid = valid.view(len(x), 1, *x.shape[2:])
        smoothed = alone = alone.float().contiguous()
        guide = guide.float().contiguous()
        for step, sharpness in zip(SMOOTHING_STEPS, self.sharpness.exp(), strict=True):
            for axis in (2, 3):
                smoothed = smooth(smoothed, guide, valid, sharpness, axis, step)
        texture = self.activate(texture.contiguous(memory_format=torch.channels_last))
        for block in self.spatial:
            texture = block(texture, valid)
        return [alone, smoothed * self.confidence.exp(), self.classify(texture)]

    def forward(self, x: Tensor) -> Tensor:
        _, spectral, spatial = self.supervised(x)
        return spectral + spatial


class PartialBlock(nn.Module):
    """A residual dilated 3×3 convolution over the valid pixels alone, scaled up for the others.

    Training hides the pixels of other parts. Unscaled, the network would learn those holes, which no real image has.
    """

    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=dilation, dilation=dilation, bias=False)
        self.norm, self.step = nn.BatchNorm2d(channels), dilation

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        count = functional.pad(valid, (self.step,) * 4)
        for axis in (2, 3):
            before, middle, after = count.unfold(axis, valid.shape[axis], self.step).transpose(axis, -1).unbind(-1)
            count = before + middle + after
        change = self.conv(x * valid.to(x.dtype)).mul_(9 / count.clamp(min=1))
        return x + self.norm(change).relu_()


def smooth(logits: Tensor, guide: Tensor, valid: Tensor, sharpness: Tensor, axis: int, step: int) -> Tensor:
    """Average each pixel with the two that lie `step` away along `axis`, as far as they are valid and like it."""
    if (pairs := logits.shape[axis] - step) <= 0:
        return logits

    def change(x: Tensor) -> Tensor:
        return x.narrow(axis, step, pairs) - x.narrow(axis, 0, pairs)

    # The floor keeps the exponential from giving denormal numbers, which are a hundred times slower.
    weight = (change(guide).square().sum(1, keepdim=True) * -sharpness).clamp(min=-20).exp()
    weight = weight * valid.narrow(axis, step, pairs) * valid.narrow(axis, 0, pairs)
    pull = weight * change(logits)
    first, second = ((0, 0) * (3 - axis) + sides for sides in ((0, step), (step, 0)))
    pad = functional.pad
    return logits + (pad(pull, first) - pad(pull, second)) / (1 + pad(weight, first) + pad(weight, second))


class ShapeAndBrightness(nn.Module):
    """Each spectrum divided by its brightness, and the log of that brightness as one more channel, all as z-scores."""

    typical: Tensor

    def __init__(self, bands: int) -> None:
        super().__init__()
        self.register_buffer("typical", torch.ones(bands))
        self.standardize = Standardize(bands + 1)

    def fit(self, spectra: Tensor) -> None:
        size = spectra.abs()
        self.typical[:] = size.minimum(size.nanquantile(0.999, 0)).nanmean(0).nan_to_num()
        self.standardize.fit(self._split(spectra)[0])

    def _split(self, spectra: Tensor) -> tuple[Tensor, Tensor]:
        # Relative to the typical spectrum over the same bands, so that a missing band does not darken a pixel.
        expected = (spectra * 0).add_(self.typical).nan_to_num_().sum(-1, keepdim=True)
        brightness = (spectra * self.typical.sign()).abs_().nan_to_num_().sum(-1, keepdim=True) / expected + 0.01
        return torch.cat([spectra / brightness, brightness.log()], -1), (expected > 0).float()

    def forward(self, spectra: Tensor) -> tuple[Tensor, Tensor]:
        """From (..., band): the features, and 1 for each pixel that has a valid band."""
        features, valid = self._split(spectra)
        return self.standardize(features[..., None, None])[..., 0, 0], valid
