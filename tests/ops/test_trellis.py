"""Compares the trellises of `binary` and `constant_weight` with the dense float64 reference."""

import math

import pytest
import torch
from helpers.random_cases import assert_matches_reference, create_random_case, shuffle_codewords
from torch.testing import assert_close

from occ_lightning import Codebook, functional, metrics
from occ_lightning.bench.timing import measure_peak_bytes
from occ_lightning.codes import trellis
from occ_lightning.ops import Options, evaluate, native, reference

FAMILIES = list(trellis.FAMILIES)
# The sizes of complete code families, those sizes plus or minus 1, and arbitrary counts.
CLASS_COUNTS = [3, 4, 5, 6, 7, 10, 11, 19, 20, 21, 35, 63, 64, 65, 100, 252, 253, 1000, 1025]


@pytest.fixture
def zero_trellis_size_threshold(monkeypatch):
    monkeypatch.setattr(trellis, "MIN_CLASSES_PER_NODE", 0)


def evaluate_with_gradient(evaluate_outputs, outputs):
    outputs = outputs.clone().requires_grad_()
    loss, classes, _ = evaluate_outputs(outputs)
    return (
        loss.detach().cpu().double(),
        torch.autograd.grad(loss.sum(), outputs)[0].cpu().double(),
        classes,
    )


def evaluate_kernel_and_reference(kernel, codebook, outputs, target, options):
    assert codebook.packed.nodes is not None
    actual = evaluate_with_gradient(
        lambda outputs: evaluate(outputs, target.to(kernel), None, codebook, options),
        outputs.to(kernel),
    )
    expected = evaluate_with_gradient(
        lambda outputs: reference.evaluate(
            outputs, target, None, codebook.packed, options, outputs.dtype
        ),
        outputs.double(),
    )
    return actual, expected


@pytest.mark.parametrize("seed_group", range(4))
def test_random_trellis_cases_match_reference(kernel, zero_trellis_size_threshold, seed_group):
    for seed in range(60 * seed_group, 60 * (seed_group + 1)):
        case = create_random_case(seed, kernel, CLASS_COUNTS, FAMILIES, shuffle_probability=0.5)
        try:
            assert_matches_reference(case)
        except AssertionError as error:
            summary = case.input.shape, case.input.dtype, case.codebook, case.options
            raise AssertionError(f"seed {seed}: {summary}") from error


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("decoder", ["likelihood", "euclidean", "hamming"])
def test_ties_and_extreme_outputs_match_reference(
    kernel, zero_trellis_size_threshold, name, is_shuffled, decoder
):
    codebook = (
        shuffle_codewords(Codebook.named(name, 45)) if is_shuffled else Codebook.named(name, 45)
    )
    values = torch.tensor([0.0, 1, -1, 2, 20, 25, -30, 200, -900, math.inf, -math.inf, math.nan])
    frequencies = torch.tensor([3.0] * 4 + [1.0] * 5 + [0.5, 2.0, 0.1])
    outputs = values[frequencies.multinomial(300 * codebook.num_outputs, True)].view(300, -1)
    outputs[0], outputs[1] = 0, -math.inf
    target = torch.randint(45, (300,))
    for loss, smoothing in ("ce", 0.0), ("mse", 0.0), ("ce", 0.1):
        options = Options(loss, "softmax", "none", -100, smoothing, decoder, True)
        actual, expected = evaluate_kernel_and_reference(kernel, codebook, outputs, target, options)
        assert torch.equal(actual[2].cpu(), expected[2])
        assert_close(actual[0], expected[0], rtol=1e-5, atol=1e-6, equal_nan=True)
        has_finite_loss = expected[0].isfinite()
        is_finite = outputs[
            has_finite_loss
        ].isfinite()  # the reference's gradient is 0 at infinite outputs
        assert_close(
            actual[1][has_finite_loss][is_finite],
            expected[1][has_finite_loss][is_finite],
            rtol=1e-5,
            atol=1e-6,
        )


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("loss", "smoothing"), [("ce", 0), ("mse", 0), ("target_mse", 0), ("ce", 0.1), ("mse", 0.1)]
)
def test_large_outputs_preserve_five_significant_digits(kernel, name, loss, smoothing):
    """Draw outputs near a few shared levels, because large, nearly equal scores cancel the most."""
    codebook = Codebook.named(name, 3001)
    shape = (240, codebook.num_outputs)
    levels = torch.randint(-2, 3, shape) * torch.tensor([0, 30, 4999.3]).repeat(80)[:, None]
    outputs = (levels + torch.randn(shape)).clamp(-1e4, 1e4)
    outputs[::7] = 9990 + torch.randn_like(outputs[::7])
    top_classes = (outputs.double() @ codebook.matrix.double().T).topk(3).indices
    target = torch.where(torch.arange(240) % 4 == 3, torch.randint(3001, (240,)), top_classes[:, 0])
    target[1::4] = top_classes[1::4, 2]
    options = Options(loss, reduction="none", label_smoothing=smoothing)
    actual, expected = evaluate_kernel_and_reference(kernel, codebook, outputs, target, options)
    assert (actual[0] >= 0).all()
    for actual_values, expected_values in zip(actual[:2], expected[:2], strict=True):
        assert (
            (actual_values - expected_values).abs() <= 1e-5 * expected_values.abs().clamp(min=1)
        ).all()


