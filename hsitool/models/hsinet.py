"""hsinet: two small experts, each with its own loss, so that neither leans on the other.

The spectral expert classifies each pixel alone, and its logits are then smoothed up to the edges of a learnt guide.
It cannot learn a region by heart, so it holds on new images. The spatial expert is a few dilated convolutions, for
texture. It can be sure and wrong on a new image, so it adds only a bounded vote.
"""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from hsitool.models.network import Network
from hsitool.models.registry import Schedule, register
from hsitool.models.scaling import ShapeAndBrightness

SMOOTHING_STEPS = (1, 2, 4, 1, 2)
DILATIONS = (1, 2, 4)
GUIDE_CHANNELS = 8
BAND_BLUR = 0.005  # of the spectrum's length
NOISE_VARIANCE = 1.0  # in z-scores
VOTE = 3.0  # the most that the spatial expert adds to a logit


def _rise_and_fall(done: float, epochs: int) -> float:
    return min(done / epochs / 0.1, (1 - done / epochs) / 0.9)


DEFAULTS = Schedule(
    epochs=20,
    epoch_size=240,
    batch_size=6,
    lr=1e-2,
    loss="cross-entropy",
    rate=_rise_and_fall,
    betas=(0.9, 0.99),
    weight_decay=0.01,
    keep_best=False,
    crop=32,
    balance=0.25,
    label_smoothing=0.1,
)


@register("hsinet", DEFAULTS)
class HsiNet(Network):
    """The default: a fully convolutional spectral-spatial network."""

    dense = True
    reach = max(sum(DILATIONS), sum(SMOOTHING_STEPS))
    whitening: Tensor
    scale: ShapeAndBrightness

    def __init__(self, bands: int, classes: int, size: int, *, width: int = 96) -> None:
        super().__init__()
        self.scale = ShapeAndBrightness(bands)
        self.register_buffer("whitening", torch.eye(bands + 1))
        texture = max(1, width // 3)
        self.spectral = _perceptron(bands + 1, width, classes)
        self.context = _perceptron(bands + 1, 2 * texture, GUIDE_CHANNELS + texture)
        self.sharpness = nn.Parameter(torch.full((len(SMOOTHING_STEPS),), -1.0))
        self.confidence = nn.Parameter(torch.zeros(()))
        self.activate = nn.Sequential(nn.BatchNorm2d(texture), nn.ReLU(inplace=True))
        self.blocks = nn.ModuleList(PartialBlock(texture, dilation) for dilation in DILATIONS)
        self.classify = nn.Conv2d(texture, classes, 1)
        self.classify_early = nn.Conv2d(texture, classes, 1)  # in training, keeps the features telling on their own

    def fit(self, spectra: Tensor) -> None:
        self.scale.fit(spectra)
        self.whitening[:] = soft_whitening(self.scale(spectra)[0], self.scale.standardize.gain.flatten())

    def encode(self, x: Tensor) -> Tensor:
        return x  # it must see which values are invalid

    def accelerated(self) -> Self:
        return self

    def _per_pixel(self, rows: Tensor, weights: list[Tensor]) -> list[Tensor]:
        """(row, x, band) to validity and both perceptrons' outputs, likewise. `weights` replace their first layers'."""
        features, valid = self.scale(rows.contiguous())
        features = features[:, None].permute(0, 3, 1, 2)  # with rows as the batch, torch takes its fast 1×1 path
        outputs = [valid]
        for layers, weight in zip((self.spectral, self.context), weights, strict=True):
            hidden = functional.conv2d(features, weight[..., None, None], layers.get_parameter("0.bias"))
            outputs.append(layers[1:](hidden).permute(0, 2, 3, 1)[:, 0])
        return outputs

    def _encode(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Validity, the spectral logits, the guide to edges and the texture features, each as (n, channel, y, x)."""
        rows = x.permute(0, 2, 3, 1).flatten(0, 1)
        # A few rows at a time stay in a CPU's cache.
        pieces = rows.split(16) if x.is_cpu and not self.training else [rows]
        # Whitening the first layers' weights is cheaper than whitening the pixels.
        weights = [net.get_parameter("0.weight").flatten(1) @ self.whitening.T for net in (self.spectral, self.context)]
        valid, spectral, context = (
            torch.cat(parts).unflatten(0, (len(x), -1)).permute(0, 3, 1, 2)
            for parts in zip(*(self._per_pixel(piece, weights) for piece in pieces), strict=True)
        )
        texture = self.activate(context[:, GUIDE_CHANNELS:].contiguous(memory_format=torch.channels_last))
        return valid, spectral, context[:, :GUIDE_CHANNELS], texture

    def _smoothed(self, logits: Tensor, guide: Tensor, valid: Tensor) -> Tensor:
        logits, guide = logits.float().contiguous(), guide.float().contiguous()
        for step, sharpness in zip(SMOOTHING_STEPS, self.sharpness.exp(), strict=True):
            for axis in (2, 3):
                logits = smooth(logits, guide, valid, sharpness, axis, step)
        return logits

    def _spatial(self, texture: Tensor, valid: Tensor) -> Tensor:
        for block in self.blocks:
            texture = block(texture, valid)
        return self.classify(texture)

    def supervised(self, x: Tensor) -> list[Tensor]:
        valid, spectral, guide, texture = self._encode(x)
        # Trained through the smoothing, the spectral expert would learn the regions' mean spectra by heart.
        smoothed = self._smoothed(spectral.detach(), guide, valid) * self.confidence.exp()
        return [spectral, smoothed, self.classify_early(texture), self._spatial(texture, valid)]

    def forward(self, x: Tensor) -> Tensor:
        valid, spectral, guide, texture = self._encode(x)
        return self._smoothed(spectral, guide, valid) + VOTE * self._spatial(texture, valid).contiguous().softmax(1)


def _perceptron(inputs: int, width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, width, 1), nn.GELU(), nn.Conv2d(width, width, 1), nn.GELU(), nn.Conv2d(width, outputs, 1)
    )


def soft_whitening(scores: Tensor, gain: Tensor) -> Tensor:
    """A matrix that blurs (n, channel) z-scores along the bands, and then decorrelates all but their faintest noise.

    The last channel is no band. `gain` is what made z-scores of the channels.
    """
    bands = torch.arange(len(gain) - 1.0)
    blur = (-((bands[:, None] - bands) / (BAND_BLUR * len(bands))).square() / 2).exp()
    matrix = (torch.block_diag(blur, torch.ones(1, 1)) * (1 / gain).nan_to_num(posinf=0)[:, None]).double()
    matrix = (matrix / (scores.double() @ matrix).square().mean(0).sqrt()).nan_to_num(0, 0)
    blurred = scores.double() @ matrix
    variances, directions = torch.linalg.eigh(blurred.T @ blurred / len(blurred))
    return matrix @ directions / (variances + NOISE_VARIANCE).sqrt()


class PartialBlock(nn.Module):
    """A residual dilated 3×3 convolution over the valid pixels alone, scaled up for the others.

    Training hides the pixels of other parts. Unscaled, the network would learn those holes, which no real image has.
    """

    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=dilation, dilation=dilation, bias=False)
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        step = self.conv.dilation[0]
        count = functional.pad(valid, (step,) * 4)
        for axis in (2, 3):
            before, middle, after = count.unfold(axis, valid.shape[axis], step).transpose(axis, -1).unbind(-1)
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
