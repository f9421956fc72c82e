"""Compares every kernel with the float64 reference on random layouts, dtypes and options."""

import pytest
import torch
import torch.nn.functional as F
from helpers.random_cases import (
    assert_matches_reference,
    create_extreme_outputs,
    create_random_case,
    create_random_codebook,
)

from occ_lightning import Codebook, functional
from occ_lightning.ops import Options, Total, evaluate, get_kernel_info, reference


def test_native_kernel_is_loaded():
    assert get_kernel_info()["cpu_kernel"] in get_kernel_info()["cpu_kernels_built"]


@pytest.mark.parametrize("seed_group", range(8))
def test_random_cases_match_reference(kernel, seed_group):
    for seed in range(60 * seed_group, 60 * (seed_group + 1)):
        case = create_random_case(seed, kernel)
        try:
            assert_matches_reference(case)
        except AssertionError as error:
            summary = case.input.shape, case.input.dtype, case.codebook, case.options
            raise AssertionError(f"seed {seed}: {summary}") from error


def test_small_batch_with_many_coded_classes_matches_reference(kernel):
    case_options = {
        "row_shapes": [(1,), (2,), (3,), (2, 2)],
        "class_counts": [256, 257, 700],
        "codes": ["custom"],
    }
    for seed in range(100):
        assert_matches_reference(create_random_case(seed, kernel, **case_options))


