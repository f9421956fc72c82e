"""The tuples that the kernels take as arguments. Every tensor is contiguous and 16-byte aligned.

The tuples hold no integers, because Triton would compile separate variants for 1, multiples of 16
and all other values. A tensor that a kernel does not access is empty.
"""

from typing import NamedTuple

from torch import Tensor

FEATURE_MULTIPLE = 8  # operands are zero-padded to a multiple of 8 features, for 16-byte loads
WORD_BITS = 64  # a multiple of every `Tile.block_classes`, so that a tile reads one word per row


class Operands(NamedTuple):
    """The rows of a layer, and a chunk of its classes."""

    input: Tensor  # (rows, padded features)
    row_indices: Tensor  # int64 (rows,): the rows to process, followed by -1
    target: Tensor  # int64 (rows,), as indices into the whole layer
    weight: Tensor  # (chunk classes, padded features)
    bias: Tensor  # float32 (chunk classes,), padded to a multiple of `WORD_BITS`
    class_weight: Tensor  # float32, with the shape and padding of `bias`
    exclusion_bits: Tensor  # int64 (words, rows): a bit for each class of the chunk
    softcap: float
    has_bias: bool
    has_exclusions: bool
    needs_squares: bool
    needs_score_sum: bool
    needs_argmax: bool


class Partials(NamedTuple):
    """The statistics of each split of the classes. Each field is (splits, rows, ...)."""

    other_max: Tensor  # the maximum score of the non-target, non-excluded classes
    exponential_sum: Tensor  # sum(exp(score - other_max)) over the other classes
    square_sum: Tensor  # sum(exp(score - other_max) ** 2) over the other classes
    score_sum: Tensor
    argmax: Tensor  # int32: the lowest index of `other_max`
    weight_sum: Tensor  # sum(exp(score - other_max) * weight) over the other classes


class GradientOutput(NamedTuple):
    """The destination of a gradient: `rounded` if `is_rounded`, otherwise `partials`."""

    partials: Tensor  # float32 (splits, rows or chunk classes, padded features)
    rounded: Tensor  # (rows or chunk classes, padded features), in the dtype of the operands
    is_rounded: bool
