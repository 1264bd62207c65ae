"""The loss, over logits (n, class) or (n, class, y, x)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from hsitool.learning.tiles import CONTEXT
from hsitool.models.registry import Schedule

LOSSES = ("focal", "cross-entropy")
FOCAL_ALPHA = 0.6
SPREAD_RADIUS, SPREAD_SIGMA, SPREAD_WEIGHT = 3, 1.0, 0.1


class Loss:
    """Cross-entropy, or focal loss with γ = 1 and, for two classes, α on the higher id.

    A dense network also learns from the unlabelled pixels of its training patches: each should be of one of the
    classes that are labelled near it. That makes the most of sparse labels, and changes little where they are dense.
    Its first output learns from the labelled pixels alone.
    """

    def __init__(self, schedule: Schedule, counts: Sequence[int], device: torch.device) -> None:
        self._focal, self._smoothing, balance = schedule.loss == "focal", schedule.label_smoothing, schedule.balance
        pixels = torch.tensor(counts, dtype=torch.float64)
        weights = pixels**-balance / (pixels ** (1 - balance)).sum() * pixels.sum()
        if self._focal and len(counts) == 2:
            weights = torch.tensor([1 - FOCAL_ALPHA, FOCAL_ALPHA])
        self._weights = weights.float().to(device)[:, None, None]
        self._classes = torch.arange(len(counts), device=device)[:, None, None]
        bell = (-((torch.arange(-SPREAD_RADIUS, SPREAD_RADIUS + 1) / SPREAD_SIGMA) ** 2) / 2).exp()
        self._kernel = (bell[:, None] * bell).repeat(len(counts), 1, 1, 1).to(device)

    def _aims(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """The classes that each pixel may have, and how much it counts: in the first output, and in the others."""
        is_dense = codes.ndim == 3
        codes = codes[:, None] if is_dense else codes[:, None, None, None]
        allowed = (codes == self._classes).float()
        share = (codes >= 0).float()
        if is_dense:
            nearby = functional.conv2d(allowed, self._kernel, padding=SPREAD_RADIUS, groups=len(self._kernel))
            mass = nearby.sum(1, keepdim=True)
            allowed = torch.where(codes == CONTEXT, nearby / (mass + 1e-9), allowed)
            share = torch.where(codes == CONTEXT, SPREAD_WEIGHT * mass / (mass + 0.1), share)
        return allowed, torch.stack([(codes >= 0).float(), share])

    def totals(self, codes: Tensor) -> Tensor:
        """What a batch's two kinds of mean divide by. The first is the number of its labelled pixels."""
        return self._aims(codes)[1].sum((1, 2, 3, 4)).clamp(min=1)

    def __call__(self, outputs: Sequence[Tensor], codes: Tensor, totals: Tensor | None = None) -> Tensor:
        """The sum of each output's mean loss, or with the `totals` of a larger batch, this piece's part of that.

        `codes` are the pool's, (n) or (n, y, x).
        """
        allowed, shares = self._aims(codes)
        totals = shares.sum((1, 2, 3, 4)).clamp(min=1) if totals is None else totals
        first, later = shares * (allowed * self._weights).sum(1, keepdim=True) / totals.view(2, 1, 1, 1, 1)
        weight = torch.stack([first, *[later] * (len(outputs) - 1)])
        logits = torch.stack([output.float().view_as(allowed) for output in outputs])
        log_p = logits.log_softmax(2)
        # The floors keep gradients from becoming denormal numbers, which are slow.
        p = (log_p.clamp(min=-50).exp() * allowed).sum(2, keepdim=True) + 1e-30
        loss = -p.log() * (1 - p if self._focal else 1)
        return (loss.lerp(-log_p.mean(2, keepdim=True), self._smoothing) * weight).sum()
