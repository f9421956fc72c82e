"""The output-layer back end that runs torch's matmul and the loss kernel on chunks of rows.

On a CPU, the chunks hold only the rows that affect a result. Finding those rows on a GPU would
synchronize with the host, so a GPU computes every row.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from occ_lightning.ops import native
from occ_lightning.ops.linear import dense
from occ_lightning.ops.linear.query import Query, RowStatistics, Sum, TopK
from occ_lightning.ops.options import Layer, Options, Results, get_compute_dtype, upcast_to_fp32

_CHUNK_BYTES = 48 << 20
# GPU matmuls are efficient only for many rows in whole tiles, so chunks may exceed `_CHUNK_BYTES`.
_GPU_CHUNK_COUNT, _MAX_GPU_CHUNK_ROWS, _GPU_TILE_ROWS = 8, 4096, 128
_DENSE_MEMORY_FACTOR = 6  # the peak number of chunk-sized tensors in `dense`
_MIN_PADDED_CLASSES, _GPU_PITCH_MULTIPLE = 256, 64


class _Chunk(NamedTuple):
    rows: slice | Tensor  # indexes the rows of the batch
    input: Tensor  # (chunk rows, features)
    weight: Tensor  # (classes, features)
    outputs: Tensor  # (chunk rows, classes)
    is_first: bool
    is_only_chunk: bool


def evaluate(
    layer: Layer,
    target: Tensor,
    weight: Tensor | None,
    upstream: Tensor | None,
    options: Options,
    dtype: torch.dtype,
    results: Results,
    gradients: list[Tensor | None],
) -> None:
    """Fill the non-None `results`, and `gradients` of the input, weight and bias of `layer`."""
    loss, classes, totals = results
    chunk_size = get_chunk_size(layer, dtype)
    is_per_row, divisor = options.reduction == "none", None
    active_rows = None
    if native.uses_cpu_kernel(layer.input):
        row_mask = target != options.ignore_index
        if upstream is not None and is_per_row and not options.totals:
            row_mask &= upstream != 0
        active_rows = _find_active_rows(layer, row_mask)
        if active_rows is not None:
            _clear_outputs(active_rows, gradients, loss, totals)
            if classes is not None:
                _decode_rows(layer, (~row_mask).nonzero()[:, 0], options, dtype, classes)
    is_single_call = 0 < len(target if active_rows is None else active_rows) <= chunk_size
    if options.reduction == "mean" and (not is_single_call or upstream is not None):
        # Sum the losses of each chunk, and fold the divisor of the mean into `upstream`.
        options = options._replace(reduction="sum")
        divisor = _compute_divisor(target, weight, options.ignore_index).to(loss.dtype)
        upstream = divisor.reciprocal() if upstream is None else upstream / divisor
    unit_divisor = None if upstream is None else target.new_ones((), dtype=torch.float64)
    needs_grad = any(gradient is not None for gradient in gradients)
    for chunk in _iterate_chunks(layer, dtype, chunk_size, active_rows):
        rows, is_first = chunk.rows, chunk.is_first
        chunk_results = Results(
            loss[rows] if is_per_row else loss if is_first else torch.empty_like(loss),
            None if classes is None else classes[rows],
            totals if is_first or totals is None else torch.empty_like(totals),
        )
        native.run_kernel(
            native.Call(
                chunk.outputs,
                target[rows],
                weight,
                None,
                options,
                chunk_results,
                chunk.outputs if needs_grad else None,  # the gradient overwrites the outputs
                upstream[rows] if is_per_row and upstream is not None else upstream,
                unit_divisor,
            )
        )
        if active_rows is not None:  # indexing with a tensor returned copies
            if is_per_row:
                loss[rows] = chunk_results.loss
            if classes is not None:
                classes[rows] = chunk_results.classes
        if not (is_first or is_per_row):
            loss += chunk_results.loss
        if not is_first and totals is not None:
            totals += chunk_results.totals
        _accumulate_gradients(chunk, *gradients)
    if divisor is not None:
        loss /= divisor


def _decode_rows(
    layer: Layer, row_indices: Tensor, options: Options, dtype: torch.dtype, classes: Tensor
) -> None:
    """Fill `classes` at `row_indices`, without computing a loss or a gradient."""
    options = options._replace(loss=None, totals=False)
    for chunk in _iterate_chunks(layer, dtype, get_chunk_size(layer, dtype), row_indices):
        results = Results(classes=classes.new_empty(len(chunk.outputs)))
        native.run_kernel(native.Call(chunk.outputs, None, None, None, options, results))
        classes[chunk.rows] = results.classes


def _find_active_rows(layer: Layer, row_mask: Tensor | None) -> Tensor | None:
    """Return the indices where `row_mask` is True, or None if every row is to be computed."""
    if row_mask is None or not native.uses_cpu_kernel(layer.input) or row_mask.all():
        return None
    return row_mask.nonzero()[:, 0]


def _clear_outputs(
    active_rows: Tensor | None, gradients: list[Tensor | None], *results: Tensor | None
) -> None:
    """Zero the `gradients` and `results` that chunks of `active_rows` might not overwrite."""
    if active_rows is not None:
        for output in *gradients[: 1 if len(active_rows) else None], *results:
            if output is not None:
                output.zero_()


def _compute_divisor(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    row_mask = target != ignore_index
    if weight is None:
        return row_mask.sum()
    # Clamping is safe, because the kernel reports an out-of-bounds `target`.
    return (weight[target.clamp(0, len(weight) - 1)] * row_mask).sum()


def compute_statistics(layer: Layer, query: Query, dtype: torch.dtype) -> RowStatistics:
    row_count = len(layer.input)
    sums = layer.input.new_zeros((len(Sum), row_count), dtype=get_compute_dtype(dtype))
    max_scores = sums.new_zeros(row_count if query.needs_argmax else 0)
    classes = torch.zeros_like(max_scores, dtype=torch.int64)
    for chunk in _iterate_dense_chunks(layer, dtype, _find_active_rows(layer, query.row_mask)):
        rows = chunk.rows
        statistics = dense.compute_statistics(
            upcast_to_fp32(chunk.outputs), _select_query_rows(query, rows)
        )
        sums[:, rows] = statistics.sums
        if query.needs_argmax:
            max_scores[rows], classes[rows] = statistics.max_scores, statistics.classes
    return RowStatistics(sums, max_scores, classes)


def compute_statistics_gradients(
    layer: Layer,
    query: Query,
    sums: Tensor,
    upstream: Tensor,
    dtype: torch.dtype,
    gradients: list[Tensor | None],
) -> None:
    """Fill the non-None `gradients` of `layer`, given the `upstream` gradient of `sums`.

    In `sums`, a logarithm of -inf has been replaced by +inf, so that its terms are 0. A back end
    may skip any row whose `upstream` is all 0.
    """
    active_rows = _find_active_rows(layer, upstream.any(0))
    _clear_outputs(active_rows, gradients)
    for chunk in _iterate_dense_chunks(layer, dtype, active_rows):
        rows = chunk.rows
        chunk.outputs.copy_(
            _compute_score_gradient(
                upcast_to_fp32(chunk.outputs),
                _select_query_rows(query, rows),
                sums[:, rows, None],
                upstream[:, rows, None],
            )
        )
        _accumulate_gradients(chunk, *gradients)


def _compute_score_gradient(scores: Tensor, query: Query, sums: Tensor, upstream: Tensor) -> Tensor:
    scores = dense.apply_softcap(scores, query.softcap)
    other_scores = dense.mask_classes(scores, dense.join_classes(query.target, query.excluded))
    gradient = (
        (other_scores - sums[Sum.LOG_EXPONENTIALS]).exp_().mul_(upstream[Sum.LOG_EXPONENTIALS])
    )
    if query.needs_squares:
        squares = (2 * other_scores).sub_(sums[Sum.LOG_SQUARES]).exp_()
        gradient.addcmul_(squares, upstream[Sum.LOG_SQUARES], value=2)
    if query.needs_score_sum:
        class_weight = scores.new_ones(()) if query.class_weight is None else query.class_weight
        gradient.addcmul_(class_weight, upstream[Sum.WEIGHTED_SCORES])
    if query.target is not None:
        index = query.target.clamp(0, scores.shape[1] - 1)[:, None]
        gradient.scatter_add_(
            1, index, upstream[Sum.TARGET_SCORE] * (index == query.target[:, None])
        )
    if query.softcap:
        gradient.mul_((scores / query.softcap).square_().neg_().add_(1))
    return gradient.masked_fill_((upstream == 0).all(0), 0)  # clears the NaNs of ignored rows


def compute_target_scores(layer: Layer, target: Tensor, dtype: torch.dtype) -> Tensor:
    """Return each row's score of `target`, or 0, rounded as in `count_preceding_classes`."""
    return torch.cat(
        [
            dense.gather_scores(upcast_to_fp32(chunk.outputs), target[chunk.rows])
            for chunk in _iterate_dense_chunks(layer, dtype)
        ]
    )


