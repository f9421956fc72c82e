"""The Triton back end against the chunked one in float64, on a GPU or in Triton's interpreter."""

import math
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers.dense_layers import create_layer_case
from helpers.random_cases import create_extreme_outputs, create_random_codebook
from torch.testing import assert_close

from occ_lightning import functional, tracing
from occ_lightning.ops import Options, reference, wide_codes
from occ_lightning.ops.linear import backends, chunked, triton
from occ_lightning.ops.linear.query import Query, Sum
from occ_lightning.ops.linear.triton import launch, probe, ranking, statistics, tiles
from occ_lightning.ops.options import Layer

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
each_dtype = pytest.mark.parametrize("dtype", tiles.DTYPES, ids=str)


@pytest.fixture
def launches(triton_device, monkeypatch):
    """Return a list that receives the name, grid and options of each kernel launch."""
    records, run_kernel = [], launch.run_kernel

    def record_launch(name, device, grid, *arguments, **options):
        records.append((name, grid, options))
        run_kernel(name, device, grid, *arguments, **options)

    monkeypatch.setattr(launch, "run_kernel", record_launch)
    return records


def get_layer(case):
    return Layer(*(x if x is None else x.detach() for x in case[:3]))


def convert_to_float64(tensors):
    return type(tensors)._make(
        x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in tensors
    )


def assert_close_to_scale(actual, expected, tolerance):
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * scale, equal_nan=True)


def check_statistics(layer, query, dtype, upstream_scale=1.0):
    """Compare the statistics, their gradients and any Jacobian with those of `chunked`."""
    wide_layer, wide_query = convert_to_float64(layer), convert_to_float64(query)
    expected = chunked.compute_statistics(wide_layer, wide_query, torch.float64)
    actual = triton.compute_statistics(layer, query, dtype)
    for index in Sum:
        assert_close_to_scale(actual.sums[index], expected.sums[index], 2e-5)
    assert torch.equal(actual.classes, expected.classes)
    assert_close(actual.max_scores.double(), expected.max_scores, rtol=1e-5, atol=1e-5)

    upstream = torch.randn_like(actual.sums) * upstream_scale
    upstream[Sum.WEIGHTED_SCORES] /= len(layer.weight)
    upstream[:, 1::3] = 0
    gradients, expected_gradients = (
        [None if x is None else x.new_full(x.shape, math.nan) for x in tensors]
        for tensors in (layer, wide_layer)
    )
    triton.compute_statistics_gradients(layer, query, actual.sums, upstream, dtype, gradients)
    chunked.compute_statistics_gradients(
        wide_layer, wide_query, expected.sums, upstream.double(), torch.float64, expected_gradients
    )
    if launch.is_plain_query(query):
        _, jacobian = triton.compute_statistics_with_jacobian(layer, query, dtype)
        arguments = layer.weight, query.target, jacobian, upstream, dtype
        gradients.append(triton.compute_input_gradient(*arguments))
        expected_gradients.append(expected_gradients[0])
    for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        if gradient is not None:
            assert_close_to_scale(gradient, expected_gradient, TOLERANCES[dtype])


def check_ranking(layer, target, excluded, dtype, k=3):
    wide_layer = convert_to_float64(layer)
    counts = triton.count_preceding_classes(layer, target, None, excluded, None, dtype)
    assert torch.equal(
        counts,
        chunked.count_preceding_classes(wide_layer, target, None, excluded, None, torch.float64),
    )
    actual = triton.compute_top_k(layer, k, excluded, dtype)
    expected = chunked.compute_top_k(wide_layer, k, excluded, torch.float64)
    assert torch.equal(actual.classes, expected.classes)
    assert_close_to_scale(actual.log_probs, expected.log_probs, 2e-5)


@each_dtype
@pytest.mark.parametrize("feature_count", [32, 33, 64, 65, 128])
def test_each_width_matches_chunked(triton_device, dtype, feature_count):
    case = create_layer_case(feature_count, (9, feature_count, 70), triton_device, dtype)
    check_statistics(get_layer(case), Query(case.target, case.excluded), dtype)
    check_ranking(get_layer(case), case.target, case.excluded, dtype)


@each_dtype
def test_all_options_match_chunked(triton_device, dtype):
    case = create_layer_case(1, (9, 16, 70), triton_device, dtype)
    class_weight = 1000 * torch.rand(70, device=triton_device)
    query = Query(case.target, None, class_weight, None, 3.0, True, True, True)
    check_statistics(get_layer(case), query, dtype)


def test_large_softcap_keeps_the_precision_of_small_scores(triton_device):
    case = create_layer_case(1, (5, 8, 20), triton_device)
    check_statistics(get_layer(case), Query(case.target, softcap=1e5), torch.float32)


