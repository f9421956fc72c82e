"""Compares `log_probs` and `top_k` with a float64 softmax and a stable sort."""

import math
import random

import pytest
import torch
from helpers.random_cases import (
    DTYPES,
    assert_within_rounding,
    create_extreme_outputs,
    create_random_case,
    create_random_codebook,
)
from torch.testing import assert_close

from occ_lightning import Codebook, functional
from occ_lightning.ops import native, ranking

CODEBOOK = Codebook.constant_weight(10)


@pytest.fixture(autouse=True)
def zero_kernel_size_threshold(monkeypatch):
    monkeypatch.setattr(ranking, "_MIN_ONE_HOT_ELEMENTS", (0, 0))


def compute_exact_scores(outputs, codebook):
    """Compute the class scores in float64, in which the sums of these tests are exact."""
    outputs = outputs.cpu().double()
    if codebook.packed is None:
        return outputs
    terms = torch.where(codebook.matrix.bool(), outputs.movedim(1, -1).unsqueeze(-2), 0)
    return terms.sum(-1).movedim(-1, 1)


def assert_top_k_matches_stable_sort(outputs, k, codebook):
    scores = compute_exact_scores(outputs.detach(), codebook)
    expected_classes = scores.argsort(dim=1, descending=True, stable=True)[:, :k]
    is_nan_row = scores.isnan().any(1, keepdim=True) | outputs.cpu().isnan().any(1, keepdim=True)
    expected = scores.log_softmax(1).gather(1, expected_classes).masked_fill(is_nan_row, math.nan)
    actual = functional.top_k(outputs, k, codebook=codebook)
    assert torch.equal(actual.indices.cpu(), expected_classes.masked_fill(is_nan_row, -1))
    assert torch.equal(actual.indices[:, 0], functional.decode(outputs, codebook=codebook))
    assert actual.values.dtype == outputs.dtype
    assert_within_rounding(actual.values.detach(), expected, scale=1.0)


@pytest.mark.parametrize("seed_group", range(3))
def test_random_inputs_match_float64_ranking(kernel, seed_group):
    for seed in range(60 * seed_group, 60 * (seed_group + 1)):
        case = create_random_case(seed, kernel)
        outputs, codebook = case.input, case.codebook
        k = min(random.Random(seed).choice([1, 2, 5, 16, 17, 100, 10**6]), codebook.num_classes)
        assert_top_k_matches_stable_sort(outputs.detach(), k, codebook)

        float64_outputs = outputs.detach().cpu().double().requires_grad_()
        actual = functional.log_probs(outputs, codebook=codebook)
        expected = compute_exact_scores(float64_outputs, codebook).log_softmax(1)
        assert actual.dtype == outputs.dtype
        assert_within_rounding(actual.detach(), expected.detach(), scale=1.0)
        if outputs.element_size() > 2:
            upstream = torch.randn_like(actual)
            (gradient,) = torch.autograd.grad(actual, outputs, upstream)
            (expected_gradient,) = torch.autograd.grad(
                expected, float64_outputs, upstream.cpu().double()
            )
            assert_within_rounding(gradient, expected_gradient, scale=4 * codebook.num_classes**0.5)


