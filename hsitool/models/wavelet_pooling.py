"""The WD module: halving a map by a wavelet transform, whose details are kept."""

from typing import Literal

import pywt
import torch
from torch import Tensor, nn

Wavelet = Literal["haar", "db2", "bior2.2"]


class WaveletTransform(nn.Module):
    """From (n, channel, y, x) to LL and LH + HL + HH, as `pywt.dwt2` gives them in `periodization` mode."""

    taps: Tensor

    def __init__(self, wavelet: Wavelet) -> None:
        super().__init__()
        low, high = torch.tensor(pywt.Wavelet(wavelet).filter_bank[:2], dtype=torch.float64)
        self.register_buffer("taps", torch.stack([low, low + high]).float(), persistent=False)

    def _matrices(self, length: int) -> Tensor:
        half, count, device = (length + 1) // 2, self.taps.shape[1], self.taps.device
        sources = 2 * torch.arange(half, device=device)[:, None] + count // 2 - torch.arange(count, device=device)
        sources = (sources % (2 * half)).clamp(max=length - 1)
        return (self.taps[:, None, :, None] * (sources[..., None] == torch.arange(length, device=device))).sum(2)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        n, channels, height, width = x.shape
        rows = x.permute(0, 2, 3, 1).reshape(n, height, -1)
        low, whole = (
            (across @ (down @ rows).view(n, -1, width, channels)).permute(0, 3, 1, 2)
            for down, across in zip(self._matrices(height), self._matrices(width), strict=True)
        )
        return low, whole - low


class WaveletPooling(nn.Module):
    """conv(ReLU(BN(LL))) + LH + HL + HH: half the size, rounded up, and the same channels."""

    def __init__(self, channels: int, wavelet: Wavelet) -> None:
        super().__init__()
        self.transform = WaveletTransform(wavelet)
        self.refine = nn.Sequential(
            nn.BatchNorm2d(channels), nn.ReLU(inplace=True), nn.Conv2d(channels, channels, 3, padding=1)
        )

    def forward(self, x: Tensor) -> Tensor:
        low, details = self.transform(x)
        return self.refine(low).add_(details)