@pytest.mark.parametrize(
    ("shape", "kernel_name"),
    [((3, 8, 270), "accumulate_statistics"), ((270, 8, 3), "store_class_gradients")],
)
def test_long_dimension_is_split(triton_device, launches, monkeypatch, shape, kernel_name):
    monkeypatch.setattr(launch, "_MIN_SPLIT_TILES", 1)
    case = create_layer_case(1, shape, triton_device, torch.float16, has_ties=True)
    layer = get_layer(case)._replace(bias=case.bias.detach().clamp(min=-1))
    check_statistics(layer, Query(case.target, needs_argmax=True), torch.float16)
    check_ranking(layer, case.target, None, torch.float16)
    assert min(grid[1] for name, grid, _ in launches if name == kernel_name) > 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("feature_count", [7, 8])
def test_small_buffers_process_chunks_of_classes(
    triton_device, launches, monkeypatch, dtype, feature_count
):
    monkeypatch.setattr(launch, "_BUFFER_BYTES", 1)
    case = create_layer_case(1, (2, feature_count, 150), triton_device, dtype)
    check_statistics(get_layer(case), Query(case.target, case.excluded), dtype)
    assert sum(name == "store_class_gradients" for name, _, _ in launches) == 3
    check_ranking(get_layer(case), case.target, case.excluded, dtype)


def test_strided_and_unaligned_tensors_are_supported(triton_device):
    case = create_layer_case(1, (6, 8, 70), triton_device)
    input, weight, bias = get_layer(case)
    layer = Layer(
        input.T.contiguous().T, F.pad(weight.flatten(), (1, 0))[1:].view(70, 8), bias[:1].expand(70)
    )
    target, excluded = case.excluded[:, 3], case.excluded.T.contiguous().T[:, ::2]
    check_statistics(layer, Query(target, excluded), torch.float32)
    check_ranking(layer, target, excluded, torch.float32)


def test_classes_of_other_shards_are_not_matched(triton_device):
    case = create_layer_case(1, (4, 8, 70), triton_device, has_ties=True)
    layer = get_layer(case)
    target = torch.tensor([70, 2**32 + 3, 3 - 2**32, 69], device=triton_device)
    excluded = target.flip(0)[:, None]
    check_statistics(layer, Query(target, excluded), torch.float32)
    arguments = target, layer.input.new_ones(4), excluded, None, torch.float32
    assert torch.equal(
        triton.count_preceding_classes(layer, *arguments),
        chunked.count_preceding_classes(layer, *arguments),
    )


def test_top_k_selects_tied_tiles_across_blocks(triton_device, monkeypatch):
    monkeypatch.setattr(ranking, "_SLOT_BLOCK", 2)
    weight = torch.zeros(200, 8, device=triton_device)
    weight[[40, 70, 100, 130], 0], weight[199, 0] = 1, 2
    layer = Layer(weight.new_ones(1, 8), weight, None)
    assert triton.compute_top_k(layer, 4, None, torch.float32).classes.tolist() == [
        [199, 40, 70, 100]
    ]


def test_nan_and_infinite_scores_match_chunked(triton_device):
    case = create_layer_case(1, (4, 8, 70), triton_device)
    layer = get_layer(case)
    layer.input[0, 0], layer.input[2, 0] = math.nan, math.inf
    query = Query(case.target, needs_argmax=True)
    assert_close(
        triton.compute_statistics(layer, query, torch.float32),
        chunked.compute_statistics(layer, query, torch.float32),
        equal_nan=True,
    )
    top_k = triton.compute_top_k(layer, 2, None, torch.float32)
    assert top_k.log_probs.isnan().all(1).tolist() == [True, False, True, False]
    assert top_k.classes[0].tolist() == [-1, -1]


@pytest.mark.parametrize("upstream_scale", [1e-9, 1e7])
def test_float16_products_scale_the_upstream_gradient(triton_device, upstream_scale):
    case = create_layer_case(1, (5, 8, 70), triton_device, torch.float16)
    layer = Layer(*(x.float() for x in get_layer(case)))  # as under autocast
    check_statistics(layer, Query(case.target), torch.float16, upstream_scale)


