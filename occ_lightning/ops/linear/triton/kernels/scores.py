"""Loads operands, and computes and masks a tile of scores.

A tile has `rows` of shape (BLOCK_ROWS, 1), in which -1 is padding, and the classes from `start`.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from occ_lightning.ops.linear.triton import arguments

INFINITY = tl.constexpr(float("inf"))
_LOG2_E = tl.constexpr(1.4426950408889634)
_FEATURE_MULTIPLE = tl.constexpr(arguments.FEATURE_MULTIPLE)
_FLOAT32_BLOCK = tl.constexpr(32)
_WORD_BITS = tl.constexpr(arguments.WORD_BITS)
# "bf16x6" splits each float32 into three bfloat16 values, which keeps its 24 bits on tensor cores.
# Triton's interpreter does not implement "bf16x6".
_FLOAT32_PRECISION = tl.constexpr("ieee" if triton.knobs.runtime.interpret else "bf16x6")


def define_kernel(function: Callable[..., None]) -> Any:
    """Apply `triton.jit`, without variants for integer values or for the alignment of `*_view`."""
    annotations = inspect.get_annotations(function)
    return triton.jit(
        function,
        do_not_specialize=[
            name
            for name, annotation in annotations.items()
            if annotation is tl.int32 or annotation is tl.int64 or name.endswith("_view")
        ],
    )


@triton.jit
def exponentiate(values: tl.tensor) -> tl.tensor:
    """Return `exp(values)`. `tl.exp` uses extra instructions to support subnormal results."""
    return tl.exp2(values * _LOG2_E)


@triton.jit
def multiply(left: tl.tensor, right: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    """Return `accumulator + left @ right`, with `left` rounded to the dtype of `right`."""
    if right.dtype == tl.float32:
        result = tl.dot(left, right, accumulator, input_precision=_FLOAT32_PRECISION)
    else:
        result = tl.dot(left.to(right.dtype), right, accumulator)
    return result


@triton.jit
def load_row_indices(
    row_indices: tl.tensor, start: tl.tensor, end: tl.tensor, BLOCK_ROWS: tl.constexpr
) -> tl.tensor:
    positions = start + tl.arange(0, BLOCK_ROWS)
    return tl.load(row_indices + positions, positions < end, -1).to(tl.int32)


@triton.jit
def get_vector_offsets(
    indices: tl.tensor,
    mask: tl.tensor,
    feature_count: tl.tensor,
    FEATURES: tl.constexpr,
    first_feature: tl.tensor = 0,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets and the mask of the rows `indices` in a matrix of padded features."""
    width = (feature_count + (_FEATURE_MULTIPLE - 1)) // _FEATURE_MULTIPLE * _FEATURE_MULTIPLE
    columns = first_feature + tl.arange(0, FEATURES)[None, :]
    return indices.to(tl.int64)[:, None] * width + columns, mask[:, None] & (columns < width)


@triton.jit
def load_vectors(
    matrix: tl.tensor,
    indices: tl.tensor,
    mask: tl.tensor,
    feature_count: tl.tensor,
    FEATURES: tl.constexpr,
    first_feature: tl.tensor = 0,
) -> tl.tensor:
    """Return the rows `indices` of an operand, with zeros where `mask` is False."""
    offsets, element_mask = get_vector_offsets(
        indices, mask, feature_count, FEATURES, first_feature
    )
    return tl.load(matrix + offsets, element_mask, 0.0)


@triton.jit
def load_targets(
    operands: tl.tuple, rows: tl.tensor, class_count: tl.tensor, first_class: tl.tensor
) -> tl.tensor:
    """Return each row's target, as -1 or `class_count` if it is before or after the chunk."""
    targets = tl.load(operands.target + rows, rows >= 0, -1) - first_class
    return tl.minimum(tl.maximum(targets, -1), class_count).to(tl.int32)


