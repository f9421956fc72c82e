"""The log-sum-exp, rank, top-k and loss options of the output layer, against dense float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers.dense_layers import (
    assert_close_with_gradients,
    compute_dense_ranks,
    compute_dense_scores,
    compute_dense_top_k,
    create_exclusion_mask,
    create_layer_case,
)

from occ_lightning import functional
from occ_lightning.ops import Options, linear, reference
from occ_lightning.ops.linear import chunked, local, losses
from occ_lightning.ops.options import Layer

SHAPES = [(1, 1, 23), (5, 7, 191), (37, 16, 193), (70, 33, 1201), (131, 130, 300)]
each_shape = pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)), ids=str)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "_CHUNK_BYTES", 1 << 19)


def call_logsumexp(case, **options):
    return functional.linear_logsumexp(case.input, case.weight, linear_bias=case.bias, **options)


def call_rank(case, **options):
    return functional.linear_target_rank(
        case.input, case.weight, case.target, linear_bias=case.bias, **options
    )


def call_top_k(case, k, **options):
    return functional.linear_top_k(case.input, case.weight, k, linear_bias=case.bias, **options)


def call_loss(case, **options):
    return functional.linear_cross_entropy(
        case.input, case.weight, case.target, linear_bias=case.bias, **options
    )


@each_shape
@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("has_ties", [False, True])
def test_logsumexp_matches_dense(device, seed, shape, softcap, has_ties):
    case = create_layer_case(seed, shape, device, has_ties=has_ties)
    for excluded in None, case.excluded:
        expected_case = case.to_float64()
        scores = compute_dense_scores(expected_case, softcap)
        if excluded is not None:
            scores = scores.masked_fill(create_exclusion_mask(excluded.cpu(), shape[2]), -math.inf)
        actual = call_logsumexp(case, softcap=softcap, excluded_classes=excluded)
        assert_close_with_gradients(actual, case, scores.logsumexp(1), expected_case)


def test_logsumexp_without_classes_is_minus_infinity_with_zero_gradient(device):
    case = create_layer_case(1, (2, 4, 200), device)
    excluded = torch.stack([torch.arange(200), torch.full((200,), -1)]).to(device)
    result = call_logsumexp(case, excluded_classes=excluded)
    assert result[0] == -math.inf
    F.softplus(result).sum().backward()
    assert not case.input.grad[0].any()
    assert case.weight.grad.isfinite().all()


def test_logsumexp_excludes_a_dominant_class_without_cancellation(device):
    weight = torch.zeros(300, 1, device=device)
    weight[7] = 200
    excluded = torch.tensor([[7]], device=device)
    result = functional.linear_logsumexp(weight.new_ones(1, 1), weight, excluded_classes=excluded)
    assert result.item() == pytest.approx(math.log(299))


@each_shape
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_rank_and_top_k_break_ties_by_index(device, seed, shape, dtype):
    case = create_layer_case(seed, shape, device, dtype, has_ties=True)
    scores = compute_dense_scores(case.to_float64()).detach()
    for excluded in None, case.excluded:
        cpu_excluded = None if excluded is None else excluded.cpu()
        expected_ranks = compute_dense_ranks(scores, case.target.cpu(), cpu_excluded)
        assert call_rank(case, excluded_classes=excluded).tolist() == expected_ranks.tolist()
        for k in {1, 10, min(100, shape[2]), min(1000, shape[2])}:
            _, expected_classes = compute_dense_top_k(scores, k, cpu_excluded)
            classes = call_top_k(case, k, excluded_classes=excluded).indices
            assert classes.tolist() == expected_classes.tolist()


@each_shape
def test_top_k_with_exclusions_matches_dense(device, seed, shape):
    case = create_layer_case(seed, shape, device)
    for k in 3, min(shape[2], 200):
        expected_case = case.to_float64()
        scores = compute_dense_scores(expected_case)
        sorted_log_probs, _ = compute_dense_top_k(scores, k, expected_case.excluded)
        actual, classes = call_top_k(case, k, excluded_classes=case.excluded)
        torch.testing.assert_close(actual.cpu().double(), sorted_log_probs, rtol=0, atol=1e-4)
        # Scores that differ only by rounding may swap, so compare gradients for the same classes.
        mask = create_exclusion_mask(expected_case.excluded, shape[2])
        log_probs = scores.masked_fill(mask, -math.inf).log_softmax(1)
        expected = log_probs.gather(1, classes.cpu().clamp(min=0)).where(
            classes.cpu() >= 0, -math.inf
        )
        assert_close_with_gradients(actual, case, expected, expected_case)


def test_rank_agrees_with_top_k_for_duplicate_real_valued_weights(device):
    case = create_layer_case(0, (40, 50, 120), device)
    case = case._replace(weight=case.weight.detach().repeat(4, 1))
    classes = call_top_k(case, 30).indices
    for position in 0, 1, 6, 29:
        assert call_rank(case._replace(target=classes[:, position])).unique().tolist() == [
            position + 1
        ]


def test_nan_row_gets_the_last_rank(device):
    case = create_layer_case(0, (3, 4, 250), device)
    input = case.input.detach().clone()
    input[2, 0] = math.nan
    assert call_rank(case._replace(input=input))[2] == 250


@each_shape
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("softcap", "z_loss_weight"), [(2.5, 0.0), (None, 0.1), (30.0, 1e-2)])
def test_softcap_and_z_loss_match_dense(device, seed, shape, reduction, softcap, z_loss_weight):
    case = create_layer_case(seed, shape, device)
    for weight, smoothing in (None, 0.0), (torch.rand(shape[2]) + 0.1, 0.2):
        expected_case = case.to_float64()
        scores, is_valid = compute_dense_scores(expected_case, softcap), expected_case.target >= 0
        options = {"reduction": reduction, "label_smoothing": smoothing}
        z_losses = z_loss_weight * scores.logsumexp(1).square() * is_valid
        z_loss = {"none": z_losses, "sum": z_losses.sum(), "mean": z_losses[is_valid].mean()}
        expected = z_loss[reduction] + F.cross_entropy(
            scores, expected_case.target, None if weight is None else weight.double(), **options
        )
        options |= {"softcap": softcap, "z_loss_weight": z_loss_weight}
        actual = call_loss(case, weight=None if weight is None else weight.to(device), **options)
        assert_close_with_gradients(actual, case, expected, expected_case)


@each_shape
@pytest.mark.parametrize(
    ("loss", "smoothing"), [("ce", 0.1), ("mse", 0.0), ("mse", 0.1), ("target_mse", 0.0)]
)
def test_losses_from_statistics_match_the_reference(device, seed, shape, loss, smoothing):
    case, weight = create_layer_case(seed, shape, device), torch.rand(shape[2], device=device)
    options = Options(loss, label_smoothing=smoothing, decode=True, totals=True)
    query = losses.create_query(case.target, weight, options)
    statistics = local.compute_statistics(Layer(*case[:3]), query)
    actual = losses.compute_results(statistics, case.target, weight, shape[2], options)
    expected_case = case.to_float64()
    scores, target = compute_dense_scores(expected_case), expected_case.target
    expected = reference.evaluate(
        scores, target, weight.cpu().double(), None, options, scores.dtype
    )
    assert actual.classes.tolist() == expected.classes.tolist()
    torch.testing.assert_close(actual.totals.cpu(), expected.totals, rtol=1e-5, atol=1e-6)
    assert_close_with_gradients(actual.loss, case, expected.loss, expected_case)


def test_soft_targets_support_softcap_and_z_loss(device):
    case = create_layer_case(1, (6, 5, 40), device)
    case = case._replace(target=case.target.clamp(min=0))
    options = {"softcap": 2.0, "z_loss_weight": 0.1}
    soft_case = case._replace(target=F.one_hot(case.target, 40).float())
    torch.testing.assert_close(call_loss(soft_case, **options), call_loss(case, **options))


def test_output_dtype_avoids_rounding_to_16_bits(device):
    case = create_layer_case(1, (9, 4, 300), device, torch.bfloat16, has_ties=True)
    case = case._replace(target=torch.zeros_like(case.target))
    expected = F.cross_entropy(compute_dense_scores(case.to_float64()), case.target.cpu())
    loss = call_loss(case, output_dtype=torch.float32)
    assert loss.dtype is torch.float32
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    assert call_loss(case).dtype is torch.bfloat16


def compute_all_results(case):
    return (
        call_logsumexp(case, softcap=5.0, excluded_classes=case.excluded),
        call_loss(case, softcap=5.0, z_loss_weight=0.01),
        call_top_k(case, 40, excluded_classes=case.excluded).values.sum(-1),
        call_rank(case, excluded_classes=case.excluded),
    )


def test_compiled_and_autocast_calls_match_eager(device):
    case = create_layer_case(3, (12, 8, 300), device, has_ties=True)
    expected = compute_all_results(case)
    expected_gradients = torch.autograd.grad(sum(expected[:3]).sum(), case.get_parameters())
    compiled = torch.compile(compute_all_results, backend="aot_eager", fullgraph=True)(case)
    torch.testing.assert_close(compiled, expected)
    gradients = torch.autograd.grad(sum(compiled[:3]).sum(), case.get_parameters())
    torch.testing.assert_close(gradients, expected_gradients)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(compute_all_results(case), expected)


def test_leading_dimensions_and_empty_batches_are_supported(device):
    case = create_layer_case(1, (12, 8, 300), device)
    expected = compute_all_results(case)
    names = "input", "target", "excluded"
    reshaped = case._replace(**{name: getattr(case, name).unflatten(0, (3, 4)) for name in names})
    for actual_result, expected_result in zip(compute_all_results(reshaped), expected, strict=True):
        shape = (3, 4) if expected_result.ndim else ()
        torch.testing.assert_close(actual_result, expected_result.reshape(shape))
    empty = case._replace(**{name: getattr(case, name)[:0] for name in names})
    assert [result.shape for result in compute_all_results(empty)] == [(0,), (), (0,), (0,)]


def test_logsumexp_has_a_second_derivative(device):
    case = create_layer_case(1, (3, 2, 11), device, torch.float64)

    def compute_logsumexp(*layer):
        return linear.compute_logsumexp(Layer(*layer), 2.0, case.excluded)

    assert torch.autograd.gradgradcheck(compute_logsumexp, case[:3], fast_mode=True)


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (
            lambda case: call_rank(case, excluded_classes=case.excluded + 300),
            IndexError,
            "for 200 classes",
        ),
        (lambda case: call_rank(case._replace(target=case.target + 1)), IndexError, "target -99"),
        (lambda case: call_rank(case._replace(target=case.target.float())), TypeError, "float32"),
        (
            lambda case: call_top_k(case, 1, excluded_classes=case.excluded[0]),
            ValueError,
            r"got \(9,\)",
        ),
        (lambda case: call_logsumexp(case, excluded_classes=case.excluded > 0), TypeError, "bool"),
        (lambda case: call_logsumexp(case, softcap=0.0), ValueError, "`softcap`.*got 0.0"),
        (lambda case: call_loss(case, z_loss_weight=-1), ValueError, "`z_loss_weight`.*got -1"),
        (lambda case: call_loss(case, output_dtype=torch.int64), TypeError, "`output_dtype`"),
        (lambda case: call_loss(case, softcap=1.0, ignore_index=5), IndexError, "target -100"),
    ],
)
def test_invalid_argument_is_named(call, error_type, message):
    with pytest.raises(error_type, match=message):
        call(create_layer_case(1, (4, 3, 200)))


def test_vmap_rejects_an_out_of_bounds_target():
    case = create_layer_case(0, (4, 3, 200))

    def compute_rank(input, target):
        return functional.linear_target_rank(input, case.weight, target)

    assert torch.vmap(compute_rank)(case.input, case.target).tolist() == call_rank(case).tolist()
    with pytest.raises(RuntimeError, match="out of bounds"):
        torch.vmap(compute_rank)(case.input, case.target + 1000)
