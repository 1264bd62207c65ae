"""Fitting a linear head on frozen features, which need then be computed only once."""

from collections.abc import Iterable

import torch
from torch import Tensor

from hsitool.learning.losses import Loss
from hsitool.models.network import Classifier

PENALTY = 100.0  # on the squared weights, against the summed loss


def fit_head(network: Classifier, batches: Iterable[tuple[Tensor, Tensor]], criterion: Loss) -> float:
    """From encoded tiles and their targets. The head must begin by averaging the map. It returns the loss."""

    @torch.no_grad()
    def averaged(x: Tensor) -> Tensor:
        return network.features(x).mean((2, 3), keepdim=True)

    network.eval()
    features, targets = map(torch.cat, zip(*((averaged(x), targets) for x, targets in batches), strict=True))
    head = network.head.train()
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def penalised() -> Tensor:
        optimizer.zero_grad()
        squares = sum(weight.square().sum() for weight in head.parameters() if weight.ndim > 1)
        loss = criterion([head(features)], targets) + PENALTY * squares / len(features)
        loss.backward()
        return loss.detach()

    optimizer.step(penalised)
    torch.optim.swa_utils.update_bn([features], head)
    return criterion([head.eval()(features)], targets).item()
