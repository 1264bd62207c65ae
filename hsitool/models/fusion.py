"""Rewrite a trained patch network so that it gives the same answers with less work."""

import copy

from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from hsitool.models.layers import ConvUnit, Residual


def fuse(network: nn.Module) -> nn.Module:
    """A copy of a network that is in eval mode, for inference only."""
    return _rewrite(copy.deepcopy(network).requires_grad_(False))


def _rewrite(module: nn.Module) -> nn.Module:
    if isinstance(module, ConvUnit):
        conv, norm, relu = module
        assert isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
        return nn.Sequential(fuse_conv_bn_eval(conv, norm), relu)
    if isinstance(module, nn.MaxPool2d) and (module.kernel_size, module.stride, module.padding) == (3, 1, 1):
        return _MaxOfNeighbours()
    for name, child in module.named_children():
        setattr(module, name, _rewrite(child))
    return _ResidualInPlace(module) if isinstance(module, Residual) else module


class _ResidualInPlace(nn.Module):
    def __init__(self, block: Residual) -> None:
        super().__init__()
        self.branches, self.project = block.branches, block.project
        for parameter in self.project.parameters():
            parameter.mul_(block.scale)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(self.branches(x)).add_(x).relu_()


class _MaxOfNeighbours(nn.Module):
    """A 3×3 max-pool at stride 1, an axis at a time. torch's own also finds where each maximum lies."""

    def forward(self, x: Tensor) -> Tensor:
        for axis in (2, 3):
            pairs, out = x.shape[axis] - 1, x.clone()
            out.narrow(axis, 0, pairs).clamp_(min=x.narrow(axis, 1, pairs))
            out.narrow(axis, 1, pairs).clamp_(min=x.narrow(axis, 0, pairs))
            x = out
        return x
