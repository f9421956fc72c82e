"""The training objectives of the output-layer tasks, each in a fused and a dense formulation."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from occ_lightning import functional

_ARCFACE_SCALE, _ARCFACE_MARGIN = 64.0, 0.5
_SOFTCAP, _Z_LOSS_WEIGHT = 30.0, 1e-4

# (input, weight, target) -> the mean loss
LinearLoss = Callable[[Tensor, Tensor, Tensor], Tensor]


class Objective(NamedTuple):
    """A fused and a dense loss, both of which take `transform_weight(weight)` as the weight.

    A chunked baseline calls `transform_weight` once for all chunks.
    """

    fused_loss: LinearLoss
    dense_loss: LinearLoss
    transform_weight: Callable[[Tensor], Tensor] = lambda weight: weight


def get_objective(task: str) -> Objective:
    if task == "linear_margin":
        return Objective(_compute_fused_arcface, _compute_dense_arcface, F.normalize)
    if task == "linear_softcap":
        options = {"softcap": _SOFTCAP, "z_loss_weight": _Z_LOSS_WEIGHT}
        fused_loss = partial(functional.linear_cross_entropy, **options)  # type: ignore[arg-type]
        return Objective(fused_loss, _compute_dense_softcap_loss)
    return Objective(functional.linear_cross_entropy, compute_dense_cross_entropy)


def compute_dense_cross_entropy(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(input, weight), target)


def _compute_dense_softcap_loss(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    scores = F.linear(input / _SOFTCAP, weight).tanh_() * _SOFTCAP
    # The log-sum-exp is the loss plus the target's score, which saves a pass over `scores`.
    losses = F.cross_entropy(scores, target, reduction="none")
    target_scores = ((input / _SOFTCAP) * weight[target]).sum(1).tanh() * _SOFTCAP
    return (losses + _Z_LOSS_WEIGHT * (losses + target_scores).square()).mean()


def _compute_margin_scores(unit_input: Tensor, target_weight: Tensor) -> Tensor:
    cosine = (unit_input * target_weight).sum(1).float().clamp(-1 + 1e-6, 1 - 1e-6)
    return _ARCFACE_SCALE * torch.cos(cosine.acos() + _ARCFACE_MARGIN)


def _compute_fused_arcface(input: Tensor, unit_weight: Tensor, target: Tensor) -> Tensor:
    """Compute the margin recipe of docs/losses.md, indexing the weight as the baselines do."""
    input = F.normalize(input)
    logsumexp = functional.linear_logsumexp(
        _ARCFACE_SCALE * input, unit_weight, excluded_classes=target[:, None]
    )
    return F.softplus(logsumexp - _compute_margin_scores(input, unit_weight[target])).mean()


def _compute_dense_arcface(input: Tensor, unit_weight: Tensor, target: Tensor) -> Tensor:
    input = F.normalize(input)
    scores = F.linear(_ARCFACE_SCALE * input, unit_weight)
    target_scores = _compute_margin_scores(input, unit_weight[target]).to(scores.dtype)
    return F.cross_entropy(scores.scatter_(1, target[:, None], target_scores[:, None]), target)
