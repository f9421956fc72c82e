"""The differentiable primitives of a layer whose weight is a DTensor sharded by class.

Each function calls the `local` function of the same name on this process's shard, and reduces the
per-row results across shards. `layer.input` has shape (..., features) and may be a DTensor. Every
other argument and result is a global tensor with flattened rows, as `placement` defines.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from occ_lightning.ops.linear import local
from occ_lightning.ops.linear.class_scores import compute_class_scores
from occ_lightning.ops.linear.placement import LayerShard
from occ_lightning.ops.linear.query import Query, RowStatistics, Sum, TopK
from occ_lightning.ops.options import Layer, get_compute_dtype

_MAX_CANDIDATES = 1 << 18  # rows x shards x k; each takes about 50 bytes of temporaries


def compute_statistics(layer: Layer, query: Query) -> RowStatistics:
    shard = LayerShard(layer)
    local_query = query._replace(
        target=shard.select_indices(query.target),
        excluded=shard.select_indices(query.excluded),
        class_weight=shard.select_classes(query.class_weight),
        row_mask=shard.select_rows(query.row_mask),
    )
    local_sums, max_scores, classes = local.compute_statistics(shard.layer, local_query)
    shard_sums = torch.stack(shard.gather_shards(local_sums))
    sums = [
        _LogSumExp.apply(shard_sums[:, Sum.LOG_EXPONENTIALS]),
        _LogSumExp.apply(shard_sums[:, Sum.LOG_SQUARES])
        if query.needs_squares
        else shard_sums[0, Sum.LOG_SQUARES],
        shard_sums[:, Sum.TARGET_SCORE].sum(0),
        shard_sums[:, Sum.WEIGHTED_SCORES].sum(0),
    ]
    if query.needs_argmax:
        max_scores = max_scores.masked_fill(classes < 0, math.nan)
        max_scores, best_shards = torch.stack(shard.gather_shards(max_scores)).max(0)
        shard_classes = torch.stack(shard.gather_shards(classes + shard.first_class))
        classes = shard_classes.gather(0, best_shards[None])[0].masked_fill(max_scores.isnan(), -1)
        max_scores, classes = shard.gather_rows(max_scores), shard.gather_rows(classes)
    return RowStatistics(shard.gather_rows(torch.stack(sums, 1)).T, max_scores, classes)


def count_preceding_classes(
    layer: Layer, target: Tensor, excluded: Tensor | None, row_mask: Tensor
) -> Tensor:
    shard = LayerShard(layer)
    target, excluded = shard.select_indices(target), shard.select_indices(excluded)
    # The sum is exact, because the score is 0 on every shard that does not contain `target`.
    scores = torch.stack(shard.gather_shards(local.compute_target_scores(shard.layer, target)))
    counts = local.count_preceding_classes(
        shard.layer, target, excluded, shard.select_rows(row_mask), scores.sum(0)
    )
    return shard.gather_rows(torch.stack(shard.gather_shards(counts)).sum(0))


def compute_top_k(layer: Layer, k: int, excluded: Tensor | None) -> TopK:
    shard = LayerShard(layer)
    excluded = shard.select_indices(excluded)
    with torch.no_grad():
        log_probs, classes = _compute_top_k_in_chunks(shard, k, excluded)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in shard.layer):
        scores = _compute_local_scores(shard, classes)
        log_sums = local.compute_statistics(shard.layer, Query(excluded=excluded)).sums
        logsumexp = _merge_log_sums(shard, log_sums[Sum.LOG_EXPONENTIALS])
        log_probs = _AttachGradient.apply(log_probs, scores - logsumexp[:, None])
    return TopK(shard.gather_rows(log_probs), shard.gather_rows(classes))


def _compute_top_k_in_chunks(shard: LayerShard, k: int, excluded: Tensor | None) -> TopK:
    """Return the top `k` of this process's rows, with `_MAX_CANDIDATES` gathered at a time."""
    input, weight, bias = shard.layer
    row_count, dtype = input.shape[0], get_compute_dtype(local.get_matmul_dtype(shard.layer))
    log_probs = input.new_empty((row_count, k), dtype=dtype)
    classes = torch.empty_like(log_probs, dtype=torch.int64)
    chunk_size = max(1, _MAX_CANDIDATES // (k * len(shard.class_counts)))
    # Loop over `chunk_index`, so that a compiled graph guards on the chunk count, not `row_count`.
    for chunk_index in range((row_count + chunk_size - 1) // chunk_size):
        rows = slice(chunk_index * chunk_size, (chunk_index + 1) * chunk_size)
        candidates = _select_candidates(
            Layer(input[rows], weight, bias), k, None if excluded is None else excluded[rows]
        )
        log_probs[rows], classes[rows] = _merge_candidates(shard, k, *candidates)
    return TopK(log_probs, classes)


def _merge_candidates(
    shard: LayerShard, k: int, scores: Tensor, classes: Tensor, log_sums: Tensor
) -> TopK:
    """Return the top `k` of all shards, given this shard's result of `_select_candidates`."""
    scores = _gather_candidates(shard, scores, k)
    classes = _gather_candidates(shard, classes + shard.first_class, k)
    # The shards are in class order, so a stable sort breaks ties by index.
    order = scores.argsort(dim=1, descending=True, stable=True)[:, :k]
    log_probs = scores.gather(1, order) - _merge_log_sums(shard, log_sums)[:, None]
    return TopK(log_probs, classes.gather(1, order).masked_fill(log_probs.isnan(), -1))


def _merge_log_sums(shard: LayerShard, log_sums: Tensor) -> Tensor:
    return _LogSumExp.apply(torch.stack(shard.gather_shards(log_sums)))  # type: ignore[no-any-return]


def _compute_local_scores(shard: LayerShard, classes: Tensor) -> Tensor:
    """Return the scores of the global `classes`, with 0 for each class outside `shard`."""
    indices = classes - shard.first_class
    is_local = (indices >= 0) & (indices < shard.class_count)
    scores = compute_class_scores(shard.layer, indices.masked_fill_(~is_local, 0))
    return torch.where(is_local, scores, 0)


def _select_candidates(
    layer: Layer, k: int, excluded: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the scores and indices of a shard's top `k` classes, and the shard's log-sum-exp.

    Log-probabilities cannot order the classes of two shards exactly, because each shard subtracts
    its own log-sum-exp before rounding. This function therefore recomputes the scores.
    """
    k = min(k, layer.weight.shape[0])
    log_probs, classes = local.compute_top_k(layer, k, excluded)
    is_possible = log_probs > -math.inf
    # A row's softmax is undefined if any score is NaN or +inf, or if all scores are -inf.
    is_undefined = ~is_possible[:, 0]
    classes = torch.where(is_undefined[:, None], torch.arange(k, device=classes.device), classes)
    scores = torch.where(is_possible, compute_class_scores(layer, classes.clamp(min=0)), -math.inf)
    # A second pass over the `is_undefined` rows detects the rows whose scores are all -inf.
    query = Query(excluded=excluded, row_mask=is_undefined)
    second_log_sums = local.compute_statistics(layer, query).sums[Sum.LOG_EXPONENTIALS]
    log_sums = scores.logsumexp(1) - log_probs.logsumexp(1)
    is_empty = is_undefined & (second_log_sums == -math.inf)
    return scores, classes, log_sums.masked_fill(is_empty, -math.inf)


def _gather_candidates(shard: LayerShard, values: Tensor, k: int) -> Tensor:
    """Concatenate each shard's `values`, of shape (rows, min(k, the shard's class count))."""
    counts = [min(k, count) for count in shard.class_counts if count]
    gathered = shard.gather_shards(F.pad(values, (0, max(counts) - values.shape[1])))
    return torch.cat([part[:, :count] for part, count in zip(gathered, counts, strict=True)], 1)


class _AttachGradient(torch.autograd.Function):
    """Returns `values`, and passes the upstream gradient to `surrogate`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, surrogate: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        return None, upstream


class _LogSumExp(torch.autograd.Function):
    """`logsumexp(0)`, whose gradient is 0 for a term of -inf and for an `upstream` of 0."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor) -> Tensor:
        result = terms.logsumexp(0)
        ctx.save_for_backward(terms, result)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        # DTensor's conversions have no second derivative, and every backward pass runs this check.
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            raise RuntimeError(
                "`create_graph=True` is not supported for a `linear_weight` sharded by class"
            )
        terms, result = ctx.saved_tensors
        is_zero = (terms == -math.inf) | (upstream == 0)
        return torch.where(is_zero, 0, upstream * (terms - result).exp())