@pytest.mark.parametrize(
    ("codebook", "row_count"),
    [
        (Codebook.one_hot(6), 100),
        (Codebook.one_hot(300), 40),
        (create_random_codebook(12, 6), 100),
        (create_random_codebook(260, 10), 40),
        (create_random_codebook(260, 10), 2),
        (Codebook.binary(100), 40),
        (Codebook([[0, 0, 1], [0, 1, 0], [0, 1, 1]]), 100),  # output 0 is 0 in every codeword
    ],
    ids=repr,
)
def test_extreme_outputs_match_float64_ranking(device, codebook, row_count):
    for k in {1, 2, min(20, codebook.num_classes), codebook.num_classes}:
        outputs = create_extreme_outputs(row_count, codebook.num_outputs).to(device)
        outputs[0] = -math.inf
        outputs[0, -1] = 0
        assert_top_k_matches_stable_sort(outputs, k, codebook)
        expected = compute_exact_scores(outputs, codebook).log_softmax(1)
        assert_within_rounding(
            functional.log_probs(outputs, codebook=codebook), expected, scale=1.0
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("codebook", [Codebook.one_hot(16), Codebook.binary(1024)], ids=repr)
def test_log_probs_with_power_of_two_class_count_are_rounded_once(device, codebook, dtype):
    outputs = torch.randn(21, codebook.num_outputs).mul(30).round().div(8).to(device, dtype)
    expected = compute_exact_scores(outputs, codebook).log_softmax(1)
    assert_within_rounding(functional.log_probs(outputs, codebook=codebook), expected, scale=1.0)


@pytest.mark.parametrize("class_count", [40, 5000])
@pytest.mark.parametrize("slope", [-1, 0, 1])
def test_top_k_handles_monotonic_and_constant_scores(kernel, class_count, slope):
    outputs = (slope * torch.arange(class_count, device=kernel) / 8).expand(3, -1)
    for k in 3, 30:
        assert_top_k_matches_stable_sort(outputs, k, Codebook.one_hot(class_count))


@pytest.mark.parametrize("shape", [(5,), (6, 5), (2, 5, 3), (2, 5, 3, 2), (0, 5)])
@pytest.mark.parametrize("k", [1, 3])
def test_shapes_and_gradients_match_torch(device, shape, k):
    outputs, dim = torch.randn(shape, device=device, requires_grad=True), min(1, len(shape) - 1)
    expected = (
        (outputs.movedim(dim, -1) @ CODEBOOK.matrix.to(device).T).log_softmax(-1).movedim(-1, dim)
    )
    assert_close(functional.log_probs(outputs, codebook=CODEBOOK), expected)
    actual, expected_top_k = functional.top_k(outputs, k, codebook=CODEBOOK), expected.topk(k, dim)
    assert_close(actual, expected_top_k)
    assert_close(
        *(torch.autograd.grad(result.values.sum(), outputs) for result in (actual, expected_top_k))
    )
    assert_close(functional.top_k(outputs.detach(), k), outputs.log_softmax(dim).topk(k, dim))


@pytest.mark.parametrize("codebook", [None, CODEBOOK], ids=repr)
def test_log_probs_passes_gradcheck_in_every_mode(device, codebook):
    outputs = torch.randn(3, 5, dtype=torch.float64, device=device, requires_grad=True)

    def compute_log_probs(outputs):
        return functional.log_probs(outputs, codebook=codebook)

    assert torch.autograd.gradcheck(
        compute_log_probs, outputs, check_batched_grad=True, check_forward_ad=True
    )
    assert torch.autograd.gradgradcheck(compute_log_probs, outputs)


def test_gradient_is_finite_with_masked_class(device):
    outputs = torch.tensor([[1.0, -math.inf, 2.0]], device=device, requires_grad=True)
    gradients = [
        torch.autograd.grad(function(outputs)[0, 0], outputs)
        for function in (functional.log_probs, torch.nn.LogSoftmax(1))
    ]
    assert_close(*gradients)


def test_autocast_returns_float32_and_gradient_in_input_dtype(device):
    outputs = torch.randn(6, 5, device=device).bfloat16().requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        log_probs = functional.log_probs(outputs, codebook=CODEBOOK)
        top_k = functional.top_k(outputs, 2, codebook=CODEBOOK)
    expected = functional.log_probs(outputs.float(), codebook=CODEBOOK)
    assert_close([log_probs, top_k.values], [expected, expected.topk(2).values])
    assert_close(*(torch.autograd.grad(x[:, 0].sum(), outputs) for x in (log_probs, expected)))


@pytest.mark.parametrize("codebook", [None, CODEBOOK], ids=repr)
def test_input_can_be_modified_in_place_before_backward(device, codebook):
    leaf = torch.randn(4, 5, device=device, requires_grad=True)
    expected = torch.autograd.grad(functional.log_probs(leaf, codebook=codebook)[:, 0].sum(), leaf)
    log_probs = functional.log_probs(outputs := leaf * 1, codebook=codebook)
    outputs.mul_(2)
    assert_close(torch.autograd.grad(log_probs[:, 0].sum(), leaf), expected)


@pytest.mark.parametrize("class_count", [3, 300])
def test_log_prob_near_zero_preserves_relative_precision(class_count):
    if native.cpu is None:
        pytest.skip("torch's `log_softmax` rounds this log-probability to 0")
    outputs = torch.zeros(2, class_count)
    outputs[:, 1] = 25
    expected = torch.full((2,), -(class_count - 1) * math.exp(-25))
    for actual in functional.top_k(outputs, 2).values[:, 0], functional.log_probs(outputs)[:, 1]:
        assert_close(actual, expected, rtol=1e-5, atol=0)
