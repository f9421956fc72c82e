"""Allocates the output layer's results, selects a back end, and registers the torch operators.

In every function, `dtype` is the dtype of the matrix products. An operator cannot return None, so
a result that is not requested is an empty tensor.
"""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from occ_lightning import tracing
from occ_lightning.ops import custom_ops, native
from occ_lightning.ops.linear import chunked, cpu, triton
from occ_lightning.ops.linear.backends import select_ranking_backend, select_statistics_backend
from occ_lightning.ops.linear.query import Query, Sum
from occ_lightning.ops.options import Layer, NeedsGrad, Options, Results, Total, get_compute_dtype


def register_operator[**Arguments, Result](
    name: str, allocate_results: Callable[..., Any]
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Register a function as an operator, which is called through torch only while tracing.

    The function runs with autocast disabled. `allocate_results` is its fake implementation.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(function)
        def run_without_autocast(*arguments: Any) -> Result:
            with tracing.disable_autocast(arguments[0].device):
                return function(*arguments)  # type: ignore[call-arg]

        operator = torch.library.custom_op(
            f"occ_lightning::{name}", run_without_autocast, mutates_args=()
        )
        operator.register_fake(allocate_results)

        def call_operator(*arguments: Any) -> Any:
            is_traced = tracing.is_compiling_or_dispatching()
            return (operator if is_traced else run_without_autocast)(*arguments)

        return call_operator  # type: ignore[return-value]

    return decorate


def evaluate(
    layer: Layer,
    target: Tensor,
    weight: Tensor | None,
    upstream: Tensor | None,
    options: Options,
    dtype: torch.dtype,
    needs_grad: NeedsGrad,
) -> list[Tensor]:
    """Return the loss, the classes, the totals, and the gradients of the tensors of `layer`."""
    outputs = _allocate_outputs(layer, options, dtype, needs_grad)
    loss, classes, totals, *gradients = select_requested(
        outputs, (True, options.decode, options.totals, *needs_grad)
    )
    results = Results(loss, classes, totals)
    if cpu.supports_layer(layer, dtype, options):
        code = cpu.create_linear_code(layer, *gradients[1:])
        native.run_kernel(
            native.Call(layer.input, target, weight, code, options, results, gradients[0], upstream)
        )
    else:
        with tracing.disable_autocast(target.device):
            chunked.evaluate(layer, target, weight, upstream, options, dtype, results, gradients)
    return outputs


def select_requested(tensors: Sequence[Tensor], mask: Sequence[bool]) -> list[Tensor | None]:
    """Return `tensors` with None at each index where `mask` is False."""
    return [tensor if is_set else None for tensor, is_set in zip(tensors, mask, strict=True)]


def _allocate_outputs(
    layer: Layer, options: Options, dtype: torch.dtype, needs_grad: NeedsGrad
) -> list[Tensor]:
    row_shape, compute_dtype = layer.input.shape[:1], get_compute_dtype(dtype)
    is_single_matmul = (
        compute_dtype is not dtype
        and layer.weight.dtype is dtype
        and not cpu.supports_layer(layer, dtype, options)
        and row_shape[0] <= chunked.get_chunk_size(layer, dtype)
    )
    return [
        layer.input.new_empty(
            row_shape if options.reduction == "none" else (), dtype=compute_dtype
        ),
        layer.input.new_empty(row_shape if options.decode else 0, dtype=torch.int64),
        layer.input.new_empty(len(Total) if options.totals else 0, dtype=torch.float64),
        # A sum over chunks is accumulated in float32, so that it is rounded to 16 bits only once.
        *_allocate_gradients(layer, needs_grad, dtype if is_single_matmul else compute_dtype),
    ]


def _allocate_gradients(
    layer: Layer, needs_grad: Sequence[bool], weight_dtype: torch.dtype
) -> list[Tensor]:
    input, weight, _ = layer
    return [
        input.new_empty(input.shape if needs_grad[0] else 0),
        input.new_empty(weight.shape if needs_grad[1] else 0, dtype=weight_dtype),
        input.new_empty(
            weight.shape[0] if needs_grad[2] else 0, dtype=get_compute_dtype(weight_dtype)
        ),
    ]


def _unflatten_arguments(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Convert the arguments of `evaluate_operator` to those of `evaluate`."""
    input, linear_weight, bias, target, weight, upstream, dtype, needs_grad, *options = arguments
    layer = Layer(input, linear_weight, bias)
    return layer, target, weight, upstream, Options(*options), dtype, NeedsGrad(*needs_grad)


evaluate_operator = torch.library.custom_op(
    "occ_lightning::linear",
    lambda *arguments: evaluate(*_unflatten_arguments(arguments)),
    mutates_args=(),
    schema="(Tensor input, Tensor linear_weight, Tensor? bias, Tensor target, Tensor? weight, "
    "Tensor? upstream, ScalarType dtype, bool[] needs_grad, "
    f"{custom_ops.OPTIONS_SCHEMA}) -> Tensor[]",
)


@evaluate_operator.register_fake
def _allocate_fake_outputs(*arguments: Any) -> list[Tensor]:
    layer, _, _, _, options, dtype, needs_grad = _unflatten_arguments(arguments)
    return _allocate_outputs(layer, options, dtype, needs_grad)


def _allocate_statistics(
    input: Tensor, _weight: Tensor, _bias: Tensor | None, dtype: torch.dtype, *query: Any
) -> list[Tensor]:
    sums = input.new_empty((len(Sum), input.shape[0]), dtype=get_compute_dtype(dtype))
    max_scores = sums.new_empty(input.shape[0] if Query(*query).needs_argmax else 0)
    return [sums, max_scores, torch.empty_like(max_scores, dtype=torch.int64)]


def _allocate_float_gradients(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    needs_grad: list[bool],
    *_: Any,
) -> list[Tensor]:
    return _allocate_gradients(Layer(input, weight, bias), needs_grad, get_compute_dtype(dtype))


def _allocate_statistics_with_jacobian(
    input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, *arguments: Any
) -> list[Tensor]:
    query = Query(needs_argmax=arguments[-1])
    jacobian = input.new_empty(input.shape, dtype=torch.float32)
    return [*_allocate_statistics(input, weight, bias, dtype, *query), jacobian]


def _allocate_statistics_gradients(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    _dtype: torch.dtype,
    needs_grad: list[bool],
    *_: Any,
) -> list[Tensor]:
    return _allocate_gradients(Layer(input, weight, bias), needs_grad, weight.dtype)


def _allocate_row_scores(
    input: Tensor, _weight: Tensor, _bias: Tensor | None, dtype: torch.dtype, *_: Any
) -> Tensor:
    return input.new_empty(input.shape[0], dtype=get_compute_dtype(dtype))


def _allocate_row_counts(input: Tensor, *_: Any) -> Tensor:
    return input.new_empty(input.shape[0], dtype=torch.int64)


def _allocate_top_k(
    input: Tensor, _weight: Tensor, _bias: Tensor | None, dtype: torch.dtype, k: int, *_: Any
) -> list[Tensor]:
    log_probs = input.new_empty((input.shape[0], k), dtype=get_compute_dtype(dtype))
    return [log_probs, torch.empty_like(log_probs, dtype=torch.int64)]


@register_operator("linear_statistics", _allocate_statistics)
def compute_statistics(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    target: Tensor | None,
    excluded: Tensor | None,
    class_weight: Tensor | None,
    row_mask: Tensor | None,
    softcap: float,
    needs_squares: bool,
    needs_score_sum: bool,
    needs_argmax: bool,
) -> list[Tensor]:
    """Return the fields of `RowStatistics`. `target` and later arguments form a `Query`."""
    layer = Layer(input, weight, bias)
    query = Query(
        target,
        excluded,
        class_weight,
        row_mask,
        softcap,
        needs_squares,
        needs_score_sum,
        needs_argmax,
    )
    return list(select_statistics_backend(layer, dtype).compute_statistics(layer, query, dtype))


@register_operator("linear_statistics_with_jacobian", _allocate_statistics_with_jacobian)
def compute_statistics_with_jacobian(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    target: Tensor | None,
    excluded: Tensor | None,
    row_mask: Tensor | None,
    needs_argmax: bool,
) -> list[Tensor]:
    """Return the fields of `RowStatistics`, and the Jacobian of `Sum.LOG_EXPONENTIALS`."""
    query = Query(target, excluded, row_mask=row_mask, needs_argmax=needs_argmax)
    statistics, jacobian = triton.compute_statistics_with_jacobian(
        Layer(input, weight, bias), query, dtype
    )
    return [*statistics, jacobian]


@register_operator("linear_statistics_backward", _allocate_statistics_gradients)
def compute_statistics_gradients(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    needs_grad: list[bool],
    sums: Tensor,
    upstream: Tensor,
    target: Tensor | None,
    excluded: Tensor | None,
    class_weight: Tensor | None,
    softcap: float,
    needs_squares: bool,
    needs_score_sum: bool,
) -> list[Tensor]:
    """Return the layer's gradients, given the `upstream` gradient of `RowStatistics.sums`."""
    layer = Layer(input, weight, bias)
    query = Query(target, excluded, class_weight, None, softcap, needs_squares, needs_score_sum)
    backend = select_statistics_backend(layer, dtype)
    # The Triton kernels sum in registers, so they need no float32 weight gradient buffer.
    allocate = _allocate_statistics_gradients if backend is triton else _allocate_float_gradients
    gradients = allocate(*layer, dtype, needs_grad)
    backend.compute_statistics_gradients(
        layer,
        query,
        sums.masked_fill(sums == -math.inf, math.inf),
        upstream.contiguous(),
        dtype,
        select_requested(gradients, needs_grad),
    )
    return [gradients[0], gradients[1].to(weight.dtype), gradients[2]]


@register_operator("linear_target_scores", _allocate_row_scores)
def compute_target_scores(
    input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, target: Tensor
) -> Tensor:
    layer = Layer(input, weight, bias)
    return select_ranking_backend(layer, dtype).compute_target_scores(layer, target, dtype)  # type: ignore[no-any-return]


@register_operator("linear_preceding_count", _allocate_row_counts)
def count_preceding_classes(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    target: Tensor,
    target_scores: Tensor | None,
    excluded: Tensor | None,
    row_mask: Tensor | None,
) -> Tensor:
    layer = Layer(input, weight, bias)
    return select_ranking_backend(layer, dtype).count_preceding_classes(  # type: ignore[no-any-return]
        layer, target, target_scores, excluded, row_mask, dtype
    )


@register_operator("linear_top_k", _allocate_top_k)
def compute_top_k(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    k: int,
    excluded: Tensor | None,
) -> list[Tensor]:
    """Return the fields of `TopK`."""
    layer = Layer(input, weight, bias)
    return list(select_ranking_backend(layer, dtype).compute_top_k(layer, k, excluded, dtype))


@register_operator("linear_top_k_backward", _allocate_float_gradients)
def compute_top_k_gradients(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    needs_grad: list[bool],
    classes: Tensor,
    excluded: Tensor | None,
    upstream: Tensor,
) -> list[Tensor]:
    """Return the layer's gradients, given `upstream` for the log-probabilities of `classes`."""
    layer = Layer(input, weight, bias)
    gradients = _allocate_float_gradients(*layer, dtype, needs_grad)
    chunked.compute_top_k_gradients(
        layer, classes, excluded, upstream, dtype, select_requested(gradients, needs_grad)
    )
    return gradients