def count_preceding_classes(
    layer: Layer,
    target: Tensor,
    target_scores: Tensor | None,
    excluded: Tensor | None,
    row_mask: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Apply `dense.count_preceding_classes`. `target_scores` is None except for a shard.

    The count of a row whose `row_mask` is False is never read.
    """
    # The rounding of a matmul can depend on its row count, so a shard, whose `target_scores` come
    # from chunks of all rows, ignores `row_mask`.
    active_rows = _find_active_rows(layer, row_mask if target_scores is None else None)
    counts = torch.zeros_like(target, memory_format=torch.contiguous_format)
    for chunk in _iterate_dense_chunks(layer, dtype, active_rows):
        counts[chunk.rows] = dense.count_preceding_classes(
            chunk.outputs, *_select_rows(chunk.rows, target, target_scores, excluded)
        )
    return counts


def compute_top_k(layer: Layer, k: int, excluded: Tensor | None, dtype: torch.dtype) -> TopK:
    chunks = [
        dense.compute_top_k(upcast_to_fp32(chunk.outputs), k, *_select_rows(chunk.rows, excluded))
        for chunk in _iterate_top_k_chunks(layer, dtype, excluded)
    ]
    return TopK(*map(torch.cat, zip(*chunks, strict=True)))


def compute_top_k_gradients(
    layer: Layer,
    classes: Tensor,
    excluded: Tensor | None,
    upstream: Tensor,
    dtype: torch.dtype,
    gradients: list[Tensor | None],
) -> None:
    """Fill `gradients` by backpropagating through `log_softmax(1).gather(1, classes)`."""
    active_rows = _find_active_rows(layer, upstream.any(1))
    _clear_outputs(active_rows, gradients)
    for chunk in _iterate_top_k_chunks(layer, dtype, excluded, active_rows):
        _overwrite_with_top_k_gradient(
            chunk.outputs, *_select_rows(chunk.rows, classes, excluded, upstream)
        )
        _accumulate_gradients(chunk, *gradients)


def _overwrite_with_top_k_gradient(
    outputs: Tensor, classes: Tensor, excluded: Tensor | None, upstream: Tensor
) -> None:
    gradient = dense.mask_classes(upcast_to_fp32(outputs), excluded)
    # The clamps make a row without any finite score contribute 0.
    shift = gradient.amax(1, keepdim=True).nan_to_num(math.nan, math.inf, 0)
    row_sums = gradient.sub_(shift).exp_().sum(1, keepdim=True).clamp(min=1)
    gradient.mul_(-upstream.sum(1, keepdim=True) / row_sums)
    outputs.copy_(gradient.scatter_add_(1, classes.clamp(min=0), upstream))


def _select_rows(rows: slice | Tensor, *tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor[rows] for tensor in tensors]


def _select_query_rows(query: Query, rows: slice | Tensor) -> Query:
    target, excluded = _select_rows(rows, query.target, query.excluded)
    return query._replace(target=target, excluded=excluded, row_mask=None)


def _iterate_dense_chunks(
    layer: Layer, dtype: torch.dtype, row_indices: Tensor | None = None
) -> Iterator[_Chunk]:
    """Iterate over chunks whose size accounts for the float32 temporaries of `dense`."""
    memory_factor = _DENSE_MEMORY_FACTOR * (2 if dtype.itemsize == 2 else 1)
    return _iterate_chunks(layer, dtype, get_chunk_size(layer, dtype, memory_factor), row_indices)


def _iterate_top_k_chunks(
    layer: Layer, dtype: torch.dtype, excluded: Tensor | None, row_indices: Tensor | None = None
) -> Iterator[_Chunk]:
    """Iterate over top-k chunks. Without `excluded`, the only temporary is a float32 upcast."""
    memory_factor = (3 if dtype.itemsize == 2 else 1) if excluded is None else _DENSE_MEMORY_FACTOR
    return _iterate_chunks(layer, dtype, get_chunk_size(layer, dtype, memory_factor), row_indices)


def get_chunk_size(layer: Layer, dtype: torch.dtype, memory_factor: int = 1) -> int:
    """Return the rows per chunk, assuming a peak memory of `memory_factor` times `outputs`."""
    row_count = layer.input.shape[0]
    class_count, feature_count = layer.weight.shape
    values_per_row = memory_factor * class_count
    if native.uses_cpu_kernel(
        layer.input
    ):  # a chunk may gather its input, and scatter its gradient
        values_per_row += 2 * feature_count
    max_rows = max(1, _CHUNK_BYTES // (values_per_row * dtype.itemsize))
    if not native.uses_cpu_kernel(layer.input):
        max_rows = max(max_rows, min(-(-row_count // _GPU_CHUNK_COUNT), _MAX_GPU_CHUNK_ROWS))
    chunk_count = -(-row_count // max_rows)
    size = -(-row_count // chunk_count)
    return size if layer.input.is_cpu else min(row_count, _round_up(size, _GPU_TILE_ROWS))


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _iterate_chunks(
    layer: Layer, dtype: torch.dtype, chunk_size: int, row_indices: Tensor | None = None
) -> Iterator[_Chunk]:
    """Yield chunks of `row_indices`, or of all rows. Their `outputs` all alias one buffer."""
    row_count = len(layer.input if row_indices is None else row_indices)
    chunk_size = max(1, min(chunk_size, row_count))
    input, weight = layer.input.detach(), layer.weight.detach().to(dtype)
    bias = None if layer.bias is None else layer.bias.detach().to(dtype)
    class_count = len(weight)
    # Fast GPU matmuls require 16-byte aligned rows, but fuse the bias only into unpadded rows.
    is_aligned = class_count * dtype.itemsize % 16 == 0
    is_padded = (
        not (native.uses_cpu_kernel(input) or is_aligned) and class_count >= _MIN_PADDED_CLASSES
    )
    pitch = _round_up(class_count, _GPU_PITCH_MULTIPLE) if is_padded else class_count
    buffer = weight.new_empty_strided((chunk_size, class_count), (pitch, 1))
    for start in range(0, row_count, chunk_size):
        row_slice = slice(start, start + chunk_size)
        rows = row_slice if row_indices is None else row_indices[row_slice]
        chunk_input = (input[rows] if isinstance(rows, slice) else input.index_select(0, rows)).to(
            dtype
        )
        outputs = buffer if len(chunk_input) == chunk_size else buffer[: len(chunk_input)]
        if bias is None:
            torch.mm(chunk_input, weight.T, out=outputs)
        else:
            torch.addmm(bias, chunk_input, weight.T, out=outputs)
        yield _Chunk(rows, chunk_input, weight, outputs, start == 0, chunk_size >= row_count)


def _accumulate_gradients(
    chunk: _Chunk,
    input_gradient: Tensor | None,
    weight_gradient: Tensor | None,
    bias_gradient: Tensor | None,
) -> None:
    """Backpropagate through the layer. `chunk.outputs` holds the gradient of the outputs."""
    rows, input, weight, gradient, is_first, is_only_chunk = chunk
    if input_gradient is not None:
        if isinstance(rows, slice):
            _add_product(input_gradient[rows], gradient, weight, is_first=True, is_partial=False)
        else:
            input_gradient.index_copy_(0, rows, (gradient @ weight).to(input_gradient.dtype))
    if weight_gradient is not None:
        _add_product(weight_gradient, gradient.T, input, is_first, is_partial=not is_only_chunk)
    if bias_gradient is not None:
        is_cast = gradient.dtype != bias_gradient.dtype
        for block in gradient.split(_get_block_size(gradient) if is_cast else len(gradient)):
            column_sums = block.sum(0, dtype=bias_gradient.dtype)
            (bias_gradient.copy_ if is_first else bias_gradient.add_)(column_sums)
            is_first = False


def _add_product(
    total: Tensor, left: Tensor, right: Tensor, is_first: bool, is_partial: bool
) -> None:
    """Add `left @ right` to `total`, or overwrite `total` if `is_first`.

    If `is_partial`, the product is one of several terms, and is not rounded to 16 bits.
    """
    beta = 0 if is_first else 1
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=beta)
    elif total.dtype is torch.float32 and _supports_float32_output(left):
        torch.addmm(total, left, right, total.dtype, beta=beta, out=total)
    else:
        size = _get_block_size(total)
        for total_block, left_block in zip(total.split(size), left.split(size), strict=True):
            product = left_block @ right
            (total_block.copy_ if is_first else total_block.add_)(product)
            if is_partial:  # `addmm_` subtracts before rounding, so this adds the rounding error
                total_block.add_(product.addmm_(left_block, right, beta=-1))


def _get_block_size(matrix: Tensor) -> int:
    """Return the row count of a block of `matrix`, which bounds the memory of a CPU cast."""
    return max(1, (_CHUNK_BYTES // 32) // matrix.shape[1]) if matrix.is_cpu else len(matrix)


def _supports_float32_output(operand: Tensor) -> bool:
    """Return whether `torch.addmm` accepts `out_dtype=torch.float32` for this 16-bit `operand`."""
    if not operand.is_cuda or torch.cuda.get_device_capability(operand.device) < (8, 0):
        return False
    return operand.dtype is torch.bfloat16 or not torch.backends.cuda.matmul.allow_fp16_accumulation
