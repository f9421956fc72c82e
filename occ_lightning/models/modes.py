"""Switches the submodules of a network between training and evaluation mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@contextmanager
def use_eval_mode(network: nn.Module, layer_types: Any = nn.Module) -> Iterator[None]:
    """Put the layers of `layer_types` in evaluation mode, and restore their modes on exit."""
    layers = [x for x in network.modules() if x.training and isinstance(x, layer_types)]
    for layer in layers:
        layer.training = False
    try:
        yield
    finally:
        for layer in layers:
            layer.training = True


def train_unless_frozen(network: nn.Module) -> list[nn.Module]:
    """Set training mode except on fully frozen submodules, and return those submodules."""
    requires_grad = [parameter.requires_grad for parameter in network.parameters()]
    if requires_grad and not any(requires_grad):
        return [network]
    network.training = True
    return [frozen for child in network.children() for frozen in train_unless_frozen(child)]
