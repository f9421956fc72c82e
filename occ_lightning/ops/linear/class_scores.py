"""The differentiable scores of a few classes of each row, in bounded memory."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from occ_lightning.ops.linear import local
from occ_lightning.ops.linear.operators import register_operator
from occ_lightning.ops.options import Layer, get_compute_dtype, upcast_to_fp32

_CHUNK_ELEMENTS = 1 << 20  # bounds the (rows, count, features) temporaries


def compute_class_scores(layer: Layer, classes: Tensor) -> Tensor:
    """Return `F.linear(*layer).gather(1, classes)` in at least float32.

    The rounding does not depend on the class's index or shard, so duplicate classes tie exactly.
    """
    dtype = local.get_matmul_dtype(layer)
    scores: Tensor = _ClassProducts.apply(layer.input, layer.weight, classes, dtype)
    return scores if layer.bias is None else scores + upcast_to_fp32(layer.bias)[classes]


class _ClassProducts(torch.autograd.Function):
    """Saves `input`, `weight` and `classes`, whereas autograd would save `weight[classes]`."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, classes: Tensor, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(input, weight, classes)
        ctx.dtype = dtype
        return _compute_products(input, weight, classes, dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, classes = ctx.saved_tensors
        needs_weight_grad = ctx.needs_input_grad[1]
        input_gradient, weight_gradient = _compute_gradients(
            input, weight, classes, ctx.dtype, upstream, needs_weight_grad
        )
        return input_gradient, weight_gradient if needs_weight_grad else None, None, None


def _iterate_operands(
    input: Tensor, weight: Tensor, classes: Tensor, dtype: torch.dtype
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield a slice of rows, its (rows, 1, features) input and (rows, count, features) weights."""
    chunk_size = max(1, _CHUNK_ELEMENTS // (classes.shape[1] * input.shape[1]))
    for start in range(0, len(input), chunk_size):
        rows = slice(start, start + chunk_size)
        operands = input[rows, None], weight[classes[rows]]
        chunk_input, chunk_weights = (upcast_to_fp32(x.to(dtype)).contiguous() for x in operands)
        yield rows, chunk_input, chunk_weights


def _allocate_products(
    input: Tensor, _weight: Tensor, classes: Tensor, dtype: torch.dtype
) -> Tensor:
    return input.new_empty(classes.shape, dtype=get_compute_dtype(dtype))


def _allocate_gradients(
    input: Tensor,
    weight: Tensor,
    _classes: Tensor,
    _dtype: torch.dtype,
    upstream: Tensor,
    needs_weight_grad: bool,
) -> list[Tensor]:
    weight_shape = weight.shape if needs_weight_grad else (0,)
    return [upstream.new_empty(input.shape), upstream.new_zeros(weight_shape)]


@register_operator("linear_class_products", _allocate_products)
def _compute_products(input: Tensor, weight: Tensor, classes: Tensor, dtype: torch.dtype) -> Tensor:
    products = _allocate_products(input, weight, classes, dtype)
    for rows, chunk_input, chunk_weights in _iterate_operands(input, weight, classes, dtype):
        products[rows] = chunk_weights.mul_(chunk_input).sum(2)
    return products


@register_operator("linear_class_products_backward", _allocate_gradients)
def _compute_gradients(
    input: Tensor,
    weight: Tensor,
    classes: Tensor,
    dtype: torch.dtype,
    upstream: Tensor,
    needs_weight_grad: bool,
) -> list[Tensor]:
    gradients = _allocate_gradients(input, weight, classes, dtype, upstream, needs_weight_grad)
    for rows, chunk_input, chunk_weights in _iterate_operands(input, weight, classes, dtype):
        factors = upstream[rows, :, None]
        gradients[0][rows] = chunk_weights.mul_(factors).sum(1)
        if needs_weight_grad:
            # Zero the terms where `upstream == 0`, so that a NaN in `input` does not propagate.
            terms = (factors * chunk_input).masked_fill_(factors == 0, 0).flatten(0, 1)
            gradients[1].index_add_(0, classes[rows].flatten(), terms)
    return gradients
