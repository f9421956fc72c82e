"""Validates the arguments of an output-layer call, and builds its result from the primitives."""

import math
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from occ_lightning import tracing
from occ_lightning.ops import checks, rowwise
from occ_lightning.ops.linear import backends, dense, local, losses, placement, sharded
from occ_lightning.ops.linear.query import Query, Sum
from occ_lightning.ops.options import (
    FLOAT_DTYPES,
    Layer,
    Options,
    Results,
    ScoreLayer,
    get_compute_dtype,
    upcast_to_fp32,
)
from occ_lightning.ops.sharded import is_sharded


def evaluate(
    layer: Layer, target: Tensor, weight: Tensor | None, options: Options, upcast: bool = False
) -> Results:
    """Compute the results that `options` request for the outputs `F.linear(*layer)`.

    `layer.input` has shape (..., features). `target` holds class indices of shape (...), or
    probabilities of shape (..., classes). With `upcast`, the loss of a 16-bit layer is float32.
    """
    checks.check_options(options)
    layer, batch_shape = _validate_layer(layer, allow_extra_dims=True), layer.input.shape[:-1]
    class_count, *extra_shape = _get_output_shape(layer)
    primitives = _select_loss_primitives(layer, target, options)
    if primitives is sharded:
        placement.check_layer(layer)
        target = placement.gather_argument(layer, "target", target)
        weight = placement.gather_argument(layer, "weight", weight)
    target = _validate_target(target, layer, batch_shape)
    if weight is not None:
        checks.check_weight(weight, target, class_count, options)
    if primitives is local and (
        extra_shape or target.is_floating_point() or not local.is_fusable(layer, target, weight)
    ):
        results = _evaluate_unfused(layer, target, weight, options, upcast)
    else:
        dtype = local.get_matmul_dtype(layer)
        weight = None if weight is None else weight.to(get_compute_dtype(dtype)).contiguous()
        if primitives is sharded or backends.prefers_statistics(layer, dtype, options):
            _check_target_range(target, options.ignore_index, class_count)
            statistics = primitives.compute_statistics(
                layer, losses.create_query(target, weight, options)
            )
            results = losses.compute_results(statistics, target, weight, class_count, options)
        else:
            results = local.evaluate(layer, target, weight, options)
        if dtype.itemsize == 2 and not upcast:
            results = results._replace(loss=_cast_result(results.loss, layer))
    if len(batch_shape) != 1:
        results = rowwise.reshape_results(results, (*batch_shape, *extra_shape), options)
    if primitives is sharded:
        return placement.distribute_results(results, layer.input, options)
    return results


def _select_primitives(layer: Layer) -> ModuleType:
    return sharded if placement.is_class_sharded(layer.weight) else local


def _select_loss_primitives(layer: Layer, target: Tensor, options: Options) -> ModuleType:
    """Return `sharded` if `layer` is sharded by class and supports the loss, otherwise `local`."""
    if _select_primitives(layer) is local:
        return local
    is_soft_target = checks.check_target_type(layer.input, target).is_floating_point()
    if losses.supports_options(options) and not is_soft_target:
        return sharded
    if is_sharded(layer.input):
        return local
    raise ValueError(
        "A plain `input` with a `linear_weight` that is sharded by class requires an integer "
        "`target`, `activation` 'softmax', `decoder` 'likelihood' and top-1 metrics, got "
        f"{target.dtype}, {options.activation!r}, {options.decoder!r}, `top_k` {options.top_k} and "
        f"`count_bits` {options.count_bits}. With a DTensor `input`, all scores are gathered"
    )


