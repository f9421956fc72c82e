"""Retrieval metrics of the rank of each row's single relevant class."""

from typing import Any

import torch
from torch import Tensor

from occ_lightning.metrics.sums import RunningSums
from occ_lightning.ops import options
from occ_lightning.tracing import assert_on_device, is_eager_cpu_tensor
from occ_lightning.validation import validate_integer

_ROWS, _HITS, _DISCOUNTED_GAINS, _RECIPROCAL_RANKS = _SUM_INDICES = range(4)
_MAX_RANK = 2**63 - 1


class RankMetric(RunningSums):
    """The mean of a function of the rank, where a rank above ``top_k`` contributes 0.

    Metrics with the same ``top_k`` have equal states, and so form one compute group in a
    ``MetricCollection``. The state's name includes ``top_k``, which excludes metrics with a
    different ``top_k`` from the group even if their first batches give equal sums.
    """

    higher_is_better = True
    plot_upper_bound = 1.0
    _sum_index: int

    def __init__(self, top_k: int, **kwargs: Any) -> None:
        top_k = validate_integer("top_k", top_k, 1)
        super().__init__(len(_SUM_INDICES), f"rank_sums_{top_k}", **kwargs)
        self._max_rank = float(top_k)

    def update(self, ranks: Tensor) -> None:
        """Accumulate integer ``ranks`` of any shape. Ranks start at 1; a rank of 0 is skipped."""
        ranks = _validate_ranks(ranks).flatten().to(options.get_widest_dtype(ranks.device))
        is_ranked = ranks > 0
        gains = torch.stack([torch.ones_like(ranks), 1 / (ranks + 1).log2(), 1 / ranks])
        gains = torch.where(is_ranked & (ranks <= self._max_rank), gains, 0)
        super().update(torch.cat([is_ranked.sum(0, keepdim=True), gains.sum(1)]))

    def compute(self) -> Any:
        sums = super().compute()
        return sums[self._sum_index] / sums[_ROWS]


class HitRate(RankMetric):
    """The fraction of rows whose rank is at most ``top_k``. It is also called recall at k.

    Args:
        top_k: The largest rank that counts as a hit.
        **kwargs: The keyword arguments of ``torchmetrics.Metric``.

    Example:
        >>> HitRate(10)(torch.tensor([1, 30, 0])).item()
        0.5
    """

    _sum_index = _HITS


class NDCG(RankMetric):
    """The normalized discounted cumulative gain: the mean of ``1 / log2(1 + rank)``.

    Args:
        top_k: A row with a larger rank contributes 0.
        **kwargs: The keyword arguments of ``torchmetrics.Metric``.

    Example:
        >>> NDCG(10)(torch.tensor([3, 30, 0])).item()
        0.25
    """

    _sum_index = _DISCOUNTED_GAINS


class MeanReciprocalRank(RankMetric):
    """The mean of ``1 / rank``.

    Args:
        top_k: A row with a larger rank contributes 0. None means no limit.
        **kwargs: The keyword arguments of ``torchmetrics.Metric``.

    Example:
        >>> MeanReciprocalRank()(torch.tensor([1, 4, 0])).item()
        0.625
    """

    _sum_index = _RECIPROCAL_RANKS

    def __init__(self, top_k: int | None = None, **kwargs: Any) -> None:
        super().__init__(_MAX_RANK if top_k is None else top_k, **kwargs)


def _validate_ranks(ranks: Tensor) -> Tensor:
    """Return `ranks` as int64. On a GPU, a negative rank fails a device-side assertion."""
    if not isinstance(ranks, Tensor):
        raise TypeError(f"`ranks` must be an integer tensor, got {type(ranks).__name__}")
    if ranks.is_floating_point() or ranks.is_complex() or ranks.dtype is torch.bool:
        raise TypeError(f"`ranks` must be an integer tensor, got {ranks.dtype}")
    ranks = ranks.long()
    is_valid = (ranks >= 0).all()
    message = "`ranks` must be at least 1, or 0 for a skipped row"
    if not is_eager_cpu_tensor(ranks):
        assert_on_device(is_valid, message)
    elif not is_valid:
        raise ValueError(f"{message}, got {int(ranks.min())}")
    return ranks