def test_small_loss_and_gradient_preserve_relative_precision(kernel):
    codebook, target = Codebook.constant_weight(1000), torch.tensor([0, 500, 999])
    for loss in "ce", "mse":
        actual, expected = evaluate_kernel_and_reference(
            kernel, codebook, 14 * codebook.matrix[target], target, Options(loss, reduction="none")
        )
        assert_close(actual[:2], expected[:2], rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_million_classes_allocate_no_per_class_memory(kernel, name):
    codebook = Codebook.named(name, 1_000_000)
    outputs = torch.zeros(8, codebook.num_outputs, device=kernel, requires_grad=True)
    target = torch.arange(999_992, 1_000_000, device=kernel)

    def run_step():
        loss, classes = functional.loss_and_decode(
            outputs, target, codebook=codebook, label_smoothing=0.1
        )
        loss.backward()
        assert loss.item() == pytest.approx(math.log(1e6))
        assert not classes.any()
        metric_values = metrics.Measures(codebook).to(kernel)(outputs, target)
        assert metric_values["mse"].item() == pytest.approx(1 - 1e-6, abs=3e-7)

    assert measure_peak_bytes(run_step, kernel) < 1_000_000
    assert codebook.packed.words is None
    assert codebook.to_dict()["matrix"] is None
    assert not codebook._copies["dense"]
    assert not codebook._copies["matrix"]


@pytest.mark.parametrize("decoder", ["likelihood", "euclidean", "hamming"])
def test_decoding_near_ties_matches_reference(kernel, decoder):
    codebook = shuffle_codewords(Codebook.constant_weight(3000))
    outputs = torch.stack([torch.zeros(14), *(level + torch.rand(14) for level in (-20, -14, 30))])
    options = Options(decoder=decoder, decode=True)
    expected = reference.evaluate(
        outputs.double(), None, None, codebook.packed, options, torch.float64
    ).classes
    assert torch.equal(
        functional.decode(outputs.to(kernel), codebook=codebook, decoder=decoder).cpu(), expected
    )


def test_trellis_supports_compilation_and_second_derivatives(device):
    codebook = shuffle_codewords(Codebook.binary(500))
    outputs = torch.randn(4, 9, dtype=torch.float64, device=device, requires_grad=True)
    target = torch.randint(500, (4,), device=device)
    soft_target = torch.rand(4, 500, device=device).softmax(1)

    def compute_loss(outputs):
        return functional.mse(outputs, target, codebook=codebook) + functional.cross_entropy(
            outputs, soft_target, codebook=codebook
        )

    assert torch.autograd.gradgradcheck(compute_loss, outputs, fast_mode=True)
    torch.compiler.reset()
    compiled = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    assert_close(
        torch.autograd.grad(compiled(outputs), outputs),
        torch.autograd.grad(compute_loss(outputs), outputs),
    )


def test_corrupt_trellis_does_not_access_out_of_bounds(kernel):
    code = shuffle_codewords(Codebook.constant_weight(300)).packed
    corrupt_fields = {
        name: torch.randint_like(getattr(code, name), -99, 999) for name in ("nodes", "order")
    }
    outputs, target = torch.randn(20, 11, device=kernel), torch.randint(300, (20,), device=kernel)
    options = Options("mse", decode=True)
    results = native.allocate_results(outputs, target, options, outputs.dtype)
    code = code._replace(**corrupt_fields).to(kernel)
    native.run_kernel(
        native.Call(outputs, target, None, code, options, results, torch.empty_like(outputs))
    )
    assert (results.classes >= -99).all()
    assert (results.classes < 999).all()
