"""Varying the training samples. Flips, turns and crops cost nothing, since the pool cuts samples by indexing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hsitool.errors import UsageError, check_choice

AUGMENTATIONS = ("flips", "turns", "crops", "colour")
CONTRAST, BRIGHTNESS, TINT = 0.08, 0.12, 0.5  # standard deviations, in z-scores; a band's own is TINT times that


def settle_augmentations(given: str | Sequence[str] | None, target: str, *, dense: bool) -> tuple[str, ...]:
    """By default all that there is, but none for the papers' patch networks."""
    possible = AUGMENTATIONS if target != "center" else AUGMENTATIONS[: 3 if dense else 2]
    if given is None:
        return possible if dense or target != "center" else ()
    names = [
        name.strip().replace("color", "colour") for name in (given.split(",") if isinstance(given, str) else given)
    ]
    for name in names:
        check_choice("--augment", name, (*possible, "none"))
    if "none" in names and len(names) > 1:
        raise UsageError("--augment none stands alone. Leave out either it or the others.")
    return tuple(name for name in possible if name in names)


def recoloured(scores: Tensor) -> Tensor:
    """Each sample with another contrast and brightness, and if it is RGB another tint. A spectrum keeps its shape."""
    noise = torch.randn(2, len(scores), 1, 1, 1, device=scores.device)
    if scores.shape[1] == 3:
        noise = noise + TINT * torch.randn(2, len(scores), 3, 1, 1, device=scores.device)
    return scores * (CONTRAST * noise[0]).exp() + BRIGHTNESS * noise[1]
