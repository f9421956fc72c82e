"""Skipped rows, the statistics, softcap and z-loss, on both sides of the kernel's thresholds."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers.dense_layers import (
    assert_close_with_gradients,
    compute_dense_scores,
    create_layer_case,
)
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from occ_lightning import functional
from occ_lightning.ops import Options, linear, native
from occ_lightning.ops.linear import chunked, cpu, dense, local
from occ_lightning.ops.linear.query import Query, Sum
from occ_lightning.ops.options import Layer

# With 5 features, a chunk has 256 rows up to 960 classes. With 16, it has 64 from 2,017 classes.
# A block has 96 classes, and there are 2 slices from 289 classes and 32 from 6,049.
THRESHOLD_SHAPES = [
    (1, 1, 191),
    (16, 3, 192),
    (17, 17, 193),
    (256, 5, 288),
    (257, 5, 289),
    (64, 16, 6048),
    (65, 16, 6049),
    (33, 130, 500),
]
each_shape = pytest.mark.parametrize(("seed", "shape"), list(enumerate(THRESHOLD_SHAPES)), ids=str)
each_backend = pytest.mark.parametrize("class_count", [100, 401], ids=["chunked", "fused"])


@pytest.fixture
def cpu_kernel(kernel):
    if native.cpu is None or kernel.type != "cpu":
        pytest.skip("requires the CPU kernel")


def compute_gradients(result, case, upstream=None):
    return torch.autograd.grad(result, case.get_parameters(), upstream)


def compute_loss(case, **options):
    return functional.linear_cross_entropy(
        case.input, case.weight, case.target, linear_bias=case.bias, **options
    )


def compute_logsumexp(case, **options):
    return functional.linear_logsumexp(
        case.input, case.weight, linear_bias=case.bias, excluded_classes=case.excluded, **options
    )


def compute_top_k_sum(case):
    return functional.linear_top_k(case.input, case.weight, 3, linear_bias=case.bias).values.sum(1)


def select_rows(case, row_mask):
    input = case.input.detach()[row_mask].requires_grad_()
    return case._replace(
        input=input, target=case.target[row_mask], excluded=case.excluded[row_mask]
    )


def fill_rows_with_nan(case, row_mask):
    input = case.input.detach().masked_fill(row_mask[:, None], math.nan)
    return case._replace(input=input.requires_grad_())


def assert_statistics_match_dense(case, query, tolerance=2e-5):
    actual, expected_case = local.compute_statistics(Layer(*case[:3]), query), case.to_float64()
    expected = dense.compute_statistics(compute_dense_scores(expected_case), query)
    for index in Sum:  # separately, because their magnitudes differ
        scale = expected.sums[index].detach().nan_to_num(0, 0, 0).abs().max().item()
        assert_close(actual.sums[index].double(), expected.sums[index], rtol=0, atol=2e-5 * scale)
    # Scale the sum over all classes, whose gradient would otherwise hide errors in the others.
    scales = torch.ones(len(Sum), 1)
    scales[Sum.WEIGHTED_SCORES] = 1 / len(case.weight)
    assert_close_with_gradients(
        actual.sums * scales, case, expected.sums * scales, expected_case, tolerance
    )
    assert_close(actual.max_scores.double(), expected.max_scores, rtol=1e-5, atol=1e-5)
    assert actual.classes.tolist() == expected.classes.tolist()


@each_shape
@pytest.mark.parametrize("softcap", [0.0, 20.0])
@pytest.mark.parametrize("has_ties", [False, True])
def test_statistics_match_dense(cpu_kernel, seed, shape, softcap, has_ties):
    case = create_layer_case(seed, shape, has_ties=has_ties)
    shard_target = case.target * 2 - shape[2] // 2  # some are below or above the layer's classes
    query = Query(shard_target, softcap=softcap, needs_squares=True, needs_argmax=True)
    if not has_ties:  # a sum of -inf scores has no finite reference
        class_weight = torch.rand(shape[2]) if seed % 2 else None
        query = query._replace(class_weight=class_weight, needs_score_sum=True)
    assert_statistics_match_dense(case, query)
    assert_statistics_match_dense(case, Query(case.target, case.excluded * 2, softcap=softcap))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_statistics_accept_any_strides_and_dtype(cpu_kernel, dtype):
    case = create_layer_case(1, (37, 21, 300), dtype=dtype)
    input, weight = (x.detach().T.contiguous().T.requires_grad_() for x in case[:2])
    case = case._replace(input=input, weight=weight)
    query = Query(case.target.repeat_interleave(2)[::2], case.excluded[:1, ::2].expand(37, -1))
    assert_statistics_match_dense(case, query, 2e-5 if dtype is torch.float32 else 1e-2)


@pytest.mark.parametrize("frozen_indices", [[0], [1], [0, 1], [1, 2]], ids=str)
def test_statistics_gradients_with_frozen_tensors(cpu_kernel, frozen_indices):
    case = create_layer_case(1, (37, 21, 300))
    expected = list(compute_gradients(compute_logsumexp(case).sum(), case))
    for index in frozen_indices:
        case[index].requires_grad_(False)
        expected[index] = None
    compute_logsumexp(case).sum().backward()
    assert_close([tensor.grad for tensor in case[:3]], expected)


# A bucket of exclusions has 32 classes up to 65,536 classes. A chunk holds 2^22 exclusions.
@pytest.mark.parametrize(
    ("row_count", "class_count", "excluded_count"),
    [(3, 65_536, 20_000), (3, 65_537, 20_000), (17, 200, 1 << 17), (17, 200, (1 << 18) + 1)],
)
def test_many_exclusions_match_dense(cpu_kernel, row_count, class_count, excluded_count):
    case = create_layer_case(1, (row_count, 2, class_count))
    excluded = torch.randint(-excluded_count, class_count, (row_count, excluded_count))
    excluded[:, -1] = class_count - 1
    assert_statistics_match_dense(case, Query(excluded=excluded))


def test_statistics_of_non_finite_scores_match_dense(cpu_kernel):
    case = create_layer_case(1, (4, 1, 400))
    weight = case.weight.detach().abs()
    weight[250] = 1e30
    layer = Layer(torch.tensor([[math.nan], [-math.inf], [1e30], [1.0]]), weight, None)
    query = Query(needs_squares=True, needs_argmax=True)
    expected = dense.compute_statistics(F.linear(*layer), query)
    assert_close(local.compute_statistics(layer, query), expected, equal_nan=True)


def test_excluded_infinite_score_leaves_gradients_finite(cpu_kernel):
    case = create_layer_case(1, (5, 3, 200))
    case.bias.data[7] = math.inf
    case.excluded[:, 0] = 7
    gradients = compute_gradients(compute_logsumexp(case).sum(), case)
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("softcap", [1e-3, 1.0, 1e6, 3e38])
def test_softcap_has_small_relative_error(cpu_kernel, softcap):
    scores = torch.logspace(-7, 8, 500) * torch.tensor([1, -1]).repeat(250)
    query = Query(torch.zeros(500, dtype=torch.int64), softcap=softcap)
    sums = local.compute_statistics(Layer(scores[:, None], torch.ones(192, 1), None), query).sums
    expected = dense.apply_softcap(scores.double(), softcap)
    assert_close(sums[Sum.TARGET_SCORE].double(), expected, rtol=5e-7, atol=0)


@each_backend
def test_row_mask_keeps_the_other_rows_statistics(cpu_kernel, class_count):
    case = create_layer_case(1, (300, 5, class_count), has_ties=True)
    row_mask, query = torch.rand(300) < 0.3, Query(case.target, needs_argmax=True)
    expected = local.compute_statistics(Layer(*case[:3]), query)
    layer = Layer(*fill_rows_with_nan(case, ~row_mask)[:3])
    actual = local.compute_statistics(layer, query._replace(row_mask=row_mask))
    assert_close(*([field[..., row_mask] for field in result] for result in (actual, expected)))
    assert not actual.sums[:, ~row_mask].any()


@each_backend
@pytest.mark.parametrize("valid_count", [1, 16, 17, 256, 257])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_ignored_rows_are_not_read(cpu_kernel, class_count, valid_count, reduction, monkeypatch):
    monkeypatch.setattr(chunked, "get_chunk_size", lambda *_: 256)
    case, is_valid = create_layer_case(1, (600, 5, class_count)), torch.randperm(600) < valid_count
    target = case.target.clamp(min=0).where(is_valid, -100)
    case = fill_rows_with_nan(case._replace(target=target), ~is_valid)
    valid_case = select_rows(case, is_valid)
    loss, expected_loss = (compute_loss(x, reduction=reduction) for x in (case, valid_case))
    gradients = compute_gradients(loss.sum(), case)
    expected = list(compute_gradients(expected_loss.sum(), valid_case))
    expected[0] = torch.zeros(600, 5).index_put((is_valid,), expected[0])
    if reduction == "none":
        expected_loss = torch.zeros(600).index_put((is_valid,), expected_loss)
    assert_close([loss, *gradients], [expected_loss, *expected])


@each_backend
@pytest.mark.parametrize("active_count", [0, 1, 40])
@pytest.mark.parametrize(
    "function", [partial(compute_loss, reduction="none"), compute_logsumexp, compute_top_k_sum]
)
def test_rows_with_zero_upstream_are_not_read(cpu_kernel, class_count, active_count, function):
    case, is_active = create_layer_case(1, (90, 5, class_count)), torch.randperm(90) < active_count
    upstream = torch.randn(90) * is_active
    expected = compute_gradients(function(case), case, upstream)
    case = fill_rows_with_nan(case, ~is_active)
    actual = compute_gradients(function(case), case, upstream)
    assert_close(actual, expected, rtol=0, atol=0)
    assert not actual[0][~is_active].any()
    assert bool(actual[1].any()) == (active_count > 0)


@each_backend
@pytest.mark.parametrize("valid_count", [0, 30])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_ignored_rows_are_decoded(cpu_kernel, class_count, valid_count, reduction):
    case = create_layer_case(1, (300, 5, class_count))
    target = case.target.clamp(min=0).where(torch.randperm(300) < valid_count, -100)
    options = Options("ce", reduction=reduction, decode=True, totals=True)
    results = linear.evaluate(Layer(*case[:3]), target, None, options)
    scores = compute_dense_scores(case)
    expected = F.cross_entropy(scores, target, reduction=reduction)
    assert results.classes.tolist() == scores.argmax(1).tolist()
    assert results.totals[0] == valid_count
    assert_close(results.loss, expected, equal_nan=True)
    assert_close(*(compute_gradients(loss.sum(), case) for loss in (results.loss, expected)))


def test_chunked_path_multiplies_only_valid_rows(cpu_kernel):
    case = create_layer_case(0, (40, 5, 100))
    target, input_gradient = case.target.clamp(min=0), torch.empty(40, 5)
    target[10:] = -100
    options, layer = Options("ce"), Layer(*case[:3])
    results = native.allocate_results(case.input, target, options, torch.float32)
    with FlopCounterMode(display=False) as counter:
        gradients = [input_gradient, None, None]
        chunked.evaluate(layer, target, None, None, options, torch.float32, results, gradients)
    assert counter.get_total_flops() == 2 * (2 * 10 * 5 * 100)  # the scores and one gradient


@each_backend
def test_compiled_operators_skip_ignored_rows(cpu_kernel, class_count):
    case = create_layer_case(1, (40, 5, class_count))
    expected = compute_gradients(compute_loss(case, softcap=4.0), case)
    case = fill_rows_with_nan(case, case.target < 0)
    torch.compiler.reset()
    loss = torch.compile(compute_loss, backend="aot_eager", fullgraph=True)(case, softcap=4.0)
    assert_close(compute_gradients(loss, case), expected)


# The cache holds the exponentials of all classes for 48 rows, but not for 64.
@pytest.mark.parametrize("row_count", [48, 64])
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_softcap_and_z_loss_in_cached_and_recomputed_blocks(cpu_kernel, row_count, softcap):
    case = create_layer_case(1, (row_count, 2, 150_000))
    case = case._replace(target=case.target.clamp(min=0))
    expected_case = case.to_float64()
    scores = compute_dense_scores(expected_case, softcap)
    expected = F.cross_entropy(scores, case.target) + 0.1 * scores.logsumexp(1).square().mean()
    actual = compute_loss(case, softcap=softcap, z_loss_weight=0.1)
    assert_close_with_gradients(actual, case, expected, expected_case)


@pytest.mark.parametrize("loss", ["ce", "mse", "target_mse"])
def test_fused_softcap_and_z_loss_match_the_statistics(cpu_kernel, loss, monkeypatch):
    case, weight = create_layer_case(1, (70, 9, 401)), torch.rand(401)
    options = Options(loss, decode=True, totals=True, softcap=6.0, z_loss_weight=0.01)

    def compute_results():
        results = linear.evaluate(Layer(*case[:3]), case.target, weight, options)
        return *results, *compute_gradients(results.loss, case)

    actual = compute_results()
    monkeypatch.setattr(cpu, "MIN_FUSED_CLASSES", 402)
    assert_close(actual, compute_results(), rtol=1e-5, atol=1e-6)


def test_fused_softcap_and_z_loss_have_a_second_derivative(cpu_kernel):
    case = create_layer_case(1, (6, 3, 200))

    def compute_second_derivative(case):
        loss = compute_loss(case, softcap=2.0, z_loss_weight=0.1)
        (gradient,) = torch.autograd.grad(loss, case.input, create_graph=True)
        return [x.float() for x in compute_gradients(gradient.square().sum(), case)]

    assert_close(compute_second_derivative(case), compute_second_derivative(case.to_float64()))


def test_results_are_bitwise_identical_for_any_thread_count(cpu_kernel, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    case, results = create_layer_case(1, (300, 40, 2000)), []
    for thread_count in 1, 2, 3:
        torch.set_num_threads(thread_count)
        values = compute_logsumexp(case), compute_loss(case, softcap=9.0, z_loss_weight=0.1)
        results.append([*values, *compute_gradients(sum(values).sum(), case)])
    assert_close(results[1:], results[:-1], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"code": None}, "`code` to be a `LinearCode`, got None"),
        ({"sums": torch.empty(3, 2)}, r"`sums` to be contiguous with shape \(4, 2\)"),
        ({"query": Query(target=torch.zeros(2))}, "`target` to have dtype int64"),
        ({"query": Query(excluded=torch.zeros(3, 1).long())}, r"`excluded` to have shape \(2, 1\)"),
        ({"query": Query(needs_argmax=True)}, "`max_scores` to be a tensor"),
        ({"gradient": torch.empty(2, 3)}, "`upstream` to be a tensor"),
    ],
)
def test_invalid_statistics_call_names_the_argument(cpu_kernel, overrides, message):
    code = native.LinearCode(torch.ones(5, 3), None)
    call = native.StatisticsCall(torch.ones(2, 3), code, Query(), torch.empty(len(Sum), 2))
    with pytest.raises(ValueError, match=message):
        native.run_statistics_kernel(call._replace(**overrides))
