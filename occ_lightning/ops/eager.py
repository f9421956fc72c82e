"""The kernel under eager autograd, with minimal Python overhead."""

import math
from typing import Any

import torch
from torch import Tensor

from occ_lightning import tracing
from occ_lightning.codes.packed import PackedCode
from occ_lightning.ops import native, reference
from occ_lightning.ops.native import Call
from occ_lightning.ops.options import Options, Results


def evaluate(
    input: Tensor,
    target: Tensor | None,
    weight: Tensor | None,
    code: PackedCode | None,
    options: Options,
    loss_dtype: torch.dtype,
) -> Results:
    results = native.allocate_results(input, target, options, loss_dtype)
    if options.loss is None or not (input.requires_grad and torch.is_grad_enabled()):
        native.run_kernel(Call(input, target, weight, code, options, results))
        return results
    # Precompute the gradient assuming `upstream == 1`, unless `reduction` is "none" or `input` is
    # float16, in which case a GradScaler scales `upstream`.
    defers_gradient = options.reduction == "none" or input.dtype is torch.float16
    gradient = None if defers_gradient else torch.empty_like(input)
    divisor = None if native.uses_cpu_kernel(input) else input.new_empty((), dtype=torch.float64)
    call = Call(input, target, weight, code, options, results, gradient, None, divisor)
    FusedLoss.apply(input, call)  # sets `results.loss.grad_fn`
    return results


class FusedLoss(torch.autograd.Function):
    """Computes the gradient during the forward pass if `call.gradient` is not None."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, call: Call) -> Tensor:
        native.run_kernel(call)
        ctx.save_for_backward(input, call.target, call.weight, call.gradient)
        ctx.settings, ctx.is_first_backward = (call.code, call.options, call.divisor), True
        return call.results.loss  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        input, target, weight, unit_gradient = ctx.saved_tensors
        code, options, divisor = ctx.settings
        # The first backward pass returns `unit_gradient`, so later passes allocate `gradient`.
        has_unit_gradient = ctx.is_first_backward and unit_gradient is not None
        ctx.is_first_backward = False
        if torch.is_grad_enabled() or not (
            tracing.is_plain_eager() and tracing.has_plain_storage(upstream)
        ):
            return compute_reference_gradient(upstream, input, target, weight, code, options), None
        # `.data` bypasses autograd's version check and its defensive copy of a saved tensor.
        gradient = unit_gradient.data if has_unit_gradient else torch.empty_like(input)
        # On a GPU (`divisor` is not None) the kernel reads `upstream`, to avoid a host sync.
        if has_unit_gradient and divisor is None:
            if (scale := upstream.item()) == 1:
                return gradient, None
            if gradient.element_size() > 2 and math.isfinite(scale):  # 16 bits would round twice
                return gradient.mul_(scale), None
        call = Call(input, target, weight, code, options, Results(), gradient, upstream, divisor)
        native.run_kernel(call, has_unit_gradient=has_unit_gradient)
        return gradient, None


def compute_reference_gradient(
    upstream: Tensor,
    input: Tensor,
    target: Tensor | None,
    weight: Tensor | None,
    code: PackedCode | None,
    options: Options,
) -> Tensor:
    """Compute the gradient with torch operators, which support double backward and `vmap`."""
    create_graph = torch.is_grad_enabled()
    options = options._replace(decode=False, totals=False)
    with torch.enable_grad(), tracing.disable_autocast(input.device):
        alias = input.view_as(input)  # otherwise the hooks of `input` would run twice
        loss = reference.evaluate(alias, target, weight, code, options, upstream.dtype).loss
        return torch.autograd.grad(loss, alias, upstream, create_graph=create_graph)[0]
