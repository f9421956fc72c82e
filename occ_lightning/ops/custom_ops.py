"""The kernel as registered operators, for `torch.compile` and other tracers."""

from typing import Any

import torch
from torch import Tensor

from occ_lightning.codes.packed import PackedCode
from occ_lightning.ops import eager, native
from occ_lightning.ops.options import Options, Results

_SCHEMA_TYPES = {str | None: "str?", str: "str", int: "SymInt", float: "float", bool: "bool"}
OPTIONS_SCHEMA = ", ".join(
    f"{_SCHEMA_TYPES[annotation]} {name}" for name, annotation in Options.__annotations__.items()
)
_ARGUMENTS_SCHEMA = (
    "Tensor input, Tensor? target, Tensor? weight, "
    "Tensor? column_ones, Tensor? words, Tensor? nodes, Tensor? order, SymInt num_classes, "
    f"{OPTIONS_SCHEMA}"
)
_TENSOR_COUNT = _ARGUMENTS_SCHEMA.count("Tensor")
ONE_HOT_CODE = (None, None, None, None, 0)  # replaces the fields of a `PackedCode`


def evaluate(
    input: Tensor,
    target: Tensor | None,
    weight: Tensor | None,
    code: PackedCode | None,
    options: Options,
    loss_dtype: torch.dtype,
) -> Results:
    code_fields = ONE_HOT_CODE if code is None else code
    loss, classes, totals, _ = forward(loss_dtype, input, target, weight, *code_fields, *options)
    return Results(
        None if options.loss is None else loss,
        classes if options.decode else None,
        totals if options.totals else None,
    )


def _unflatten_arguments(
    arguments: tuple[Any, ...],
) -> tuple[Tensor, Any, Any, PackedCode | None, Options]:
    input, target, weight, *fields = arguments
    code = None if fields[0] is None else PackedCode(*fields[: len(ONE_HOT_CODE)])
    return input, target, weight, code, Options(*fields[len(ONE_HOT_CODE) :])


def _allocate_outputs(
    loss_dtype: torch.dtype, arguments: tuple[Any, ...]
) -> tuple[Results, Tensor]:
    """Allocate the results, and the divisor of the mean, which the backward pass reads."""
    input, target, _, _, options = _unflatten_arguments(arguments)
    results = native.allocate_results(input, target, options, loss_dtype)
    return results, input.new_empty((), dtype=torch.float64)


def _flatten_outputs(results: Results, divisor: Tensor) -> tuple[Tensor, ...]:
    """Replace each None in `results` with an empty tensor, since an operator cannot return None."""
    return *(divisor.new_empty(0) if result is None else result for result in results), divisor


@torch.library.custom_op(
    "occ_lightning::forward",
    mutates_args=(),
    schema=f"(ScalarType loss_dtype, {_ARGUMENTS_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
)
def forward(loss_dtype: torch.dtype, *arguments: Any) -> tuple[Tensor, ...]:
    results, divisor = _allocate_outputs(loss_dtype, arguments)
    native.run_kernel(native.Call(*_unflatten_arguments(arguments), results, divisor=divisor))
    return _flatten_outputs(results, divisor)


@torch.library.custom_op(
    "occ_lightning::backward",
    mutates_args=(),
    schema=f"(Tensor upstream, Tensor divisor, {_ARGUMENTS_SCHEMA}) -> Tensor",
)
def backward(upstream: Tensor, divisor: Tensor, *arguments: Any) -> Tensor:
    gradient = torch.empty_like(arguments[0])
    call = native.Call(
        *_unflatten_arguments(arguments), gradient=gradient, upstream=upstream, divisor=divisor
    )
    native.run_kernel(call)
    return gradient


@forward.register_fake
def _allocate_fake_outputs(loss_dtype: torch.dtype, *arguments: Any) -> tuple[Tensor, ...]:
    return _flatten_outputs(*_allocate_outputs(loss_dtype, arguments))


@backward.register_fake
def _allocate_fake_gradient(upstream: Tensor, divisor: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(arguments[0])


def _set_up_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(output[3], *inputs[1 : 1 + _TENSOR_COUNT])
    ctx.options = inputs[1 + _TENSOR_COUNT :]
    ctx.mark_non_differentiable(*output[1:])


def _compute_gradients(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    divisor, *tensors = ctx.saved_tensors
    arguments = (*tensors, *ctx.options)
    if torch.is_grad_enabled():
        gradient = eager.compute_reference_gradient(upstream, *_unflatten_arguments(arguments))
    else:
        gradient = backward(upstream, divisor, *arguments)
    return None, gradient, *(None for _ in arguments[1:])


forward.register_autograd(_compute_gradients, setup_context=_set_up_context)
