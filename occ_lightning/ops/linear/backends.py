"""Selects the back end that implements the primitives of `query.py` for a layer."""

from types import ModuleType

import torch

from occ_lightning.ops.linear import chunked, cpu, cpu_ranking, losses, triton
from occ_lightning.ops.linear.query import Query
from occ_lightning.ops.options import Layer, Options


def select_statistics_backend(layer: Layer, dtype: torch.dtype) -> ModuleType:
    """Return the module with `compute_statistics` and `compute_statistics_gradients`."""
    if cpu.supports_layer(layer, dtype):
        return cpu
    return triton if triton.supports_layer(layer, dtype) else chunked


def select_ranking_backend(layer: Layer, dtype: torch.dtype) -> ModuleType:
    """Return the module with `compute_target_scores`, `count_preceding_classes` and top-k."""
    if cpu.supports_layer(layer, dtype):
        return cpu_ranking
    return triton if triton.supports_layer(layer, dtype) else chunked


def prefers_statistics(layer: Layer, dtype: torch.dtype, options: Options) -> bool:
    """Return whether to build the loss from `RowStatistics` rather than in the loss kernel."""
    if cpu.supports_layer(layer, dtype, options):
        return False
    return bool(options.softcap or options.z_loss_weight) or uses_triton(layer, dtype, options)


def uses_triton(layer: Layer, dtype: torch.dtype, options: Options) -> bool:
    """Return whether the Triton kernels compute the loss that `options` request."""
    return losses.supports_options(options) and triton.supports_layer(layer, dtype)


def prefers_jacobian(layer: Layer, dtype: torch.dtype, query: Query) -> bool:
    """Return whether the forward pass should save a Jacobian for the input's gradient."""
    return triton.supports_layer(layer, dtype) and triton.should_compute_jacobian(layer, query)
