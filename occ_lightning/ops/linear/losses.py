"""Builds the softmax losses and the metric totals from `RowStatistics`."""

import math

import torch
from torch import Tensor

from occ_lightning.ops.linear.query import Query, RowStatistics, Sum
from occ_lightning.ops.options import Options, Results, Total, get_widest_dtype


def supports_options(options: Options) -> bool:
    return (options.activation, options.decoder, options.top_k) == (
        "softmax",
        "likelihood",
        1,
    ) and (not options.count_bits)


def create_query(target: Tensor, weight: Tensor | None, options: Options) -> Query:
    """Return the query whose statistics `compute_results` needs."""
    row_mask = target != options.ignore_index
    is_smoothed_ce = options.loss == "ce" and options.label_smoothing > 0
    return Query(
        target=torch.where(row_mask, target, -1),
        class_weight=weight if is_smoothed_ce else None,
        row_mask=None if options.decode else row_mask,  # ignored rows are decoded too
        softcap=options.softcap,
        needs_squares=options.loss == "mse" or options.totals,
        needs_score_sum=is_smoothed_ce,
        needs_argmax=options.decode or options.totals,
    )


def compute_results(
    statistics: RowStatistics,
    target: Tensor,
    weight: Tensor | None,
    class_count: int,
    options: Options,
) -> Results:
    """Return the results that `options` request. The loss has the dtype of the statistics."""
    row_mask = target != options.ignore_index
    sums = torch.where(row_mask, statistics.sums, 0)
    rows = _SoftmaxRows(sums.masked_fill(sums == math.inf, math.nan))  # as in `log_softmax`
    row_weight = row_mask.to(statistics.sums.dtype)
    if weight is not None:
        row_weight = torch.where(row_mask, weight[torch.where(row_mask, target, 0)], 0)
    smoothing = options.label_smoothing
    losses = rows.compute_losses(options.loss, smoothing, class_count) * row_weight
    if options.loss == "ce" and smoothing:
        weight_sum = class_count if weight is None else weight.sum()
        uniform_losses = (
            weight_sum * rows.logsumexp - rows.sums[Sum.WEIGHTED_SCORES]
        ) / class_count
        losses = (1 - smoothing) * losses + smoothing * uniform_losses
    loss = reduce_rows(losses, row_mask, row_weight, options.reduction)
    if options.z_loss_weight:
        loss = loss + compute_z_loss(rows.logsumexp, row_mask, options)
    totals = None
    if options.totals:
        totals = _sum_totals(
            _SoftmaxRows(rows.sums.detach()), statistics.classes != target, row_mask
        )
    return Results(loss, statistics.classes if options.decode else None, totals)


def compute_z_loss(logsumexp: Tensor, row_mask: Tensor, options: Options) -> Tensor:
    """Return the reduced `z_loss_weight * logsumexp ** 2`, to which no class weight applies."""
    losses = options.z_loss_weight * torch.where(row_mask, logsumexp, 0).square()
    return reduce_rows(losses, row_mask, row_mask, options.reduction)


def reduce_rows(losses: Tensor, row_mask: Tensor, row_weight: Tensor, reduction: str) -> Tensor:
    losses = torch.where(row_mask, losses, 0)
    if reduction == "none":
        return losses
    return losses.sum() / row_weight.sum() if reduction == "mean" else losses.sum()


class _SoftmaxRows:
    """Each row's softmax, as the target's probability and sums over the other classes."""

    def __init__(self, sums: Tensor) -> None:
        self.sums = sums
        # The log-odds of the other classes against the target.
        self.log_odds = sums[Sum.LOG_EXPONENTIALS] - sums[Sum.TARGET_SCORE]

    @property
    def logsumexp(self) -> Tensor:
        return torch.logaddexp(self.sums[Sum.LOG_EXPONENTIALS], self.sums[Sum.TARGET_SCORE])

    def compute_losses(self, loss: str | None, smoothing: float, class_count: int) -> Tensor:
        """Return the unweighted losses. `smoothing` is ignored unless `loss` is "mse"."""
        if loss == "ce":
            return -torch.nn.functional.logsigmoid(-self.log_odds)
        other_probability = self.log_odds.sigmoid()
        if loss == "target_mse":
            return other_probability.square()
        other_squares = (self.sums[Sum.LOG_SQUARES] - 2 * self.logsumexp).exp()
        if not smoothing:
            return other_squares + other_probability.square()
        uniform = smoothing / class_count
        other_errors = (
            other_squares - 2 * uniform * other_probability + (class_count - 1) * uniform**2
        )
        return other_errors + (smoothing - uniform - other_probability).square()


def _sum_totals(rows: _SoftmaxRows, is_error: Tensor, row_mask: Tensor) -> Tensor:
    terms = {
        Total.ROWS: torch.ones_like(rows.log_odds),
        Total.CE: rows.compute_losses("ce", 0, 0),
        Total.MSE: rows.compute_losses("mse", 0, 0),
        Total.TARGET_MSE: rows.compute_losses("target_mse", 0, 0),
        Total.ERRORS: is_error.to(rows.log_odds.dtype),
        Total.BIT_ERROR_RATE: torch.zeros_like(rows.log_odds),
    }
    row_terms = torch.where(row_mask, torch.stack(list(terms.values())), 0)
    return row_terms.sum(1, dtype=get_widest_dtype(row_mask.device))
