"""The differentiable primitives of a layer whose tensors are local to one process.

Each function runs the fused operators, or materializes the scores if `is_fusable` is False, as
under `torch.func` transforms and export.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from occ_lightning import tracing
from occ_lightning.ops import eager, reference, rowwise
from occ_lightning.ops.linear import backends, dense, losses, operators, triton
from occ_lightning.ops.linear.query import Query, RowStatistics, TopK
from occ_lightning.ops.options import (
    Layer,
    NeedsGrad,
    Options,
    Results,
    upcast_to_fp32,
)


def evaluate(layer: Layer, target: Tensor, weight: Tensor | None, options: Options) -> Results:
    """Run the loss kernel on a layer that `is_fusable`. The loss is at least float32."""
    settings = options, get_matmul_dtype(layer), _get_requires_grad_flags(layer)
    loss, classes, totals = _FusedLayer.apply(*layer, target, weight, settings)
    return Results(loss, classes if options.decode else None, totals if options.totals else None)


def compute_statistics(layer: Layer, query: Query) -> RowStatistics:
    if not is_fusable(layer, query.target, query.class_weight):
        scores = compute_scores(layer, query.row_mask)
        return dense.compute_statistics(upcast_to_fp32(scores), query)
    dtype, needs_grad = get_matmul_dtype(layer), _get_requires_grad_flags(layer)
    has_jacobian = needs_grad.input and backends.prefers_jacobian(layer, dtype, query)
    settings = dtype, needs_grad, has_jacobian
    return RowStatistics(*_FusedStatistics.apply(*layer, settings, *query))


def compute_target_scores(layer: Layer, target: Tensor) -> Tensor:
    """Return the `target_scores` that `count_preceding_classes` needs on another shard."""
    layer = _detach_layer(layer)
    if not is_fusable(layer, target):
        return dense.gather_scores(upcast_to_fp32(compute_scores(layer)), target)
    return operators.compute_target_scores(*layer, get_matmul_dtype(layer), target)


def count_preceding_classes(
    layer: Layer,
    target: Tensor,
    excluded: Tensor | None,
    row_mask: Tensor,
    target_scores: Tensor | None = None,
) -> Tensor:
    layer = _detach_layer(layer)
    if not is_fusable(layer, target):
        return dense.count_preceding_classes(compute_scores(layer), target, target_scores, excluded)
    return operators.count_preceding_classes(
        *layer, get_matmul_dtype(layer), target, target_scores, excluded, row_mask
    )


def compute_top_k(layer: Layer, k: int, excluded: Tensor | None) -> TopK:
    if not is_fusable(layer):
        return dense.compute_top_k(upcast_to_fp32(compute_scores(layer)), k, excluded)
    dtype, needs_grad = get_matmul_dtype(layer), _get_requires_grad_flags(layer)
    if not any(needs_grad) and tracing.is_plain_eager():  # skips the overhead of autograd
        return TopK(*operators.compute_top_k(*layer, dtype, k, excluded))
    return TopK(*_FusedTopK.apply(*layer, k, excluded, (dtype, needs_grad)))


def compute_scores(
    layer: Layer, row_mask: Tensor | None = None, needs_all_rows: bool = False
) -> Tensor:
    """Materialize the scores. A row whose `row_mask` is False affects no gradient, even if NaN.

    The scores of a masked row are valid only with `needs_all_rows`, which adds a second matmul.
    """
    if row_mask is None:
        return layer.input if layer.weight is None else F.linear(*layer)
    row_mask = row_mask[:, None]
    scores = compute_scores(Layer(torch.where(row_mask, layer.input, 0), *layer[1:]))
    if needs_all_rows:
        return torch.where(row_mask, scores, compute_scores(_detach_layer(layer)))
    return scores


def _detach_layer(layer: Layer) -> Layer:
    return Layer(*[x if x is None else x.detach() for x in layer])  # type: ignore[arg-type]


class _FusedStatistics(torch.autograd.Function):
    """Saves the layer, the sums and any Jacobian. The backward pass recomputes the scores."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        settings: tuple[torch.dtype, NeedsGrad, bool],
        *query_fields: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        query, layer = Query(*query_fields), Layer(input, weight, bias)
        dtype, needs_grad, has_jacobian = settings
        jacobian = None
        if has_jacobian:
            sums, max_scores, classes, jacobian = operators.compute_statistics_with_jacobian(
                *layer, dtype, query.target, query.excluded, query.row_mask, query.needs_argmax
            )
        else:
            sums, max_scores, classes = operators.compute_statistics(
                input, weight, bias, dtype, *query
            )
        ctx.save_for_backward(
            *layer, sums, jacobian, query.row_mask, query.target, query.excluded, query.class_weight
        )
        ctx.settings = dtype, needs_grad, query.softcap, query.needs_squares, query.needs_score_sum
        ctx.mark_non_differentiable(max_scores, classes)
        return sums, max_scores, classes

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        input, weight, bias, sums, jacobian, row_mask, *query_tensors = ctx.saved_tensors
        dtype, needs_grad, *query_options = ctx.settings
        layer = Layer(input, weight, bias)
        if _requires_autograd(layer, upstream):
            query = Query._make([*query_tensors, None, *query_options, False])

            def compute_sums(outputs: Tensor) -> Tensor:
                return dense.compute_statistics(upcast_to_fp32(outputs), query).sums

            gradients = _differentiate_layer(
                compute_sums, layer, upstream, dtype, needs_grad, row_mask
            )
        else:
            requested = [needs_grad[0] and jacobian is None, *needs_grad[1:]]
            gradients = operators.compute_statistics_gradients(
                *layer, dtype, requested, sums, upstream, *query_tensors, *query_options
            )
            if jacobian is not None:
                arguments = weight, query_tensors[0], jacobian, upstream, dtype
                gradients = [triton.compute_input_gradient(*arguments), *gradients[1:]]
        return (
            *operators.select_requested(gradients, needs_grad),
            None,
            *[None] * len(Query._fields),
        )


