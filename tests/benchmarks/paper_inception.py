"""Inception-FSCA at quarter width on 7×7 patches, layer by layer as its paper draws it. Frozen."""

import torch
from torch import nn


def conv(inputs, outputs, kernel):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, padding="same", bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


def chain(inputs, *layers):
    widths = [inputs, *(width for width, _ in layers)]
    return nn.Sequential(*(conv(before, *layer) for before, layer in zip(widths, layers, strict=False)))


class Join(nn.ModuleList):
    def forward(self, x):
        return torch.cat([branch(x) for branch in self], 1)


class Block(nn.Module):
    def __init__(self, branches, joined, channels, scale):
        super().__init__()
        self.join, self.project, self.scale = Join(branches), nn.Conv2d(joined, channels, 1), scale

    def forward(self, x):
        return torch.relu(x + self.scale * self.project(self.join(x)))


class Attention(nn.Module):
    def __init__(self, channels, kind):
        super().__init__()
        self.kind = kind
        if kind != "none":
            self.first = nn.Linear(channels * (7 if kind == "fsca" else 1), channels // 16)
            self.second = nn.Linear(channels // 16, channels)

    def forward(self, x):
        if self.kind == "none":
            return x
        if self.kind == "se":
            hidden = self.first(x.mean((2, 3))).relu()
        else:
            spectrum = torch.fft.fftshift(torch.fft.fft2(x), (2, 3)) / 49
            hidden = self.first(spectrum[..., [0, 1, 2, 3, 2, 1, 0], list(range(7))].abs().mT.flatten(1))
        return x * self.second(hidden).sigmoid()[..., None, None]


class Scale(nn.Module):
    def __init__(self, bands):
        super().__init__()
        self.register_buffer("mean", torch.zeros(bands, 1, 1))
        self.register_buffer("gain", torch.ones(bands, 1, 1))

    def forward(self, x):
        return ((x - self.mean) * self.gain).clamp(-20, 20)


class PaperInception(nn.Sequential):
    def __init__(self, bands, classes, attention):
        pool, average = nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(3, 1, 1, count_include_pad=False)
        super().__init__(
            Scale(bands),
            chain(bands, (8, 3), (8, 3), (16, 3)),
            pool,
            chain(16, (20, 1), (48, 3)),
            pool,
            Join(
                [
                    chain(48, (24, 1)),
                    chain(48, (12, 1), (16, 5)),
                    chain(48, (16, 1), (24, 3), (24, 3)),
                    nn.Sequential(average, conv(48, 16, 1)),
                ]
            ),
            Block([chain(80, (8, 1)), chain(80, (8, 1), (8, 3)), chain(80, (8, 1), (12, 3), (16, 3))], 32, 80, 0.17),
            Attention(80, attention),
            Join([chain(80, (96, 3)), chain(80, (64, 1), (64, 3), (96, 3)), pool]),
            Block([chain(272, (48, 1)), chain(272, (32, 1), (40, (1, 7)), (48, (7, 1)))], 96, 272, 0.1),
            Attention(272, attention),
            Join(
                [
                    chain(272, (64, 1), (96, 3)),
                    chain(272, (64, 1), (72, 3)),
                    chain(272, (64, 1), (72, 3), (80, 3)),
                    pool,
                ]
            ),
            Block([chain(520, (48, 1)), chain(520, (48, 1), (56, (1, 3)), (64, (3, 1)))], 112, 520, 0.2),
            Attention(520, attention),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(520, classes),
        )