@triton.jit
def get_split_range(count: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the part of `range(count)` for this program's index on grid axis 1."""
    size = ((count + (BLOCK - 1)) // BLOCK + tl.num_programs(1) - 1) // tl.num_programs(1) * BLOCK
    begin = tl.program_id(1) * size
    return begin, tl.minimum(begin + size, count)


@triton.jit
def get_columns(tile: tl.tensor) -> tl.tensor:
    return tl.arange(0, tile.shape[1])[None, :]


@triton.jit
def load_class_values(values: tl.tensor, start: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Load the padded `values` of the classes of `tile`. Omitting the mask vectorizes the load."""
    # Adding the columns to `values` first would keep one address per column in registers.
    return tl.load(values + (start // tile.shape[1] * tile.shape[1] + get_columns(tile)))


@triton.jit
def load_weights(
    operands: tl.tuple,
    start: tl.tensor,
    class_count: tl.tensor,
    feature_count: tl.tensor,
    FEATURES: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> tl.tensor:
    classes = start + tl.arange(0, BLOCK_CLASSES)
    return load_vectors(operands.weight, classes, classes < class_count, feature_count, FEATURES)


@triton.jit
def _multiply_vectors(
    operands: tl.tuple,
    input: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    class_mask: tl.tensor,
    feature_count: tl.tensor,
) -> tl.tensor:
    """Return `input @ weight.T` for the 1-D indices `rows` and `classes`."""
    product = tl.full([input.shape[0], weight.shape[0]], 0.0, tl.float32)
    if input.dtype == tl.float32:
        # Load `_FLOAT32_BLOCK` features at a time: whole "bf16x6" vectors would spill registers.
        for block in range((feature_count + (_FLOAT32_BLOCK - 1)) // _FLOAT32_BLOCK):
            first = block * _FLOAT32_BLOCK
            left = load_vectors(
                operands.input, rows, rows >= 0, feature_count, _FLOAT32_BLOCK, first
            )
            right = load_vectors(
                operands.weight, classes, class_mask, feature_count, _FLOAT32_BLOCK, first
            )
            product = multiply(left, tl.trans(right), product)
    else:
        product = multiply(input, tl.trans(weight), product)
    return product


@triton.jit
def compute_scores(
    operands: tl.tuple,
    input: tl.tensor,
    weight: tl.tensor,
    indices: tl.tensor,
    start: tl.tensor,
    class_count: tl.tensor,
    feature_count: tl.tensor,
) -> tl.tensor:
    """Return the uncapped scores of the rows `indices` and the classes from `start`.

    The `has_bias` branch keeps the bias out of the matmul's accumulator, so that every kernel
    rounds a score identically.
    """
    classes = start + tl.arange(0, weight.shape[0])
    scores = _multiply_vectors(
        operands, input, weight, indices, classes, classes < class_count, feature_count
    )
    if operands.has_bias:
        scores += load_class_values(operands.bias, start, scores)
    return scores


@triton.jit
def apply_softcap(scores: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    if softcap != 0:
        scores = softcap * _compute_tanh(scores * (1 / softcap))
    return scores


@triton.jit
def _compute_tanh(values: tl.tensor) -> tl.tensor:
    """Return `tanh(values)`, with a Taylor series near 0 to avoid catastrophic cancellation."""
    squares = values * values
    series = 1 + squares * (
        -1 / 3 + squares * (2 / 15 + squares * (-17 / 315 + squares * (62 / 2835)))
    )
    return tl.where(squares < 1 / 16, values * series, 1 - 2 / (exponentiate(2 * values) + 1))


@triton.jit
def _get_bit_index(classes: tl.tensor, word: tl.tensor) -> tl.tensor:
    """Rotate the bits by `word`, or the compiler would keep each column's bit mask in registers."""
    return (classes + word) & (_WORD_BITS - 1)


@triton.jit
def mask_classes(
    operands: tl.tuple,
    values: tl.tensor,
    fill_value: tl.constexpr,
    rows: tl.tensor,
    start: tl.tensor,
    row_count: tl.tensor,
    class_count: tl.tensor,
) -> tl.tensor:
    """Return `values` with `fill_value` at excluded classes and at indices >= `class_count`."""
    columns = get_columns(values)
    if start + values.shape[1] > class_count:
        values = tl.where(columns < class_count - start, values, fill_value)
    if operands.has_exclusions:
        word = start // _WORD_BITS
        words = operands.exclusion_bits + row_count.to(tl.int64) * word
        bits = tl.load(words + rows, rows >= 0, 0) >> _get_bit_index(start + columns, word)
        values = tl.where(bits.to(tl.int32) & 1 != 0, fill_value, values)
    return values


@define_kernel
def set_exclusion_bits(
    excluded_view: tl.tensor,
    bits: tl.tensor,
    row_count: tl.int64,
    column_count: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    class_count: tl.int32,
    first_class: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Set the bit of each excluded class of the chunk in the zeroed `bits`."""
    entries = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rows = entries // column_count
    pointers = excluded_view + rows * row_stride + entries % column_count * column_stride
    classes = tl.load(pointers, rows < row_count, -1) - first_class
    words = classes // _WORD_BITS
    selectors = tl.full([BLOCK], 1, tl.int64) << _get_bit_index(classes, words)
    is_in_chunk = (classes >= 0) & (classes < class_count)
    tl.atomic_or(bits + words * row_count + rows, selectors, is_in_chunk, "relaxed")


@define_kernel
def store_target_scores(
    operands: tl.tuple,
    row_count: tl.int32,
    feature_count: tl.int32,
    class_count: tl.int32,
    first_class: tl.int32,
    scores_view: tl.tensor,
    FEATURES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> None:
    """Store the diagonal of a tile whose classes are its rows' targets.

    The tile has the same shape as in `compute_scores`, so a duplicate of the target class gets an
    identical score.
    """
    size: tl.constexpr = BLOCK_ROWS if BLOCK_ROWS < BLOCK_CLASSES else BLOCK_CLASSES
    start = tl.program_id(0) * size
    end = tl.minimum(start + size, row_count)
    rows = load_row_indices(operands.row_indices, start, end, BLOCK_ROWS)
    column_rows = load_row_indices(operands.row_indices, start, end, BLOCK_CLASSES)
    classes = load_targets(operands, column_rows, class_count, first_class)
    is_in_chunk = (classes >= 0) & (classes < class_count)
    input = load_vectors(operands.input, rows, rows >= 0, feature_count, FEATURES)
    weight = load_vectors(operands.weight, classes, is_in_chunk, feature_count, FEATURES)
    scores = _multiply_vectors(operands, input, weight, rows, classes, is_in_chunk, feature_count)
    is_diagonal = tl.arange(0, BLOCK_ROWS)[:, None] == get_columns(scores)
    target_scores = tl.sum(tl.where(is_diagonal, scores, 0.0), 0)
    if operands.has_bias:
        target_scores += tl.load(operands.bias + classes, is_in_chunk, 0.0)
    tl.store(scores_view + column_rows, apply_softcap(target_scores, operands.softcap), is_in_chunk)