class _FusedTopK(torch.autograd.Function):
    """Saves only the layer and the classes. The backward pass recomputes the outputs in chunks."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        k: int,
        excluded: Tensor | None,
        settings: tuple[torch.dtype, NeedsGrad],
    ) -> tuple[Tensor, Tensor]:
        log_probs, classes = operators.compute_top_k(input, weight, bias, settings[0], k, excluded)
        ctx.save_for_backward(input, weight, bias, classes, excluded)
        ctx.settings = settings
        ctx.mark_non_differentiable(classes)
        return log_probs, classes

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        input, weight, bias, classes, excluded = ctx.saved_tensors
        layer, (dtype, needs_grad) = Layer(input, weight, bias), ctx.settings

        def gather_log_probs(outputs: Tensor) -> Tensor:
            scores = dense.mask_classes(upcast_to_fp32(outputs), excluded)
            return scores.log_softmax(1).gather(1, classes.clamp(min=0))

        if _requires_autograd(layer, upstream):
            gradients = _differentiate_layer(gather_log_probs, layer, upstream, dtype, needs_grad)
        else:
            gradients = operators.compute_top_k_gradients(
                *layer, dtype, list(needs_grad), classes, excluded, upstream
            )
        return *operators.select_requested(gradients, needs_grad), None, None, None


class _FusedLayer(torch.autograd.Function):
    """Computes the gradients during the forward pass if `upstream` will be a scalar."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        linear_weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        weight: Tensor | None,
        settings: tuple[Options, torch.dtype, NeedsGrad],
    ) -> tuple[Tensor, Tensor, Tensor]:
        options, dtype, needs_grad = settings
        # Precomputed float16 gradients would underflow before a GradScaler's scale is applied.
        ctx.has_gradients = options.reduction != "none" and dtype is not torch.float16
        layer = Layer(input, linear_weight, bias)
        loss, classes, totals, *gradients = _call_operator(
            layer,
            target,
            weight,
            None,
            options,
            dtype,
            needs_grad if ctx.has_gradients else NeedsGrad(),
        )
        ctx.save_for_backward(*layer, target, weight, *gradients)
        ctx.settings = settings
        ctx.mark_non_differentiable(classes, totals)
        return loss, classes, totals

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        input, linear_weight, bias, target, weight, *gradients = ctx.saved_tensors
        layer, (options, dtype, needs_grad) = Layer(input, linear_weight, bias), ctx.settings
        options = options._replace(decode=False, totals=False)
        if torch.compiler.is_compiling() and ctx.has_gradients:
            gradients = [gradient * upstream for gradient in gradients]
        elif _requires_autograd(layer, upstream):

            def compute_loss(outputs: Tensor) -> Any:
                if options.softcap or options.z_loss_weight:  # unsupported by `reference`
                    query = losses.create_query(target, weight, options)
                    statistics = dense.compute_statistics(upcast_to_fp32(outputs), query)
                    class_count = outputs.shape[1]
                    return losses.compute_results(statistics, target, weight, class_count, options)[
                        0
                    ]
                return reference.evaluate(outputs, target, weight, None, options, upstream.dtype)[0]

            row_mask = target != options.ignore_index
            gradients = _differentiate_layer(
                compute_loss, layer, upstream, dtype, needs_grad, row_mask
            )
        elif ctx.has_gradients:
            # This pass returns the saved buffers, so a later pass must recompute the gradients.
            ctx.has_gradients = False
            is_unit = tracing.is_eager_cpu_tensor(upstream) and upstream.item() == 1
            gradients = [grad.data if is_unit else grad.data.mul_(upstream) for grad in gradients]
        else:
            outputs = _call_operator(layer, target, weight, upstream, options, dtype, needs_grad)
            gradients = outputs[len(Results._fields) :]
        return *operators.select_requested(gradients, needs_grad), None, None, None


