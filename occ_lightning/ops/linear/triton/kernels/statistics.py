"""The kernels of `RowStatistics`: an online softmax for each split of the classes, and a merge."""

import triton
import triton.language as tl

from occ_lightning.ops.linear.query import Sum
from occ_lightning.ops.linear.triton.kernels.scores import (
    INFINITY,
    apply_softcap,
    compute_scores,
    define_kernel,
    exponentiate,
    get_columns,
    get_split_range,
    get_vector_offsets,
    load_class_values,
    load_row_indices,
    load_targets,
    load_vectors,
    load_weights,
    mask_classes,
    multiply,
)

LOG_EXPONENTIALS, LOG_SQUARES, TARGET_SCORE, WEIGHTED_SCORES = (tl.constexpr(int(x)) for x in Sum)
_FLOAT16_SCALE = tl.constexpr(2.0**15)  # keeps small exponentials from underflowing in float16


@triton.jit
def _get_shift(max_scores: tl.tensor) -> tl.tensor:
    """Return the value to subtract from scores, which is finite to avoid `inf - inf`."""
    return tl.where(tl.abs(max_scores) == INFINITY, 0.0, max_scores)


@triton.jit
def _update_argmax(
    max_scores: tl.tensor, argmax: tl.tensor, scores: tl.tensor, classes: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    is_better = (scores > max_scores) | ((scores == max_scores) & (classes < argmax))
    return tl.where(is_better, scores, max_scores), tl.where(is_better, classes, argmax)


@define_kernel
def accumulate_statistics(
    operands: tl.tuple,
    row_count: tl.int32,
    feature_count: tl.int32,
    class_count: tl.int32,
    first_class: tl.int32,
    partials: tl.tuple,
    tile_maxima: tl.tensor,
    tile_count: tl.int32,
    FEATURES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
    HAS_JACOBIAN: tl.constexpr,
) -> None:
    """Add a split of the chunk to `partials`. If `tile_count > 0`, store each tile's maxima.

    `HAS_JACOBIAN` requires `launch.is_plain_query`.
    """
    first_position = tl.program_id(0) * BLOCK_ROWS
    if tl.load(operands.row_indices + first_position) < 0:
        return
    rows = load_row_indices(operands.row_indices, first_position, row_count, BLOCK_ROWS)
    input = load_vectors(operands.input, rows, rows >= 0, feature_count, FEATURES)
    targets = load_targets(operands, rows, class_count, first_class)[:, None]
    offsets = tl.program_id(1).to(tl.int64) * row_count + rows
    is_continued = tl.where(first_class > 0, rows, -1) >= 0
    other_max = tl.load(partials.other_max + offsets, is_continued, -INFINITY)
    exponential_sum = tl.load(partials.exponential_sum + offsets, is_continued, 0.0)
    square_sum = tl.load(partials.square_sum + offsets, is_continued, 0.0)
    score_sum = tl.load(partials.score_sum + offsets, is_continued, 0.0)
    argmax = tl.load(partials.argmax + offsets, is_continued, 0)
    weight_sum = tl.full([BLOCK_ROWS, FEATURES], 0.0, tl.float32)
    scale: tl.constexpr = _FLOAT16_SCALE if input.dtype == tl.float16 else 1.0
    previous_max = other_max

    begin, end = get_split_range(class_count, BLOCK_CLASSES)
    for start in range(begin, end, BLOCK_CLASSES):
        weight = load_weights(operands, start, class_count, feature_count, FEATURES, BLOCK_CLASSES)
        scores = compute_scores(operands, input, weight, rows, start, class_count, feature_count)
        columns = get_columns(scores)
        if not HAS_JACOBIAN:
            scores = apply_softcap(scores, operands.softcap)
            if operands.needs_score_sum:
                terms = scores * load_class_values(operands.class_weight, start, scores)
                score_sum += tl.sum(tl.where(columns < class_count - start, terms, 0.0), 1)
        scores = mask_classes(
            operands, scores, -INFINITY, rows[:, None], start, row_count, class_count
        )
        scores = tl.where(columns == targets - start, -INFINITY, scores)
        tile_other_max = tl.max(scores, 1)
        if operands.needs_argmax:
            is_max = scores == tile_other_max[:, None]
            tile_argmax = first_class + start + tl.min(tl.where(is_max, columns, BLOCK_CLASSES), 1)
            argmax = tl.where(tile_other_max > other_max, tile_argmax, argmax)
        if not HAS_JACOBIAN:  # noqa: SIM102 (a compile-time and a run-time condition)
            if tile_count > 0:
                tile = (first_class + start) // BLOCK_CLASSES
                maxima = tl.where(tile_other_max == tile_other_max, tile_other_max, INFINITY)
                tl.store(tile_maxima + rows.to(tl.int64) * tile_count + tile, maxima, rows >= 0)
        new_max = tl.maximum(other_max, tile_other_max)
        shift = _get_shift(new_max)
        correction = exponentiate(other_max - shift)
        exponentials = exponentiate(scores - shift[:, None])
        other_max = new_max
        exponential_sum = exponential_sum * correction + tl.sum(exponentials, 1)
        if HAS_JACOBIAN:
            weight_sum = multiply(exponentials * scale, weight, weight_sum * correction[:, None])
        elif operands.needs_squares:
            tile_square_sum = tl.sum(exponentials * exponentials, 1)
            square_sum = square_sum * correction * correction + tile_square_sum

    if HAS_JACOBIAN:
        vector_offsets, mask = get_vector_offsets(offsets, rows >= 0, feature_count, FEATURES)
        pointers = partials.weight_sum + vector_offsets
        weight_sum *= 1 / scale
        if first_class > 0:
            previous_scale = exponentiate(previous_max - _get_shift(other_max))
            weight_sum += previous_scale[:, None] * tl.load(pointers, mask, 0.0)
        tl.store(pointers, weight_sum, mask)
    tl.debug_barrier()  # all threads of a row must load `partials` before any thread stores
    tl.store(partials.other_max + offsets, other_max, rows >= 0)
    tl.store(partials.exponential_sum + offsets, exponential_sum, rows >= 0)
    tl.store(partials.square_sum + offsets, square_sum, rows >= 0)
    tl.store(partials.score_sum + offsets, score_sum, rows >= 0)
    tl.store(partials.argmax + offsets, argmax, rows >= 0)


@define_kernel
def merge_statistics(
    partials: tl.tuple,
    row_indices: tl.tensor,
    target: tl.tensor,
    sums: tl.tensor,
    max_scores: tl.tensor,
    classes: tl.tensor,
    jacobian: tl.tensor,
    row_count: tl.int32,
    class_count: tl.int32,
    jacobian_width: tl.int32,
    split_count: tl.int32,
    needs_squares: tl.int32,
    needs_argmax: tl.int32,
    FEATURES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Combine the splits in order. `sums` must already hold the targets' scores."""
    rows = load_row_indices(row_indices, tl.program_id(0) * BLOCK_ROWS, row_count, BLOCK_ROWS)
    is_row, offsets = rows >= 0, rows.to(tl.int64)
    other_max = tl.full([BLOCK_ROWS], -INFINITY, tl.float32)
    exponential_sum = tl.full([BLOCK_ROWS], 0.0, tl.float32)
    square_sum, score_sum = exponential_sum, exponential_sum
    argmax = tl.full([BLOCK_ROWS], 0, tl.int32)
    weight_sum = tl.full([BLOCK_ROWS, FEATURES], 0.0, tl.float32)
    for _ in range(split_count):
        split_max = tl.load(partials.other_max + offsets, is_row, 0.0)
        split_argmax = tl.load(partials.argmax + offsets, is_row, 0)
        new_max, argmax = _update_argmax(other_max, argmax, split_max, split_argmax)
        shift = _get_shift(new_max)
        correction, scale = exponentiate(other_max - shift), exponentiate(split_max - shift)
        other_max = new_max
        exponential_sum *= correction
        exponential_sum += scale * tl.load(partials.exponential_sum + offsets, is_row, 0.0)
        square_sum *= correction * correction
        square_sum += scale * scale * tl.load(partials.square_sum + offsets, is_row, 0.0)
        score_sum += tl.load(partials.score_sum + offsets, is_row, 0.0)
        weight_sum *= correction[:, None]
        weight_sum += scale[:, None] * load_vectors(
            partials.weight_sum, offsets, is_row, jacobian_width, FEATURES
        )
        offsets += row_count

    shift, pitch = _get_shift(other_max), row_count.to(tl.int64)
    tl.store(sums + LOG_EXPONENTIALS * pitch + rows, shift + tl.log(exponential_sum), is_row)
    tl.store(sums + WEIGHTED_SCORES * pitch + rows, score_sum, is_row)
    if needs_squares != 0:
        tl.store(sums + LOG_SQUARES * pitch + rows, 2 * shift + tl.log(square_sum), is_row)
    if needs_argmax != 0:
        targets = tl.load(target + rows, is_row, -1)
        target_scores = tl.load(sums + TARGET_SCORE * pitch + rows, is_row, 0.0)
        is_class = (targets >= 0) & (targets < class_count)
        max_score, argmax = _update_argmax(
            other_max,
            argmax,
            tl.where(is_class, target_scores, -INFINITY),
            tl.where(is_class, targets, class_count).to(tl.int32),
        )
        nan_check = exponential_sum + tl.abs(target_scores)  # unlike `tl.max`, propagates NaN
        is_number = nan_check == nan_check
        tl.store(max_scores + rows, tl.where(is_number, max_score, nan_check), is_row)
        tl.store(classes + rows, tl.where(is_number, argmax, -1).to(tl.int64), is_row)
    divisors = tl.where(exponential_sum == 0, 1.0, exponential_sum)[:, None]
    columns = get_columns(weight_sum)
    pointers = jacobian + rows.to(tl.int64)[:, None] * jacobian_width + columns
    tl.store(pointers, weight_sum / divisors, is_row[:, None] & (columns < jacobian_width))
