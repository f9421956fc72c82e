"""Benchmark comparisons for the top-k classes and the target's rank of an output layer."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from occ_lightning import functional
from occ_lightning.bench import peers
from occ_lightning.bench.batch import create_layer_batch
from occ_lightning.bench.cells import EXCLUDED_COUNT, Cell
from occ_lightning.bench.comparison import Comparison, get_tolerance, is_close
from occ_lightning.bench.timing import Call

_ROW_CHUNK_SIZES = (16, 64, 256)
# The sizes range from a per-core CPU cache to the shared cache.
_CLASS_CHUNK_SCORE_COUNTS = (2**18, 2**20, 2**22)


def create_top_k_comparison(cell: Cell, device: torch.device) -> Comparison:
    input, weight, _ = create_layer_batch(cell, device)
    k = min(cell.k, cell.classes)
    log_probs = F.linear(input.float(), weight.float()).log_softmax(1)
    expected = log_probs.topk(k).values
    tolerance = get_tolerance(input.dtype)

    def is_correct(result: tuple[Tensor | None, Tensor]) -> bool:
        top_log_probs, classes = result
        if top_log_probs is not None and not is_close(top_log_probs, expected, tolerance):
            return False
        # Compare log-probabilities instead of class indices, which differ on ties after rounding.
        return is_close(log_probs.gather(1, classes), expected, tolerance)

    whole, by_class_chunks = (
        partial(function, weight=weight, k=k) for function in (_find_top_k, _merge_top_k)
    )
    compiled = torch.compile(_find_top_k, fullgraph=True, dynamic=False)
    return Comparison(
        ours=partial(functional.linear_top_k, input, weight, k),
        eager=_list_chunkings(cell, whole, by_class_chunks, input),
        compiled=partial(compiled, input, weight, k),
        references={"copy": partial(torch.empty_like(weight).copy_, weight)},
        is_correct=is_correct,
        peers=peers.list_top_k_peers(input, weight, k),
    )


def create_rank_comparison(cell: Cell, device: torch.device) -> Comparison:
    input, weight, target = create_layer_batch(cell, device)
    generator = torch.Generator(device).manual_seed(1)
    shape = cell.rows, EXCLUDED_COUNT
    excluded = torch.randint(cell.classes, shape, generator=generator, device=device)
    # Rounding can reorder classes that score within `tolerance` of the target class.
    tolerance = max(1e-5, 4 * torch.finfo(input.dtype).eps)
    min_ranks, max_ranks = (
        _count_ranks(input.float(), target, excluded, weight.float(), offset)
        for offset in (tolerance, -tolerance)
    )

    whole, by_class_chunks = (
        partial(function, weight=weight) for function in (_count_ranks, _accumulate_ranks)
    )
    compiled = torch.compile(_count_ranks, fullgraph=True, dynamic=False)
    return Comparison(
        ours=partial(
            functional.linear_target_rank, input, weight, target, excluded_classes=excluded
        ),
        eager=_list_chunkings(cell, whole, by_class_chunks, input, target, excluded),
        compiled=partial(compiled, input, target, excluded, weight),
        references={"copy": partial(torch.empty_like(weight).copy_, weight)},
        is_correct=lambda ranks: bool(((min_ranks <= ranks) & (ranks <= max_ranks)).all()),
    )


def _list_chunkings(
    cell: Cell, whole: Callable[..., Any], by_class_chunks: Callable[..., Any], *row_tensors: Tensor
) -> dict[str, Call]:
    """Return the eager variants: all scores at once, chunks of rows, and chunks of classes."""

    def run_row_chunks(chunk_size: int) -> Any:
        chunks = zip(*(tensor.split(chunk_size) for tensor in row_tensors), strict=True)
        results = [whole(*chunk) for chunk in chunks]
        if isinstance(results[0], Tensor):
            return torch.cat(results)
        return tuple(map(torch.cat, zip(*results, strict=True)))

    variants: dict[str, Call] = {"whole": partial(whole, *row_tensors)}
    for size in _ROW_CHUNK_SIZES:
        if size < cell.rows:
            variants[f"chunks of {size} rows"] = partial(run_row_chunks, size)
    for score_count in _CLASS_CHUNK_SCORE_COUNTS:
        if cell.k <= (size := score_count // cell.rows) < cell.classes:
            variants[f"chunks of {size} classes"] = partial(
                by_class_chunks, *row_tensors, chunk_size=size
            )
    return variants


def _find_top_k(input: Tensor, weight: Tensor, k: int) -> Any:
    return F.linear(input, weight).log_softmax(1).topk(k)


def _merge_top_k(input: Tensor, weight: Tensor, k: int, chunk_size: int) -> tuple[Tensor, Tensor]:
    """Return the result of `_find_top_k`, from the top `k` of each chunk of classes."""
    candidate_scores, candidate_classes, logsumexps = [], [], []
    for start in range(0, len(weight), chunk_size):
        scores = F.linear(input, weight[start : start + chunk_size])
        top_scores, indices = scores.topk(min(k, scores.shape[1]))
        candidate_scores.append(top_scores)
        candidate_classes.append(indices + start)
        sums = scores.sub_(top_scores[:, :1]).exp_().sum(1, keepdim=True, dtype=torch.float32)
        logsumexps.append(sums.log_() + top_scores[:, :1])
    top_scores, indices = torch.cat(candidate_scores, 1).topk(k)
    log_probs = top_scores - torch.cat(logsumexps, 1).logsumexp(1, keepdim=True)
    return log_probs, torch.cat(candidate_classes, 1).gather(1, indices)


def _count_greater(scores: Tensor, thresholds: Tensor) -> Tensor:
    """Count each row's `scores` that exceed `thresholds`, overwriting `scores`.

    The comparison is in place because summing floats is faster than summing bools.
    """
    return scores.gt_(thresholds).sum(1, dtype=torch.float32).long()


def _count_ranks(
    input: Tensor, target: Tensor, excluded: Tensor, weight: Tensor, offset: float = 0.0
) -> Tensor:
    """Return 1 plus the number of other classes that exceed the target's score by `offset`."""
    scores, target = F.linear(input, weight), target[:, None]
    thresholds = scores.gather(1, target) + offset
    scores.scatter_(1, torch.cat([excluded, target], 1), -math.inf)
    return 1 + _count_greater(scores, thresholds)


def _accumulate_ranks(
    input: Tensor, target: Tensor, excluded: Tensor, weight: Tensor, chunk_size: int
) -> Tensor:
    """Return the result of `_count_ranks`, from the counts in each chunk of classes."""
    thresholds = (input * weight[target]).sum(1, keepdim=True)
    excluded = torch.cat([excluded, target[:, None]], 1)
    chunk_indices, columns = excluded // chunk_size, excluded % chunk_size
    ranks = torch.ones_like(target)
    for chunk_index, weight_chunk in enumerate(weight.split(chunk_size)):
        scores = F.linear(input, weight_chunk)
        penalties = torch.where(chunk_indices == chunk_index, -math.inf, 0).to(scores.dtype)
        scores.scatter_add_(1, columns.clamp(max=len(weight_chunk) - 1), penalties)
        ranks += _count_greater(scores, thresholds)
    return ranks