def _evaluate_unfused(
    layer: Layer, target: Tensor, weight: Tensor | None, options: Options, upcast: bool
) -> Results:
    """Materialize the outputs of `layer`, and pass them to the row-wise back ends."""
    input, linear_weight, bias = layer = _flatten_layer(layer)
    output_shape = _get_output_shape(layer)
    if len(output_shape) == 1:
        is_maskable = not (target.is_floating_point() or is_sharded(input) or is_sharded(target))
        valid_rows = target != options.ignore_index if is_maskable else None
        outputs = local.compute_scores(layer, valid_rows, needs_all_rows=options.decode)
    else:  # torch's K-dimensional loss, for a weight of shape (classes, d1, ..., features)
        outputs = F.linear(
            input, linear_weight.flatten(0, -2), None if bias is None else bias.flatten()
        ).unflatten(1, output_shape)
    checks.check_target(outputs, target, output_shape[0], options)
    if not (options.softcap or options.z_loss_weight):
        outputs = upcast_to_fp32(outputs) if upcast else outputs
        return rowwise.evaluate(outputs, target, weight, None, options)
    scores = dense.apply_softcap(upcast_to_fp32(outputs), options.softcap)
    kernel_options = options._replace(softcap=0.0, z_loss_weight=0.0)
    loss, classes, totals = rowwise.evaluate(scores, target, weight, None, kernel_options)
    if options.z_loss_weight:
        row_mask = torch.ones_like(scores[:, 0], dtype=torch.bool)
        row_mask = row_mask if target.is_floating_point() else target != options.ignore_index
        logsumexp = torch.where(row_mask.unsqueeze(1), scores, 0).logsumexp(1)
        loss = loss + losses.compute_z_loss(logsumexp, row_mask, options)
    return Results(loss if upcast else _cast_result(loss, layer), classes, totals)


def compute_logsumexp(
    layer: Layer, softcap: float | None, excluded_classes: Tensor | None
) -> Tensor:
    """Implement `functional.linear_logsumexp`."""
    layer, batch_shape, excluded = _validate_arguments(layer, excluded_classes)
    query = Query(excluded=excluded, softcap=checks.validate_softcap(softcap))
    statistics = _select_primitives(layer).compute_statistics(layer, query)
    return _restore_rows(statistics.sums[Sum.LOG_EXPONENTIALS], layer, batch_shape)


def compute_target_ranks(
    layer: Layer, target: Tensor, excluded_classes: Tensor | None, ignore_index: int
) -> Tensor:
    """Implement `functional.linear_target_rank`."""
    layer, batch_shape, excluded = _validate_arguments(layer, excluded_classes)
    if (primitives := _select_primitives(layer)) is sharded:
        target = placement.gather_argument(layer, "target", target)
    if checks.check_target_type(layer.input, target).is_floating_point():
        raise TypeError(
            f"`target` must contain integer class indices for a rank, got {target.dtype}"
        )
    target = _validate_target(target, layer, batch_shape)
    _check_target_range(target, ignore_index, _get_output_shape(layer)[0])
    row_mask = target != ignore_index
    counts = primitives.count_preceding_classes(layer, target, excluded, row_mask)
    return _restore_rows(torch.where(row_mask, counts + 1, 0), layer, batch_shape)


def compute_top_k(
    layer: Layer, k: int, excluded_classes: Tensor | None = None, upcast: bool = False
) -> tuple[Tensor, Tensor]:
    """Implement `functional.linear_top_k`. With `upcast`, a 16-bit layer returns float32."""
    layer, batch_shape, excluded = _validate_arguments(layer, excluded_classes)
    (class_count,) = _get_output_shape(layer)
    if isinstance(k, float) or not 1 <= k <= class_count:
        raise ValueError(f"`k` must be between 1 and {class_count}, as an integer, got {k}")
    log_probs, classes = _select_primitives(layer).compute_top_k(layer, k, excluded)
    if excluded_classes is not None:  # fewer than `k` classes may remain; 0 classes give NaN
        is_missing = ~(log_probs > -math.inf)
        log_probs = torch.where(is_missing, log_probs.detach(), log_probs)
        classes = classes.masked_fill(is_missing, -1)
    log_probs = log_probs if upcast else _cast_result(log_probs, layer)
    return _restore_rows(log_probs, layer, batch_shape), _restore_rows(classes, layer, batch_shape)


def _restore_rows(result: Tensor, layer: Layer, batch_shape: torch.Size) -> Tensor:
    """Unflatten the rows of `result` to `batch_shape`, with the row sharding of `layer.input`."""
    result = result.reshape((*batch_shape, *result.shape[1:]))
    if _select_primitives(layer) is sharded:
        return placement.distribute_rows(result, layer.input)  # type: ignore[no-any-return]
    return result


