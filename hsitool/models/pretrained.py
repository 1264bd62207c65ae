"""A linear classifier on a vision model that was trained elsewhere."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from hsitool.models import backbones
from hsitool.models.layers import Mean
from hsitool.models.network import Classifier
from hsitool.models.registry import Schedule, cosine, register
from hsitool.models.scaling import Standardize

MEAN, SPREAD = 0.45, 0.225  # of an everyday photo's values, where white is 1
BACKBONE_RATE = 0.01


@register("pretrained", Schedule(epochs=10, batch_size=32, lr=1e-3, rate=cosine), ("class",))
class Pretrained(Classifier):
    """A Hugging Face vision backbone, frozen or fine-tuned, for studies with few pictures."""

    is_replayable = False  # some backbones, such as BEiT, make indices on the host

    def __init__(
        self,
        bands: int,
        classes: int,
        size: int,
        blueprint: dict[str, Any] | None = None,
        *,
        backbone: str = "facebook/dinov2-small",
        tune: bool = False,
        side: int = 0,
    ) -> None:
        if blueprint:
            body = backbones.rebuild(backbone, blueprint)
        else:
            body, blueprint = backbones.fetch(backbone, size, side)
        linear = nn.Linear(blueprint["channels"], classes)
        for weight in linear.parameters():  # a random head would take many steps to undo, and mislead the backbone
            nn.init.zeros_(weight)
        head = [Mean(), nn.BatchNorm1d(linear.in_features, affine=False), linear]
        super().__init__(bands, size, [_mix(bands, blueprint), body.requires_grad_(tune)], head)
        self.scale, self.blueprint, self._tune = PhotoScale(bands), blueprint, tune

    @staticmethod
    def files(options: dict[str, Any]) -> list[Path]:
        return [folder] if (folder := Path(options["backbone"]).expanduser()).is_dir() else []

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.features.train(mode and self._tune)
        return self

    def parameter_groups(self) -> list[tuple[Iterable[nn.Parameter], float]]:
        mix, body = (list(part.parameters()) for part in self.features)
        return [([*mix, *self.head.parameters()], 1.0), *[(body, BACKBONE_RATE)] * self._tune]


class PhotoScale(Standardize):
    """Grey or RGB keeps its brightness and colour, as z-scores among everyday photos. Other bands get their own."""

    def fit(self, spectra: Tensor) -> None:
        super().fit(spectra)
        if spectra.shape[1] not in (1, 3):
            return
        low, high = spectra.flatten()[: 1 << 24].nanquantile(spectra.new_tensor([self.TAIL, 1 - self.TAIL])).tolist()
        if low >= -0.05 * high and (0.125 <= high <= 1.5 or high >= 32):
            white = 1 if high <= 1.5 else 2 ** max(8, math.ceil(math.log2(high))) - 1
            self.mean.fill_(MEAN * white)
            self.gain.fill_(1 / (SPREAD * white))


def _mix(bands: int, blueprint: dict[str, Any]) -> nn.Module:
    """From z-scores to what the backbone expects.

    Grey and RGB are settled. Other bands start as the means of their thirds, with the last as red, and are learnt.
    """
    mix, is_photo = nn.Conv2d(bands, 3, 1).requires_grad_(False), bands in (1, 3)
    shares = functional.adaptive_avg_pool1d(torch.eye(bands), 3).T
    if blueprint["is_bgr"] == is_photo:
        shares = shares.flip(0)
    mean, std = torch.tensor(blueprint["mean"]), torch.tensor(blueprint["std"])
    mix.load_state_dict({"weight": (shares * SPREAD / std[:, None])[..., None, None], "bias": (MEAN - mean) / std})
    return mix.requires_grad_(not is_photo)