def test_float32_gradient_tolerates_another_rounding_of_a_large_score(triton_device):
    weight = torch.tensor([[2.0**40], [0.0]], device=triton_device)
    layer, query = Layer(weight.new_ones(1, 1), weight, None), Query(needs_squares=True)
    sums = triton.compute_statistics(layer, query, torch.float32).sums
    sums = sums.nextafter(torch.zeros_like(sums))
    upstream, gradient = torch.ones_like(sums), torch.empty_like(weight)
    outputs = [None, gradient, None]
    triton.compute_statistics_gradients(layer, query, sums, upstream, torch.float32, outputs)
    assert gradient.tolist() == [[3], [0]]


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_ignored_rows_are_never_read(triton_device, softcap):
    case = create_layer_case(1, (140, 8, 20), triton_device)
    is_valid = torch.arange(140, device=triton_device) % 20 == 0
    case.input.detach()[~is_valid] = math.nan
    gradients = []
    for input, target in [
        (case.input, case.target.where(is_valid, -100)),
        (case.input[is_valid], case.target[is_valid]),
    ]:
        loss = functional.linear_cross_entropy(
            input, case.weight, target, linear_bias=case.bias, softcap=softcap
        )
        gradients.append(torch.autograd.grad(loss, case.get_parameters()))
    assert_close(*gradients)


@pytest.mark.parametrize("is_jacobian_small", [False, True])
def test_loss_saves_a_small_jacobian(triton_device, launches, monkeypatch, is_jacobian_small):
    monkeypatch.setattr(statistics, "_MAX_JACOBIAN_ELEMENTS", 39 + is_jacobian_small)
    case = create_layer_case(0, (5, 8, 20), triton_device, torch.bfloat16)
    loss = functional.linear_cross_entropy(case.input, case.weight, case.target)
    launches.clear()
    loss.backward()
    expected_names = [] if is_jacobian_small else ["accumulate_input_gradient"]
    assert [name for name, _, _ in launches] == ["store_class_gradients", *expected_names]


@pytest.mark.parametrize("index", range(3))
def test_single_gradient_matches_dense(triton_device, index):
    case = create_layer_case(1, (5, 8, 20), triton_device)
    input, weight, bias = layer = get_layer(case)
    layer[index].requires_grad_()
    actual = functional.linear_cross_entropy(input, weight, case.target, linear_bias=bias)
    expected = F.cross_entropy(F.linear(*layer), case.target)
    assert_close(*(torch.autograd.grad(loss, layer[index]) for loss in (actual, expected)))


def test_compiled_loss_matches_eager(triton_device):
    case = create_layer_case(0, (5, 8, 20), triton_device, torch.bfloat16)
    torch.compiler.reset()
    compiled = torch.compile(functional.linear_cross_entropy, backend="aot_eager", fullgraph=True)
    results = []
    for function in compiled, functional.linear_cross_entropy:
        loss = function(case.input, case.weight, case.target)
        results.append((loss, *torch.autograd.grad(loss, case.get_parameters())))
    assert_close(*results)


@pytest.mark.parametrize("output_count", [33, 128])
def test_wide_code_is_not_tripled_under_tf32(triton_device, launches, request, output_count):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    codebook = create_random_codebook(70, output_count)
    outputs, target = torch.randn(6, output_count), torch.arange(6)
    outputs[0, codebook.matrix[0].argmin()] = -math.inf
    options = Options("ce", reduction="none", decode=True, totals=True)
    expected = reference.evaluate(outputs, target, None, codebook.packed, options, torch.float32)
    torch.set_float32_matmul_precision("medium")
    arguments = outputs.to(triton_device), target.to(triton_device), None, codebook, options
    assert_close(
        wide_codes.evaluate(*arguments), expected, check_device=False, rtol=1e-5, atol=1e-5
    )
    # On a GPU, the probe's launches may come first.
    widths = [options["FEATURES"] for name, _, options in launches if "accumulate" in name]
    assert widths[-1] == tiles.get_feature_block(output_count)


def test_wide_code_with_extreme_outputs_matches_reference(triton_device):
    codebook, outputs = create_random_codebook(70, 40), create_extreme_outputs(60, 40)
    target, options = torch.arange(60), Options("ce", reduction="none", decode=True)
    expected = reference.evaluate(outputs, target, None, codebook.packed, options, torch.float32)
    arguments = outputs.to(triton_device), target.to(triton_device), None, codebook, options
    actual = wide_codes.evaluate(*arguments)
    assert_close(actual, expected, check_device=False, equal_nan=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("feature_count", "dtype", "expected"),
    [(128, torch.float32, triton), (129, torch.float32, chunked), (8, torch.float64, chunked)],
)
def test_width_and_dtype_select_the_backend(triton_device, feature_count, dtype, expected):
    layer = get_layer(create_layer_case(0, (2, feature_count, 3), triton_device, dtype))
    assert backends.select_statistics_backend(layer, dtype) is expected
    assert backends.select_ranking_backend(layer, dtype) is expected
    assert backends.prefers_statistics(layer, dtype, Options("ce")) == (expected is triton)


