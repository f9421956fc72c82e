"""The kernels that recompute the scores and multiply their gradient by the input or the weight."""

import triton
import triton.language as tl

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
from occ_lightning.ops.linear.triton.kernels.statistics import (
    LOG_EXPONENTIALS,
    LOG_SQUARES,
    TARGET_SCORE,
    WEIGHTED_SCORES,
)


@triton.jit
def _load_sum(
    sums: tl.tensor, index: tl.constexpr, rows: tl.tensor, row_count: tl.tensor, other: tl.constexpr
) -> tl.tensor:
    return tl.load(sums + index * row_count.to(tl.int64) + rows, rows >= 0, other)


@triton.jit
def _load_coefficients(
    sources: tl.tuple, rows: tl.tensor, row_count: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return each row's `logsumexp`, `exponential_upstream` and `target_upstream`."""
    sums, upstream, scale = sources
    return (
        _load_sum(sums, LOG_EXPONENTIALS, rows, row_count, INFINITY),
        scale * _load_sum(upstream, LOG_EXPONENTIALS, rows, row_count, 0.0),
        scale * _load_sum(upstream, TARGET_SCORE, rows, row_count, 0.0),
    )


@triton.jit
def _compute_probabilities(operands: tl.tuple, log_probs: tl.tensor) -> tl.tensor:
    if operands.input.dtype.element_ty == tl.float32:
        # The forward pass used a different tile shape, so rounding may make `log_probs` positive.
        log_probs = tl.where(log_probs > 0, 0.0, log_probs)
    return exponentiate(log_probs)


@triton.jit
def _compute_score_gradient(
    operands: tl.tuple,
    scores: tl.tensor,
    sources: tl.tuple,
    coefficients: tl.tuple,
    rows: tl.tensor,
    targets: tl.tensor,
    start: tl.tensor,
    row_count: tl.tensor,
    class_count: tl.tensor,
    IS_PLAIN: tl.constexpr,
) -> tl.tensor:
    """Return `scale` times the gradient of the uncapped `scores`."""
    sums, upstream, scale = sources
    logsumexp, exponential_upstream, target_upstream = coefficients
    if not IS_PLAIN:
        scores = apply_softcap(scores, operands.softcap)
    gradient = exponential_upstream * _compute_probabilities(operands, scores - logsumexp)
    if not IS_PLAIN:  # noqa: SIM102 (a compile-time and a run-time condition)
        if operands.needs_squares:
            log_squares = _load_sum(sums, LOG_SQUARES, rows, row_count, INFINITY)
            square_upstream = 2 * scale * _load_sum(upstream, LOG_SQUARES, rows, row_count, 0.0)
            gradient += square_upstream * _compute_probabilities(operands, 2 * scores - log_squares)
    gradient = mask_classes(operands, gradient, 0.0, rows, start, row_count, class_count)
    gradient = tl.where(get_columns(scores) == targets - start, target_upstream, gradient)
    if not IS_PLAIN:
        if operands.needs_score_sum:
            sum_upstream = scale * _load_sum(upstream, WEIGHTED_SCORES, rows, row_count, 0.0)
            gradient += sum_upstream * load_class_values(operands.class_weight, start, scores)
        if operands.softcap != 0:
            tanh = scores * (1 / operands.softcap)
            gradient *= 1 - tanh * tanh
    return gradient


@triton.jit
def _store_gradient(
    output: tl.tuple,
    gradient: tl.tensor,
    indices: tl.tensor,
    count: tl.tensor,
    feature_count: tl.tensor,
    is_continued: tl.tensor,
) -> None:
    """Store the rows `indices` in `range(count)`. If `is_continued`, add to the partial sums."""
    offsets, mask = get_vector_offsets(
        tl.program_id(1).to(tl.int64) * count + indices,
        (indices >= 0) & (indices < count),
        feature_count,
        gradient.shape[1],
    )
    if output.is_rounded:
        tl.store(output.rounded + offsets, gradient.to(output.rounded.dtype.element_ty), mask)
    else:
        if is_continued:
            gradient += tl.load(output.partials + offsets, mask, 0.0)
        tl.store(output.partials + offsets, gradient, mask)


@define_kernel
def accumulate_input_gradient(
    operands: tl.tuple,
    row_count: tl.int32,
    feature_count: tl.int32,
    class_count: tl.int32,
    first_class: tl.int32,
    sums: tl.tensor,
    upstream: tl.tensor,
    row_scales: tl.tensor,
    output: tl.tuple,
    FEATURES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> None:
    """Add the input's gradient from a split of the chunk to `output`."""
    first_position = tl.program_id(0) * BLOCK_ROWS
    if tl.load(operands.row_indices + first_position) < 0:
        return
    indices = load_row_indices(operands.row_indices, first_position, row_count, BLOCK_ROWS)
    input = load_vectors(operands.input, indices, indices >= 0, feature_count, FEATURES)
    rows = indices[:, None]
    targets = load_targets(operands, rows, class_count, first_class)
    scale = tl.load(row_scales + rows, rows >= 0, 1.0) if input.dtype == tl.float16 else 1.0
    sources = sums, upstream, scale
    coefficients = _load_coefficients(sources, rows, row_count)
    input_gradient = tl.full([BLOCK_ROWS, FEATURES], 0.0, tl.float32)
    begin, end = get_split_range(class_count, BLOCK_CLASSES)
    for start in range(begin, end, BLOCK_CLASSES):
        weight = load_weights(operands, start, class_count, feature_count, FEATURES, BLOCK_CLASSES)
        scores = compute_scores(operands, input, weight, indices, start, class_count, feature_count)
        gradient = _compute_score_gradient(
            operands,
            scores,
            sources,
            coefficients,
            rows,
            targets,
            start,
            row_count,
            class_count,
            False,
        )
        input_gradient = multiply(gradient, weight, input_gradient)
    input_gradient *= 1 / scale
    _store_gradient(output, input_gradient, indices, row_count, feature_count, first_class > 0)


@define_kernel
def store_class_gradients(
    operands: tl.tuple,
    row_count: tl.int32,
    feature_count: tl.int32,
    class_count: tl.int32,
    first_class: tl.int32,
    sums: tl.tensor,
    upstream: tl.tensor,
    global_scale: tl.tensor,
    active_count: tl.tensor,
    output: tl.tuple,
    bias_partials: tl.tensor,
    needs_weight_gradient: tl.int32,
    needs_bias_gradient: tl.int32,
    FEATURES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
    IS_PLAIN: tl.constexpr,
) -> None:
    """Store the gradients of a block of classes, from a split of the `active_count` rows."""
    start = tl.program_id(0) * BLOCK_CLASSES
    weight = load_weights(operands, start, class_count, feature_count, FEATURES, BLOCK_CLASSES)
    scale = tl.load(global_scale) if weight.dtype == tl.float16 else 1.0
    sources = sums, upstream, scale
    weight_gradient = tl.full([BLOCK_CLASSES, FEATURES], 0.0, tl.float32)
    bias_terms = tl.full([BLOCK_ROWS, BLOCK_CLASSES], 0.0, tl.float32)
    begin, end = get_split_range(tl.load(active_count).to(tl.int32), BLOCK_ROWS)
    for position in range(begin, end, BLOCK_ROWS):
        indices = load_row_indices(operands.row_indices, position, end, BLOCK_ROWS)
        input = load_vectors(operands.input, indices, indices >= 0, feature_count, FEATURES)
        rows = indices[:, None]
        targets = load_targets(operands, rows, class_count, first_class)
        coefficients = _load_coefficients(sources, rows, row_count)
        scores = compute_scores(operands, input, weight, indices, start, class_count, feature_count)
        gradient = _compute_score_gradient(
            operands,
            scores,
            sources,
            coefficients,
            rows,
            targets,
            start,
            row_count,
            class_count,
            IS_PLAIN,
        )
        if needs_bias_gradient != 0:
            bias_terms += gradient
        weight_gradient = multiply(tl.trans(gradient.to(input.dtype)), input, weight_gradient)
    classes = start + tl.arange(0, BLOCK_CLASSES)
    if needs_weight_gradient != 0:
        weight_gradient *= 1 / scale
        _store_gradient(output, weight_gradient, classes, class_count, feature_count, False)
    if needs_bias_gradient != 0:
        offsets = tl.program_id(1).to(tl.int64) * class_count + classes
        tl.store(bias_partials + offsets, tl.sum(bias_terms, 0) / scale, classes < class_count)
