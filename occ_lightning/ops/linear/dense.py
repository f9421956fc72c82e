"""The output-layer primitives on a materialized (rows, classes) tensor of scores."""

import math
from typing import Any

import torch
from torch import Tensor

from occ_lightning.ops import ranking
from occ_lightning.ops.linear.query import Query, RowStatistics, TopK


def apply_softcap(scores: Tensor, softcap: float) -> Tensor:
    return softcap * torch.tanh(scores / softcap) if softcap else scores


def compute_statistics(scores: Tensor, query: Query) -> RowStatistics:
    """Return the `RowStatistics` of uncapped `scores`, with operators that autograd supports."""
    scores = apply_softcap(scores, query.softcap)
    other_scores = mask_classes(scores, join_classes(query.target, query.excluded))
    zeros = torch.zeros_like(scores[:, 0])
    score_sum = zeros
    if query.needs_score_sum:
        weight = query.class_weight
        score_sum = (scores if weight is None else scores * weight).sum(1)
    sums = [
        _compute_logsumexp(other_scores),
        _compute_logsumexp(2 * other_scores) if query.needs_squares else zeros,
        zeros if query.target is None else gather_scores(scores, query.target),
        score_sum,
    ]
    max_scores, classes = scores.detach()[: None if query.needs_argmax else 0].max(1)
    return RowStatistics(torch.stack(sums), max_scores, classes.masked_fill(max_scores.isnan(), -1))


def gather_scores(scores: Tensor, target: Tensor) -> Tensor:
    """Return each row's score of `target`, or 0 where `target` is outside [0, classes)."""
    index = target.clamp(0, scores.shape[1] - 1)
    return torch.where(index == target, scores.gather(1, index[:, None])[:, 0], 0)


def count_preceding_classes(
    scores: Tensor, target: Tensor, target_scores: Tensor | None, excluded: Tensor | None
) -> Tensor:
    """Count the classes that rank before `target`, omitting `target` and `excluded`.

    A class precedes the target if its score is higher, or equal with a lower index. A class also
    precedes it if either score is NaN, so that a diverged model gets the last rank, not rank 1.
    """
    threshold = (gather_scores(scores, target) if target_scores is None else target_scores)[:, None]
    has_higher_index = torch.arange(scores.shape[1], device=scores.device) > target[:, None]
    follows = (scores < threshold) | ((scores == threshold) & has_higher_index)
    return (~(follows | _create_mask(scores, join_classes(target, excluded)))).sum(1)


def compute_top_k(scores: Tensor, k: int, excluded: Tensor | None) -> TopK:
    return TopK(*ranking.compute_top_k(mask_classes(scores, excluded), k, None))


def join_classes(target: Tensor | None, excluded: Tensor | None) -> Any:
    """Return `excluded` with `target` prepended as a column. Either argument may be None."""
    if target is None or excluded is None:
        return excluded if target is None else target[:, None]
    return torch.cat([target[:, None], excluded], 1)


def mask_classes(scores: Tensor, classes: Tensor | None) -> Tensor:
    """Return `scores` with -inf at each row's `classes`."""
    return (
        scores if classes is None else scores.masked_fill(_create_mask(scores, classes), -math.inf)
    )


def _create_mask(scores: Tensor, classes: Tensor) -> Tensor:
    row_count, class_count = scores.shape
    # Entries of `classes` outside [0, class_count) index an extra column, which is dropped.
    columns = torch.where(classes < 0, class_count, classes.clamp(max=class_count))
    mask = torch.zeros(row_count, class_count + 1, dtype=torch.bool, device=scores.device)
    return mask.scatter(1, columns, True)[:, :-1]


def _compute_logsumexp(scores: Tensor) -> Tensor:
    """Return `scores.logsumexp(1)`, with the gradient 0 instead of NaN for a row of -inf."""
    is_empty = scores.detach().amax(1) == -math.inf
    return scores.masked_fill(is_empty[:, None], 0).logsumexp(1).masked_fill(is_empty, -math.inf)