def _cast_result(result: Tensor, layer: Layer) -> Tensor:
    return result.to(rowwise.get_result_dtype(layer.input, local.get_matmul_dtype(layer)))


def _get_output_shape(layer: Layer) -> torch.Size:
    """Return (classes,), or (classes, d1, ...) for a K-dimensional loss."""
    return layer.input.shape[-1:] if layer.weight is None else layer.weight.shape[:-1]


def _check_target_range(target: Tensor, ignore_index: int, class_count: int) -> None:
    is_valid = (target == ignore_index) | ((target >= 0) & (target < class_count))
    checks.check_class_indices("target", target, is_valid, class_count)


def _validate_arguments(
    layer: Layer, excluded_classes: Tensor | None
) -> tuple[Layer, torch.Size, Tensor | None]:
    """Return `layer` and `excluded_classes` with flattened rows, and the original batch shape."""
    flat_layer = _validate_layer(layer)
    (class_count,) = _get_output_shape(flat_layer)
    if is_sharded(layer.weight):
        placement.check_layer(layer)
        excluded_classes = placement.gather_argument(layer, "excluded_classes", excluded_classes)
    excluded = checks.validate_excluded_classes(excluded_classes, layer.input, class_count)
    return flat_layer, layer.input.shape[:-1], excluded


def _validate_layer(layer: Layer, allow_extra_dims: bool = False) -> Layer:
    """Validate `layer`, and return it with `input` flattened, unless it is sharded by class."""
    input, weight, bias = layer
    if isinstance(layer, ScoreLayer):
        return _flatten_layer(layer)
    for name, tensor in ("input", input), ("linear_weight", weight), ("linear_bias", bias):
        if tensor is None and name == "linear_bias":
            continue
        if not isinstance(tensor, Tensor) or tensor.dtype not in FLOAT_DTYPES:
            actual = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"`{name}` must be a floating-point tensor, got {actual}")
        if tensor.device != input.device:
            raise ValueError(f"`{name}` is on {tensor.device}, but `input` is on {input.device}")
        if tensor.dtype != input.dtype and (
            torch.float64 in (tensor.dtype, input.dtype) or not tracing.is_autocasting(input.device)
        ):
            raise TypeError(f"`{name}` is {tensor.dtype}, but `input` is {input.dtype}")
    has_valid_ndim = weight.ndim == 2 or (allow_extra_dims and weight.ndim > 2)
    if not has_valid_ndim or input.shape[-1:] != weight.shape[-1:] or 0 in weight.shape:
        raise ValueError(
            "Expected `input` of shape (..., features) and `linear_weight` of shape "
            f"(classes, features), got {tuple(input.shape)} and {tuple(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:-1]:
        raise ValueError(
            f"`linear_bias` must have shape {tuple(weight.shape[:-1])}, got {tuple(bias.shape)}"
        )
    # Flattening an unevenly sharded DTensor would gather it, so `sharded` flattens local rows.
    return layer if _select_primitives(layer) is sharded else _flatten_layer(layer)


def _flatten_layer(layer: Layer) -> Layer:
    input, weight, bias = layer
    return layer if input.ndim == 2 else Layer(input.reshape(-1, input.shape[-1]), weight, bias)


def _validate_target(target: Tensor, layer: Layer, batch_shape: torch.Size) -> Tensor:
    """Validate `target`, flatten its `batch_shape` dimensions, and cast class indices to int64."""
    is_soft = checks.check_target_type(layer.input, target).is_floating_point()
    output_shape = _get_output_shape(layer)
    row_shape = output_shape if is_soft else output_shape[1:]
    if target.shape != (*batch_shape, *row_shape):
        raise ValueError(
            f"A {target.dtype} `target` must have shape {(*batch_shape, *row_shape)}, "
            f"got {tuple(target.shape)}"
        )
    if len(batch_shape) != 1:
        target = target.reshape(math.prod(batch_shape), *row_shape)
    return target if is_soft or target.dtype is torch.int64 else target.long()
