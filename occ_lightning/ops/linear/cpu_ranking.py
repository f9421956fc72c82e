"""The target scores, target ranks and top-k of `chunked.py`, computed by the CPU kernel.

The kernel multiplies in float32 for any `dtype`. All three functions round a score identically.
"""

import torch
from torch import Tensor

from occ_lightning.ops import native
from occ_lightning.ops.linear.cpu import create_linear_code
from occ_lightning.ops.linear.query import TopK
from occ_lightning.ops.options import Layer


def compute_target_scores(layer: Layer, target: Tensor, dtype: torch.dtype) -> Tensor:
    scores = layer.input.new_empty(layer.input.shape[0], dtype=torch.float32)
    _run_kernel("compute_target_scores", layer, target, scores)
    return scores


def count_preceding_classes(
    layer: Layer,
    target: Tensor,
    target_scores: Tensor | None,
    excluded: Tensor | None,
    row_mask: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Implement `chunked.count_preceding_classes`. The count is 0 where `row_mask` is False."""
    counts = layer.input.new_zeros(layer.input.shape[0], dtype=torch.int64)
    thresholds = None if target_scores is None else target_scores.contiguous()
    row_indices = None if row_mask is None else row_mask.nonzero()[:, 0]
    _run_kernel("count_preceding_classes", layer, target, thresholds, excluded, row_indices, counts)
    return counts


def compute_top_k(layer: Layer, k: int, excluded: Tensor | None, dtype: torch.dtype) -> TopK:
    log_probs = layer.input.new_empty(layer.input.shape[0], k, dtype=torch.float32)
    classes = torch.empty_like(log_probs, dtype=torch.int64)
    _run_kernel("compute_top_k", layer, k, excluded, log_probs, classes)
    return TopK(log_probs, classes)


def _run_kernel(name: str, layer: Layer, *arguments: Tensor | int | None) -> None:
    kernel = getattr(native.cpu, name)
    kernel(layer.input, create_linear_code(layer), *arguments, torch.get_num_threads())
