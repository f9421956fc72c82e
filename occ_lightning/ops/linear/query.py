"""The arguments and results of the primitives that every output-layer back end implements.

A back end computes a few values for each row, so that losses, shards and ranks can be built
from those values. It implements the `compute_*` and `count_*` functions of `chunked.py`, whose
`dtype` is the dtype of the matrix product, and whose results are float32 or float64.

The *scores* are `F.linear(*layer)`, then `softcap * tanh(scores / softcap)` if `softcap` is set.
A `target` or `excluded` entry outside [0, classes) is padding or a class of another shard.
"""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor


class Query(NamedTuple):
    """Selects the `RowStatistics` to compute."""

    target: Tensor | None = None  # int64 (rows,)
    excluded: Tensor | None = None  # int64 (rows, count), in any order and with repeats
    class_weight: Tensor | None = None  # (classes,), for `Sum.WEIGHTED_SCORES`; None means ones
    row_mask: Tensor | None = None  # bool (rows,); the results of a False row are never read
    softcap: float = 0.0  # 0 disables the softcap
    needs_squares: bool = False  # compute `Sum.LOG_SQUARES`
    needs_score_sum: bool = False  # compute `Sum.WEIGHTED_SCORES`; never set with `excluded`
    needs_argmax: bool = False  # compute `max_scores` and `classes`; never set with `excluded`


class Sum(IntEnum):
    """Indices into `RowStatistics.sums`. A sum that the query does not request is 0.

    The *other* classes are those that are neither the target nor excluded. Omitting the target
    avoids catastrophic cancellation in the loss when the target's probability is near 1.
    """

    LOG_EXPONENTIALS = 0  # log(sum(exp(score))) over the other classes; -inf for an empty sum
    LOG_SQUARES = 1  # log(sum(exp(2 * score))) over the other classes
    TARGET_SCORE = 2  # 0 if the target is not one of the layer's classes
    WEIGHTED_SCORES = 3  # sum(class_weight * score) over all classes


class RowStatistics(NamedTuple):
    """Only `sums` is differentiable. Without `needs_argmax`, the other fields are empty."""

    sums: Tensor  # (len(Sum), rows)
    max_scores: Tensor  # (rows,)
    classes: Tensor  # int64 (rows,): the lowest index of `max_scores`; -1 if any score is NaN


class TopK(NamedTuple):
    """The top `k` classes by descending score, with ties in index order. Each field is (rows, k).

    An excluded class has the score -inf. A row with a NaN score has NaN `log_probs`.
    """

    log_probs: Tensor
    classes: Tensor