def _call_operator(
    layer: Layer,
    target: Tensor,
    weight: Tensor | None,
    upstream: Tensor | None,
    options: Options,
    dtype: torch.dtype,
    needs_grad: NeedsGrad,
) -> list[Tensor]:
    """Call `operators.evaluate`, through torch's dispatcher only while tracing."""
    if tracing.is_compiling_or_dispatching():
        return operators.evaluate_operator(  # type: ignore[no-any-return]
            *layer, target, weight, upstream, dtype, list(needs_grad), *options
        )
    return operators.evaluate(layer, target, weight, upstream, options, dtype, needs_grad)


def _requires_autograd(layer: Layer, upstream: Tensor) -> bool:
    """Return whether the backward pass needs torch operators, for double backward or `vmap`."""
    return not torch.compiler.is_compiling() and (
        torch.is_grad_enabled() or not is_fusable(layer, upstream)
    )


def _differentiate_layer(
    function: Callable[[Tensor], Tensor],
    layer: Layer,
    upstream: Tensor,
    dtype: torch.dtype,
    needs_grad: NeedsGrad,
    row_mask: Tensor | None = None,
) -> list[Any]:
    """Return the gradients of `function(compute_scores(layer, row_mask))`, by autograd."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), tracing.disable_autocast(upstream.device):
        # Differentiate aliases, or the hooks of the layer's tensors would run twice.
        aliases: list[Any] = [None if x is None else x.view_as(x) for x in layer]
        cast_layer = Layer._make(x if x is None else x.to(dtype) for x in aliases)
        result = function(compute_scores(cast_layer, row_mask))
        inputs = [alias for alias, is_needed in zip(aliases, needs_grad, strict=True) if is_needed]
        gradients = iter(torch.autograd.grad(result, inputs, upstream, create_graph=create_graph))
    return [next(gradients) if is_needed else None for is_needed in needs_grad]


def _get_requires_grad_flags(layer: Layer) -> NeedsGrad:
    is_enabled = torch.is_grad_enabled()
    return NeedsGrad(*[is_enabled and x is not None and x.requires_grad for x in layer])


def is_fusable(layer: Layer, target: Tensor | None = None, weight: Tensor | None = None) -> bool:
    """Return whether the kernel supports every tensor, and `layer.input` has at least one row."""
    if layer.weight is None:
        return False
    backend = rowwise.select_backend(layer.input, target, weight)
    is_supported = tracing.has_plain_storage if backend is eager else tracing.is_traceable
    return (
        backend is not reference and all(map(is_supported, layer[1:])) and layer.input.shape[0] > 0
    )


def get_matmul_dtype(layer: Layer) -> torch.dtype:
    device, dtype = layer.input.device, layer.input.dtype
    is_cast = tracing.is_autocasting(device) and dtype is not torch.float64
    return torch.get_autocast_dtype(device.type) if is_cast else dtype
