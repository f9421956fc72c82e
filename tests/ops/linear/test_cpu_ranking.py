"""The CPU kernel's target scores, target ranks and top-k, against dense float64."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers.dense_layers import create_layer_case
from torch.testing import assert_close

from occ_lightning.ops import native
from occ_lightning.ops.linear import backends, chunked, cpu, cpu_ranking, dense
from occ_lightning.ops.options import Layer

# As rows x features x classes. These cover each tile height, both transposed operands, several
# groups of rows, and both sides of the block sizes (64, 192, 384) and feature limits (4, 64, 512).
SHAPES = [
    (1, 1, 1),
    (2, 3, 383),
    (3, 4, 384),
    (5, 64, 385),
    (6, 65, 192),
    (7, 130, 193),
    (16, 33, 7001),
    (70, 512, 400),
    (23, 513, 700),
    (6, 513, 400),
    (257, 17, 800),
]
assert_identical = partial(assert_close, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(autouse=True)
def require_cpu_kernel(kernel):
    if native.cpu is None or kernel.type != "cpu":
        pytest.skip("requires the CPU kernel")


def create_inputs(seed, shape, dtype=torch.float32, has_ties=False):
    case = create_layer_case(seed, shape, dtype=dtype, has_ties=has_ties)
    return Layer(*(x if x is None else x.detach() for x in case[:3])), case.target, case.excluded


def create_layer_from_scores(scores, row_count=2):
    """Return a layer whose rows all have `scores`, and that has many segments."""
    return Layer(torch.zeros(row_count, 65), torch.zeros(len(scores), 65), scores.float())


def compute_exact_scores(layer):
    return F.linear(*(x if x is None else x.double() for x in layer))


def count_preceding(layer, target, excluded=None, target_scores=None, row_mask=None):
    return cpu_ranking.count_preceding_classes(
        layer, target, target_scores, excluded, row_mask, torch.float32
    )


def compute_top_k(layer, k, excluded=None):
    return cpu_ranking.compute_top_k(layer, k, excluded, torch.float32)


def compute_all_results(layer, target, excluded, k=40):
    return (
        cpu_ranking.compute_target_scores(layer, target, torch.float32),
        count_preceding(layer, target, excluded),
        *compute_top_k(layer, k, excluded),
    )


def assert_matches_dense(layer, target, excluded, k_values):
    """The scores of `layer` must be exact in float32, and not NaN."""
    scores = compute_exact_scores(layer)
    target_scores = cpu_ranking.compute_target_scores(layer, target, torch.float32)
    assert_identical(target_scores.double(), dense.gather_scores(scores, target))
    expected_counts = dense.count_preceding_classes(scores, target, None, excluded)
    assert_identical(count_preceding(layer, target, excluded), expected_counts)
    scores = dense.mask_classes(scores, excluded)
    order = scores.argsort(descending=True, stable=True)
    expected_log_probs = scores.log_softmax(1).gather(1, order).float()
    for k in {min(k, scores.shape[1]) for k in k_values}:
        log_probs, classes = compute_top_k(layer, k, excluded)
        assert_identical(classes, order[:, :k])
        assert_close(log_probs, expected_log_probs[:, :k], rtol=1e-6, atol=1e-12, equal_nan=True)


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)), ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_tied_scores_match_dense(seed, shape, dtype):
    layer, target, excluded = create_inputs(seed, shape, dtype, has_ties=True)
    assert_matches_dense(layer, target, excluded, [1, 15, 16, 100])
    assert_matches_dense(layer, target, None, [10, 1000])


SCORE_PATTERNS = {
    "random": lambda x: torch.randn(len(x)),
    "ascending": lambda x: x / 64,
    "descending": lambda x: -x / 64,
    "ascending_ties": lambda x: x // 500,
    "constant": torch.zeros_like,
    "one_lane": lambda x: x * (x % 16 == 3),
    "wide_range": lambda x: torch.randn(len(x)) * 10 ** (torch.rand(len(x)) * 60 - 30),
    "adjacent_floats": lambda x: 1 + torch.randint(50, x.shape) * 2.0**-23,
    "few_finite": lambda x: torch.where(x % 1000 == 999, x, -math.inf),
    "none_finite": lambda x: x - math.inf,
    "one_infinite": lambda x: torch.where(x == 3000, math.inf, x),
    "many_infinite": lambda x: torch.where(x % 3 == 2, math.inf, x),
}


@pytest.fixture
def set_thread_count(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    return torch.set_num_threads


@pytest.mark.parametrize("pattern", SCORE_PATTERNS)
@pytest.mark.parametrize("thread_count", [1, 3])
def test_score_pattern_matches_dense(pattern, thread_count, set_thread_count):
    layer = create_layer_from_scores(SCORE_PATTERNS[pattern](torch.arange(5003.0)), row_count=3)
    set_thread_count(thread_count)
    k_values = [1, 2, 15, 16, 100, 175, 176, 280, 321, 1000, 2500, 5003]
    assert_matches_dense(layer, torch.tensor([0, 3000, 5002]), None, k_values)


@pytest.mark.parametrize("count", [0, 1, 319, 320, 321, 6000])
def test_any_number_of_exclusions_matches_dense(count):
    layer, target, _ = create_inputs(1, (5, 8, 900), has_ties=True)
    excluded = torch.randint(900, (5, count))
    excluded[0] = torch.tensor([-1, 900, 2**32 + 5, -(2**63), 2**63 - 1]).repeat(count)[:count]
    assert_matches_dense(layer, target, excluded, [20])


@pytest.mark.parametrize("shape", [(1, 50, 2000), (16, 130, 2000), (70, 50, 2000), (9, 600, 800)])
def test_duplicate_weight_rows_tie_and_rank_agrees_with_top_k(shape):
    layer, _, _ = create_inputs(1, shape)
    period = shape[2] // 4 + 1
    indices = torch.arange(shape[2]) % period
    layer = Layer(layer.input, layer.weight[indices], layer.bias[indices])
    log_probs, classes = compute_top_k(layer, 60)
    assert_identical(classes[:, 2], classes[:, 0] + 2 * period)
    expected = compute_exact_scores(layer).log_softmax(1).gather(1, classes)
    assert_close(log_probs, expected.float())
    for position in 0, 1, 2, 31, 59:
        assert count_preceding(layer, classes[:, position]).unique().tolist() == [position]


def test_shard_counts_sum_to_the_whole_count():
    layer, target, excluded = create_inputs(1, (40, 70, 300))
    layer = Layer(layer.input, layer.weight.repeat(3, 1), layer.bias.repeat(3))
    target = torch.randint(900, target.shape)
    shards = [
        (Layer(layer.input, layer.weight[start:end], layer.bias[start:end]), start)
        for start, end in [(0, 7), (7, 500), (500, 900)]
    ]
    target_scores = sum(
        cpu_ranking.compute_target_scores(shard, target - start, torch.float32)
        for shard, start in shards
    )
    counts = sum(
        count_preceding(shard, target - start, excluded - start, target_scores)
        for shard, start in shards
    )
    assert_identical(counts, count_preceding(layer, target, excluded))


@pytest.mark.parametrize("fraction", [0.0, 0.3, 1.0])
def test_row_mask_skips_rows(fraction):
    layer, target, excluded = create_inputs(1, (300, 9, 400))
    row_mask = torch.rand(300) < fraction
    expected = count_preceding(layer, target, excluded) * row_mask
    assert_identical(count_preceding(layer, target, excluded, row_mask=row_mask), expected)


@pytest.mark.parametrize("nan_classes", [[0], [2999], list(range(10, 3000))], ids=len)
def test_nan_score_invalidates_top_k_unless_excluded(nan_classes):
    scores = torch.randn(3000)
    scores[nan_classes] = math.nan
    layer = create_layer_from_scores(scores)
    excluded = torch.tensor([nan_classes, [-1] * len(nan_classes)])
    for k in 1, 50:
        log_probs, classes = compute_top_k(layer, k, excluded)
        expected = dense.compute_top_k(scores.expand(2, -1), k, excluded)
        assert_identical(classes, expected.classes)
        assert_close(log_probs, expected.log_probs, equal_nan=True)
    for target in torch.tensor([5, 5]), torch.tensor(nan_classes[:1] * 2):
        expected = dense.count_preceding_classes(scores.expand(2, -1), target, None, excluded)
        assert_identical(count_preceding(layer, target, excluded), expected)


@pytest.mark.parametrize("margin", [10, 25, 30, 60])
@pytest.mark.parametrize("best_class", [0, 1500, 2999])
def test_confident_row_has_a_small_relative_error(margin, best_class):
    scores = torch.randn(3000)
    scores[best_class] = margin
    others = (scores.double() - margin).exp().index_fill(0, torch.tensor(best_class), 0)
    log_prob = compute_top_k(create_layer_from_scores(scores), 1).log_probs[0].item()
    assert log_prob == pytest.approx(-math.log1p(others.sum()), rel=2e-6, abs=0)


@pytest.mark.parametrize("shape", [(1, 64, 20_000), (40, 200, 3000), (530, 20, 2000)], ids=str)
def test_results_are_identical_for_any_thread_count(shape, set_thread_count):
    inputs, results = create_inputs(1, shape), []
    for thread_count in 1, 2, 3, 8:
        set_thread_count(thread_count)
        results.append(compute_all_results(*inputs))
    assert_identical(results[1:], results[:-1])


def test_results_do_not_depend_on_the_other_rows():
    layer, target, excluded = create_inputs(1, (300, 100, 2500))
    expected = compute_all_results(layer, target, excluded)
    for row_count in 1, 4, 16, 35:
        part = layer._replace(input=layer.input[:row_count])
        actual = compute_all_results(part, target[:row_count], excluded[:row_count])
        assert_identical(actual, [result[:row_count] for result in expected])


LAYOUTS = {
    "column_major": lambda x: x.t().contiguous().t(),
    "strided": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "padded": lambda x: F.pad(x, (1, 2))[..., 1:-2],
    "broadcast": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_strides_do_not_change_results(layout, dtype):
    layer, target, excluded = create_inputs(1, (32, 70, 500), dtype)
    tensors = [LAYOUTS[layout](x) for x in (*layer, target, excluded)]
    copies = [x.contiguous() for x in tensors]
    assert_identical(*(compute_all_results(Layer(*x[:3]), *x[3:]) for x in (tensors, copies)))


def test_backend_is_selected_by_class_count_and_dtype():
    def select_backend(class_count, dtype):
        layer, _, _ = create_inputs(1, (2, 3, class_count), dtype)
        return backends.select_ranking_backend(layer, dtype)

    assert select_backend(cpu.MIN_FUSED_CLASSES, torch.float32) is cpu_ranking
    assert select_backend(cpu.MIN_FUSED_CLASSES - 1, torch.float32) is chunked
    assert select_backend(cpu.MIN_FUSED_CLASSES, torch.float64) is chunked


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer, _: compute_top_k(layer, 0), r"`k` to be in \[1, 200\], got 0"),
        (lambda layer, _: compute_top_k(layer, 201), "`k`.*got 201"),
        (lambda layer, target: compute_top_k(layer, 1, target), "`excluded` to be an int64 matrix"),
        (lambda layer, target: compute_top_k(layer, 1, target[None]), "`excluded` to have shape"),
        (lambda layer, target: count_preceding(layer, target.int()), "`target` to have dtype"),
        (lambda layer, target: count_preceding(layer, target[1:]), "`target` to have shape"),
        (lambda layer, target: count_preceding(layer, target, None, target), "`target_scores`"),
        (
            lambda layer, target: count_preceding(layer, target, row_mask=torch.ones(5).bool()),
            r"`row_indices` to be in \[0, 4\), got 4",
        ),
    ],
)
def test_kernel_rejects_invalid_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call(*create_inputs(1, (4, 3, 200))[:2])
