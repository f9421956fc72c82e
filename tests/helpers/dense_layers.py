"""Random output layers, and their results by dense float64 arithmetic."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F


class LayerCase(NamedTuple):
    input: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    target: torch.Tensor  # -100 in about a quarter of the rows
    excluded: torch.Tensor  # has padding, repeats and some targets

    def get_parameters(self):
        return [tensor for tensor in self[:3] if tensor is not None]

    def to_float64(self):
        layer = [x if x is None else x.detach().cpu().double().requires_grad_() for x in self[:3]]
        return LayerCase(*layer, self.target.cpu(), self.excluded.cpu())


def create_layer_case(seed, shape, device="cpu", dtype=torch.float32, has_ties=False):
    """With `has_ties`, every score is a small integer or -inf, and so exact in any dtype."""
    row_count, feature_count, class_count = shape
    generator = torch.Generator().manual_seed(seed)

    def sample_integers(low, high, *size):
        return torch.randint(low, high, size, generator=generator)

    sizes = (row_count, feature_count), (class_count, feature_count), (class_count,)
    if has_ties:
        input, weight, bias = (sample_integers(-1, 2, *size).float() for size in sizes)
        bias[1::7] = -math.inf
    else:
        input, weight, bias = (torch.randn(size, generator=generator) for size in sizes)
        weight *= 2 / math.sqrt(feature_count)
    target = sample_integers(0, class_count, row_count)
    excluded = sample_integers(-class_count // 3 - 1, class_count, row_count, 9)
    excluded[:, 1] = excluded[:, 0]
    excluded[::3, 2] = target[::3]
    target[1::4] = -100
    layer = [tensor.to(device, dtype).requires_grad_() for tensor in (input, weight, bias)]
    return LayerCase(
        *layer[:2], layer[2] if seed % 3 else None, target.to(device), excluded.to(device)
    )


def create_exclusion_mask(excluded, class_count):
    return (excluded[..., None] == torch.arange(class_count)).any(-2)


def compute_dense_scores(case, softcap=None):
    scores = F.linear(*case[:3])
    return scores if softcap is None else softcap * torch.tanh(scores / softcap)


def compute_dense_ranks(scores, target, excluded=None):
    """Return each target's position in a stable descending sort of the classes that remain."""
    ranks = []
    for row, (row_scores, row_target) in enumerate(zip(scores, target.tolist(), strict=True)):
        order = row_scores.argsort(descending=True, stable=True)
        if excluded is not None:
            order = order[~torch.isin(order, excluded[row]) | (order == row_target)]
        ranks.append(0 if row_target == -100 else order.tolist().index(row_target) + 1)
    return torch.tensor(ranks)


def compute_dense_top_k(scores, k, excluded=None):
    if excluded is not None:
        scores = scores.masked_fill(create_exclusion_mask(excluded, scores.shape[1]), -math.inf)
    classes = scores.argsort(descending=True, stable=True)[:, :k]
    log_probs = scores.log_softmax(1).gather(1, classes)
    return log_probs, classes if excluded is None else classes.where(log_probs > -math.inf, -1)


def assert_close_with_gradients(actual, case, expected, expected_case, tolerance=2e-5):
    """Compare two results, and their gradients for a random upstream gradient with zeros."""
    upstream = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    upstream = upstream.where(expected.isfinite() & ((upstream > -0.5) | (upstream.ndim == 0)), 0)
    actual_gradients = torch.autograd.grad(actual, case.get_parameters(), upstream.to(actual))
    expected_gradients = torch.autograd.grad(
        expected, expected_case.get_parameters(), upstream.to(expected)
    )
    pairs = zip([actual, *actual_gradients], [expected, *expected_gradients], strict=True)
    for actual_value, expected_value in pairs:
        scale = expected_value.detach().nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(
            actual_value.cpu().double(), expected_value, rtol=0, atol=tolerance * scale + 1e-12
        )