@pytest.mark.parametrize("decoder", ["likelihood", "euclidean", "hamming"])
@pytest.mark.parametrize(
    ("codebook", "row_count", "batch_count"),
    [
        (Codebook.one_hot(6), 100, 1),
        (Codebook.one_hot(300), 100, 1),
        (create_random_codebook(12, 6), 100, 1),
        (create_random_codebook(260, 10), 2, 8),
    ],
    ids=repr,
)
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_extreme_outputs_match_reference(
    kernel, codebook, row_count, batch_count, decoder, activation
):
    variants = ("ce", 1, False), ("mse", 2, False), ("ce", 1, True)
    for loss, top_k, count_bits in variants * batch_count:
        outputs = create_extreme_outputs(row_count, codebook.num_outputs)
        target = torch.randint(codebook.num_classes, (row_count,))
        options = Options(
            loss, activation, "none", -100, 0.0, decoder, True, True, top_k, count_bits
        )
        actual = evaluate(outputs.to(kernel), target.to(kernel), None, codebook, options)
        expected = reference.evaluate(
            outputs.double(), target, None, codebook.packed, options, torch.float32
        )
        torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_values_are_loaded_and_stored_exactly(kernel, dtype):
    outputs = torch.arange(-(2**15), 2**15, 7, dtype=torch.int16).view(dtype)[:, None]
    target = torch.zeros_like(outputs, dtype=torch.float32)
    options = {"activation": "sigmoid", "reduction": "none"}
    float32_loss = functional.cross_entropy(
        outputs.float().to(kernel), target.to(kernel), **options
    )
    loaded_loss = functional.cross_entropy(outputs.to(kernel), target.to(kernel), **options)
    stored_loss = functional.cross_entropy(outputs.to(kernel), target.to(kernel, dtype), **options)
    torch.testing.assert_close(loaded_loss, float32_loss, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(stored_loss, float32_loss.to(dtype), rtol=0, atol=0, equal_nan=True)


def is_as_precise(actual, baseline, exact):
    """Return whether the error of `actual` is within 2x (norm) and 4x (max) that of `baseline`.

    torch's rounding error for a single value varies among processors, so the error of `baseline`
    is floored at half a float32 ULP, the bound for correct rounding.
    """
    half_ulp = exact.abs() * torch.finfo(torch.float32).eps / 2
    error = (actual - exact).abs()
    baseline_error = torch.maximum((baseline - exact).abs(), half_ulp)
    return error.norm() <= 2 * baseline_error.norm() and error.max() <= 4 * baseline_error.max()


@pytest.mark.parametrize(
    ("row_count", "class_count"), [(2000, 3), (1000, 10), (300, 100), (24, 32768)]
)
@pytest.mark.parametrize("code", ["one_hot", "constant_weight"])
@pytest.mark.parametrize(("output_scale", "smoothing"), [(1, 0.0), (10, 0.0), (3, 0.1)])
def test_float32_error_is_at_most_twice_torch_error(
    kernel, row_count, class_count, code, output_scale, smoothing
):
    codebook = Codebook.named(code, class_count)
    outputs = torch.randn(row_count, codebook.num_outputs) * output_scale
    target = torch.randint(class_count, (row_count,))

    options = {"reduction": "none", "label_smoothing": smoothing}

    def compute_torch_loss(outputs, target):
        scores = outputs if code == "one_hot" else outputs @ codebook.matrix.T.to(outputs.dtype)
        return F.cross_entropy(scores, target, **options)

    def compute_kernel_loss(outputs, target):
        return functional.cross_entropy(
            outputs.to(kernel), target.to(kernel), codebook=codebook, **options
        ).cpu()

    def compute_loss_and_gradient(loss, outputs):
        outputs = outputs.clone().requires_grad_()
        losses = loss(outputs, target)
        return losses.detach().double(), torch.autograd.grad(losses.sum(), outputs)[0].double()

    exact = compute_loss_and_gradient(compute_torch_loss, outputs.double())
    baseline = compute_loss_and_gradient(compute_torch_loss, outputs)
    actual = compute_loss_and_gradient(compute_kernel_loss, outputs)
    for result, baseline_result, exact_result in zip(actual, baseline, exact, strict=True):
        assert is_as_precise(result, baseline_result, exact_result)
    # The bound must reject a loss with an error of 16 float32 ULPs.
    assert not is_as_precise(actual[0] * (1 + 2**-19), baseline[0], exact[0])


@pytest.mark.parametrize(("row_count", "class_count"), [(20_000, 10), (100, 1000)])
def test_loss_is_bitwise_identical_for_any_thread_count(kernel, row_count, class_count):
    outputs = torch.randn(
        row_count, class_count, dtype=torch.float64, device=kernel, requires_grad=True
    )
    target = torch.randint(class_count, (row_count,), device=kernel)
    weight = torch.rand(class_count, dtype=torch.float64, device=kernel)
    default_thread_count, results = torch.get_num_threads(), []
    try:
        for thread_count in (1, 2, 3):
            torch.set_num_threads(thread_count)
            loss = functional.cross_entropy(outputs, target, weight)
            results.append((loss, *torch.autograd.grad(loss, outputs)))
    finally:
        torch.set_num_threads(default_thread_count)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@pytest.mark.parametrize("class_count", [2, 10, 100, 700, 2500])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_totals_of_probabilities_match_reference(kernel, class_count, dtype):
    probs = torch.randn(37, class_count).mul(4).softmax(1).to(dtype)
    target = torch.randint(class_count, (37,))
    probs[0], target[0] = torch.nan, -100
    probs[1], target[1] = 0, 1
    probs[1, 0], probs[1, 1] = 1, 2.0**-130  # subnormal in float32

    def compute_checked_totals(top_k=1):
        options = Options(totals=True, top_k=top_k, probabilities=True)
        actual = evaluate(probs.to(kernel), target.to(kernel), None, None, options).totals.cpu()
        expected = reference.evaluate(
            probs.double(), target, None, None, options, torch.float64
        ).totals
        assert actual[Total.ROWS].isnan() == expected[Total.ROWS].isnan()
        if not expected[Total.ROWS].isnan():
            torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0, equal_nan=True)
        return actual

    assert compute_checked_totals().isfinite().all()
    assert compute_checked_totals(top_k=2)[Total.ROWS] == 36
    probs[1, 1] = 0
    assert compute_checked_totals()[Total.CE].isinf()
    target[0] = 0
    assert compute_checked_totals()[Total.CE].isnan()
    probs[2, -1] = -1e-3
    assert compute_checked_totals()[Total.ROWS].isnan()