@pytest.fixture
def unprobed_layer(triton_device, monkeypatch):
    monkeypatch.setattr(probe, "_reasons", {})
    monkeypatch.setattr(probe, "_warned_devices", set())
    monkeypatch.setattr(probe, "_EXACT_SHAPE", (5, 70))
    monkeypatch.setattr(probe, "_INEXACT_SHAPE", (5, 20))
    return get_layer(create_layer_case(1, (3, 64, 9), triton_device, torch.bfloat16))


def test_probe_runs_once_and_accepts_the_kernels(unprobed_layer, launches):
    random_state = torch.get_rng_state()
    assert triton.supports_layer(unprobed_layer, torch.bfloat16)
    assert torch.equal(torch.get_rng_state(), random_state)
    launches.clear()
    assert triton.get_output_layer_path(unprobed_layer.input.device) == ("triton", None)
    assert not launches


def test_probe_is_deferred_during_graph_capture(unprobed_layer, launches, monkeypatch):
    with monkeypatch.context() as capture:
        capture.setattr(tracing, "is_capturing_cuda_graph", lambda: True)
        assert not triton.supports_layer(unprobed_layer, torch.bfloat16)
    assert not launches
    assert triton.supports_layer(unprobed_layer, torch.bfloat16)


def test_probe_runs_while_compiling(unprobed_layer, launches):
    torch.compiler.reset()
    compiled = torch.compile(functional.linear_logsumexp, backend="aot_eager", fullgraph=True)
    actual = compiled(*unprobed_layer[:2])
    assert list(probe._reasons.values()) == [""]
    assert_close(actual, functional.linear_logsumexp(*unprobed_layer[:2]))


def remove_triton(monkeypatch):
    for name in [name for name in sys.modules if name.startswith(f"{triton.__name__}.kernels")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(launch, "import_kernels", launch.import_kernels.__wrapped__)


def break_compilation(monkeypatch):
    monkeypatch.setattr(ranking, "_SLOT_BLOCK", 3)  # not a power of 2


def corrupt_results(monkeypatch):
    monkeypatch.setattr(statistics, "store_target_scores", lambda *_: None)


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (remove_triton, "Triton cannot be imported"),
        (break_compilation, "kernels failed for torch.bfloat16"),
        (corrupt_results, "rank for torch.bfloat16 and up to 64 features is off by"),
    ],
)
def test_failed_probe_warns_once_and_uses_chunked(
    unprobed_layer, monkeypatch, inject_fault, message
):
    inject_fault(monkeypatch)
    with pytest.warns(UserWarning, match=f"chunked output layer.*{message}"):
        actual = functional.linear_logsumexp(*unprobed_layer[:2])
    assert_close(actual, F.linear(*unprobed_layer[:2]).float().logsumexp(1))
    with warnings.catch_warnings(action="error"):
        assert backends.select_ranking_backend(unprobed_layer, torch.bfloat16) is chunked
    path, cause = triton.get_output_layer_path(unprobed_layer.input.device)
    assert path == "chunked"
    assert message in cause


def round_operands_to_tf32(name, arguments):
    if name == "accumulate_statistics":
        input = (arguments[0].input.view(torch.int32) & -(1 << 13)).view(torch.float32)
        arguments[0] = arguments[0]._replace(input=input)


def offset_exponential_sums(name, arguments):
    if name == "merge_statistics":
        arguments[0].exponential_sum.mul_(1.005)


def lower_target_scores(name, arguments):
    if name == "count_preceding_classes" and not arguments[0].has_bias:
        arguments[5] = arguments[5].nextafter(arguments[5] - 1)


def discard_rounded_gradients(name, arguments):
    if name == "accumulate_input_gradient":
        output = arguments[-1]
        arguments[-1] = output._replace(rounded=torch.empty_like(output.rounded))


@pytest.mark.parametrize(
    ("modify_arguments", "dtype", "message"),
    [
        (round_operands_to_tf32, torch.float32, "kernels' inexact"),
        (offset_exponential_sums, torch.bfloat16, "top-k log-probabilities"),
        (lower_target_scores, torch.float16, "inexact rank of a top-k class"),
        (discard_rounded_gradients, torch.bfloat16, "inexact input gradient"),
    ],
)
def test_probe_detects_a_small_fault(unprobed_layer, monkeypatch, modify_arguments, dtype, message):
    run_kernel = launch.run_kernel

    def run_faulty_kernel(name, device, grid, *arguments, **options):
        modify_arguments(name, arguments := list(arguments))
        run_kernel(name, device, grid, *arguments, **options)

    monkeypatch.setattr(launch, "run_kernel", run_faulty_kernel)
    with pytest.warns(UserWarning, match=message):
        assert not triton.supports_layer(unprobed_layer, dtype)
