"""Compares the fused output layer with `F.linear` and the float64 reference."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from occ_lightning import Codebook, CodeHead, functional
from occ_lightning.bench.timing import measure_peak_bytes
from occ_lightning.ops import Options, Total, linear, native, reference
from occ_lightning.ops.linear import chunked
from occ_lightning.ops.options import Layer


def create_layer(
    device, row_count=70, feature_count=19, class_count=401, dtype=torch.float32, has_bias=True
):
    shapes = (row_count, feature_count), (class_count, feature_count), (class_count,)
    tensors = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    target = torch.randint(class_count, (row_count,), device=device)
    return Layer(*tensors[:2], tensors[2] if has_bias else None), target


def compute_fused_loss(layer, target, **options):
    return functional.linear_cross_entropy(*layer[:2], target, linear_bias=layer.bias, **options)


def compute_torch_loss(layer, target, **options):
    return F.cross_entropy(F.linear(*layer), target, **options)


def append_gradients(loss, layer, upstream=None, **options):
    leaves = [x for x in layer if x is not None and x.requires_grad]
    return loss, *torch.autograd.grad(loss, leaves, upstream, **options)


def assert_near(actual, expected, tolerance):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        error = (actual_tensor.detach().cpu().double() - expected_tensor.detach()).norm()
        norm = expected_tensor.norm()
        assert error <= tolerance * norm + 1e-6, (actual_tensor.shape, error / norm)


def copy_to_float64(layer):
    return Layer(
        *(
            x if x is None else x.detach().cpu().double().requires_grad_(x.requires_grad)
            for x in layer
        )
    )


@pytest.mark.parametrize("seed", range(60))
def test_code_path_for_random_layer_matches_reference(kernel, seed, monkeypatch):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    monkeypatch.setattr(chunked, "_CHUNK_BYTES", choose([1 << 16, 1 << 24]))
    dtype = choose([torch.float32] * 4 + [torch.bfloat16, torch.float16, torch.float64])
    sizes = [1, 15, 17, 64, 131, 300], [1, 5, 16, 33, 70, 130], [2, 100, 192, 289, 1001]
    if native.cpu is None and kernel.type == "cpu":  # in emulation
        sizes = [1, 17], [5], [2, 289]
    layer, target = create_layer(kernel, *map(choose, sizes), dtype, choose([False, True]))
    input, weight = layer.input.detach() / layer.input.shape[1] ** 0.5, layer.weight.detach()
    input, weight = (
        choose([x, x.T.contiguous().T, x.repeat(1, 2)[:, ::2]]) for x in (input, weight)
    )
    frozen_name = choose(["nothing", "nothing", "input", "weight"])
    layer = Layer(
        input.requires_grad_(frozen_name != "input"),
        weight.requires_grad_(frozen_name != "weight"),
        layer.bias,
    )
    target[1::3] = choose([-100, 0])
    loss = choose(["ce", "ce", "mse", "target_mse"])
    smoothing = 0.0 if loss == "target_mse" else choose([0.0, 0.0, 0.2])
    options = Options(
        loss, "softmax", choose(["mean", "sum", "none"]), -100, smoothing, decode=True, totals=True
    )
    class_weights = choose([None, torch.rand(len(weight), device=kernel) + 0.1])

    actual = linear.evaluate(layer, target, class_weights, options)
    exact_layer = copy_to_float64(layer)
    scores = F.linear(*exact_layer)
    class_weights = None if class_weights is None else class_weights.cpu().double()
    expected_results = reference.evaluate(
        scores, target.cpu(), class_weights, None, options, torch.float64
    )
    upstream = choose([torch.ones_like, torch.rand_like])(actual.loss)
    tolerance = {torch.bfloat16: 0.04, torch.float16: 0.01}.get(dtype, 1e-5)
    expected = append_gradients(expected_results.loss, exact_layer, upstream.cpu().double())
    assert_near(append_gradients(actual.loss, layer, upstream), expected, tolerance)
    decoded_scores = scores.gather(1, actual.classes.cpu()[:, None])[:, 0]
    assert_near(
        [decoded_scores, actual.totals[:4]],
        [scores.amax(1), expected_results.totals[:4]],
        tolerance,
    )
    assert actual.totals[Total.ERRORS] == ((actual.classes != target) & (target >= 0)).sum()


def test_scores_are_recomputed_when_exponential_cache_overflows(kernel):
    if native.cpu is None or kernel.type != "cpu":
        pytest.skip("only the CPU kernel caches exponentials")
    layer, target = create_layer(kernel, 65, 2, 170_000)
    exact_layer, options = copy_to_float64(layer), {"label_smoothing": 0.1}
    expected = append_gradients(compute_torch_loss(exact_layer, target, **options), exact_layer)
    assert_near(
        append_gradients(compute_fused_loss(layer, target, **options), layer), expected, 1e-5
    )


@pytest.mark.parametrize(
    ("row_count", "class_count", "k"),
    [(1, 700, 1), (70, 1001, 5), (9, 200, 32), (9, 200, 33), (5, 7, 7)],
)
def test_top_k_matches_stable_sort(kernel, row_count, class_count, k):
    layer, _ = create_layer(kernel, row_count, 3, class_count)
    layer = Layer(*(x.detach().round().requires_grad_() for x in layer))  # with many ties
    values, classes = functional.linear_top_k(*layer[:2], k, linear_bias=layer.bias)
    scores = F.linear(*(exact_layer := copy_to_float64(layer)))
    expected_classes = scores.argsort(dim=1, descending=True, stable=True)[:, :k]
    assert torch.equal(classes.cpu(), expected_classes)
    upstream = torch.rand_like(values)
    expected = append_gradients(
        scores.log_softmax(1).gather(1, expected_classes), exact_layer, upstream.cpu().double()
    )
    assert_near(append_gradients(values, layer, upstream), expected, 1e-5)


def test_layer_handles_nan_masked_classes_and_invalid_targets(kernel):
    layer, target = create_layer(kernel, 20)
    layer.bias.data[:200], target = -math.inf, target.clamp(min=200)
    assert_close(
        append_gradients(compute_fused_loss(layer, target), layer),
        append_gradients(compute_torch_loss(layer, target), layer),
    )
    assert compute_fused_loss(layer, target.clamp(max=0)).isinf()
    loss, *gradients = append_gradients(
        compute_fused_loss(layer, torch.full_like(target, -100)), layer
    )
    assert loss.isnan()
    assert not any(gradient.any() for gradient in gradients)
    layer.input.data[3, 0] = math.nan
    losses, classes = functional.linear_loss_and_decode(*layer[:2], target, reduction="none")
    values, top_classes = functional.linear_top_k(*layer[:2], 2)
    for is_nan_row in losses.isnan(), classes < 0, values.isnan().all(1), (top_classes < 0).all(1):
        assert is_nan_row.nonzero().tolist() == [[3]]
    if native.cpu is not None and kernel.type == "cpu":
        with pytest.raises(IndexError, match="401 is out of bounds"):
            compute_fused_loss(layer, torch.full_like(target, 401))


def test_layer_is_bitwise_identical_for_any_thread_count(kernel, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    (layer, target), results = create_layer(kernel, 300 if native.cpu else 9, 40, 2000), []
    for thread_count in (1, 2, 3) if native.cpu else (1, 1, 1):
        torch.set_num_threads(thread_count)
        results.append(append_gradients(compute_fused_loss(layer, target), layer))
    assert_close(results[1:], results[:-1], rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(), (0,), (4, 5)])
@pytest.mark.parametrize("is_soft", [False, True])
def test_input_supports_any_batch_shape(device, shape, is_soft):
    layer, target = create_layer(device, math.prod(shape))
    target = F.one_hot(target, 401).float() if is_soft else target
    reshaped_layer = layer._replace(input=layer.input.view(*shape, 19))
    losses = compute_fused_loss(
        reshaped_layer, target.view((*shape, *target.shape[1:])), reduction="none"
    )
    assert_close(losses, compute_torch_loss(layer, target, reduction="none").view(shape))
    assert functional.linear_top_k(*reshaped_layer[:2], 3).indices.shape == (*shape, 3)


def compute_tied_loss(loss, embedding, tokens):
    features = embedding[tokens].tanh()
    return 3 * loss(Layer(features, embedding, None), tokens.roll(1))


@pytest.mark.parametrize(
    "mode",
    [
        "eager",
        "autocast",
        "checkpoint",
        "reentrant",
        "compiled",
        "func",
        "repeated_backward",
        "second_order",
    ],
)
def test_tied_weight_gradient_matches_torch_in_each_mode(device, mode):
    (_, embedding, _), tokens = create_layer(device)
    expected = torch.autograd.grad(
        compute_tied_loss(compute_torch_loss, embedding, tokens), embedding, create_graph=True
    )[0]
    if mode == "func":
        embedding.grad = torch.func.grad(compute_tied_loss, 1)(
            compute_fused_loss, embedding, tokens
        )
    elif mode == "second_order":
        actual = torch.autograd.grad(
            compute_tied_loss(compute_fused_loss, embedding, tokens), embedding, create_graph=True
        )[0]
        actual.square().sum().backward()
        expected = torch.autograd.grad(expected.square().sum(), embedding)[0]
    elif mode == "repeated_backward":
        (loss := compute_tied_loss(compute_fused_loss, embedding, tokens) / 2).backward(
            retain_graph=True
        )
        loss.backward()
    elif mode == "compiled":
        torch.compiler.reset()
        torch.compile(compute_tied_loss, fullgraph=True, backend="aot_eager")(
            compute_fused_loss, embedding, tokens
        ).backward()
    elif mode in ("checkpoint", "reentrant"):
        checkpoint(
            compute_tied_loss,
            compute_fused_loss,
            embedding,
            tokens,
            use_reentrant=mode == "reentrant",
        ).backward()
    else:
        with torch.autocast(device.type, torch.bfloat16, enabled=mode == "autocast"):
            loss = compute_tied_loss(compute_fused_loss, embedding, tokens)
        assert loss.dtype is torch.float32
        loss.backward()
    assert_near([embedding.grad], [expected.cpu().double()], 0.05 if mode == "autocast" else 1e-5)


def test_compiled_graph_calls_the_fused_operators(kernel):
    (layer, target), operator_names = create_layer(kernel, 5), []

    def record_operators(graph, _):
        modules = (x for x in graph.modules() if isinstance(x, torch.fx.GraphModule))
        operator_names.extend(str(node.target) for x in modules for node in x.graph.nodes)
        return graph

    def run_step():
        return compute_fused_loss(layer, target), functional.linear_top_k(*layer[:2], 3).values

    torch.compiler.reset()
    assert_close(torch.compile(run_step, fullgraph=True, backend=record_operators)(), run_step())
    expected = {"occ_lightning.linear.default", "occ_lightning.linear_top_k.default"}
    assert expected <= set(operator_names)


def test_compiled_head_matches_eager_head():
    head, (layer, target) = CodeHead(19, Codebook.one_hot(401)), create_layer("cpu")

    def run_step(features):
        return head.loss(features, target, reduction="none"), head.predict(features, 3)

    torch.compiler.reset()
    actual = torch.compile(run_step, fullgraph=True, backend="aot_eager")(layer.input)
    expected = run_step(layer.input)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(x[0].sum(), head.linear.weight) for x in (actual, expected)))
    assert_close(expected[1], tuple(head.log_probs(layer.input).exp().topk(3)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_peak_memory_excludes_dense_scores_and_frozen_weight_gradient(dtype):
    layer, target = create_layer("cpu", 2000, 4, 20_000, dtype)
    assert (
        measure_peak_bytes(lambda: compute_fused_loss(layer, target).backward(), layer.input.device)
        < 64 << 20
    )
    layer, target = create_layer("cpu", 4, 500, 4000, dtype)
    layer.weight.requires_grad_(False)
    assert (
        measure_peak_bytes(lambda: compute_fused_loss(layer, target).backward(), layer.input.device)
        < 1 << 20
    )


@pytest.mark.parametrize("k", [32, 33])
@pytest.mark.parametrize(("feature_count", "class_count"), [(512, 200), (4, 20_000)])
def test_top_k_with_gradients_stays_within_memory_limit(k, feature_count, class_count):
    layer, _ = create_layer("cpu", 1024, feature_count, class_count)

    def run_step():
        functional.linear_top_k(*layer[:2], k, linear_bias=layer.bias).values.sum().backward()

    assert measure_peak_bytes(run_step, layer.input.device) < 64 << 20


@pytest.mark.parametrize(
    "mode", ["eager", "frozen", "autocast", "bfloat16", "compiled", "second_order"]
)
def test_top_k_gradients_over_chunks_match_torch(device, mode, monkeypatch):
    monkeypatch.setattr(chunked, "_CHUNK_BYTES", 1 << 16)
    dtype = torch.bfloat16 if mode == "bfloat16" else torch.float32
    layer, _ = create_layer(device, 90, 5, dtype=dtype)
    layer.weight.requires_grad_(mode != "frozen")
    exact_layer, rank_classes = copy_to_float64(layer), functional.linear_top_k
    if mode == "compiled":
        torch.compiler.reset()
        rank_classes = torch.compile(rank_classes, fullgraph=True, backend="aot_eager")
    with torch.autocast(device.type, torch.bfloat16, enabled=mode == "autocast"):
        values, classes = rank_classes(*layer[:2], 4, linear_bias=layer.bias)
    exact_values = F.linear(*exact_layer).log_softmax(1).gather(1, classes.cpu())
    upstream, options = torch.rand_like(values), {"create_graph": mode == "second_order"}
    actual = append_gradients(values, layer, upstream, **options)
    expected = append_gradients(exact_values, exact_layer, upstream.cpu().double(), **options)
    if mode == "second_order":
        actual = append_gradients(actual[1].square().sum(), layer)
        expected = append_gradients(expected[1].square().sum(), exact_layer)
    assert_near(actual, expected, 0.04 if mode in ("autocast", "bfloat16") else 1e-4)


@pytest.mark.parametrize("chunk_count", [1, 2, 8, 32, 64])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_gradient_error_over_chunks_is_at_most_torch_error(
    kernel, chunk_count, dtype, monkeypatch
):
    row_count = 8192 if native.cpu or kernel.type == "cuda" else 128  # emulation is slow
    monkeypatch.setattr(chunked, "get_chunk_size", lambda *_: row_count // chunk_count)
    layer, target = create_layer(kernel, row_count, 16, 100, dtype)
    layer.weight.data.mul_(0.2)
    exact_layer = copy_to_float64(layer)
    expected = append_gradients(
        compute_torch_loss(exact_layer, target.cpu(), reduction="sum"), exact_layer
    )
    actual, baseline = (
        append_gradients(loss(layer, target, reduction="sum"), layer)
        for loss in (compute_fused_loss, compute_torch_loss)
    )
    for index, tolerance in (2, 1.05), (3, 1.3):  # the bias has few values, so its error is noisy
        actual_error, torch_error = (
            (results[index].cpu() - expected[index]).norm() for results in (actual, baseline)
        )
        assert actual_error <= tolerance * torch_error


@pytest.mark.parametrize("batch_shape", [(), (0,), (4,), (2, 3)])
@pytest.mark.parametrize("extra_shape", [(2,), (1, 5, 6)])
@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_k_dimensional_weight_matches_torch(device, batch_shape, extra_shape, is_soft, reduction):
    shapes = (*batch_shape, 3), (7, *extra_shape, 3), (7, *extra_shape)
    layer = Layer(*(torch.randn(shape, device=device, requires_grad=True) for shape in shapes))
    outputs = torch.einsum("nf,c...f->nc...", layer.input.view(-1, 3), layer.weight) + layer.bias
    target = torch.rand_like(outputs) if is_soft else torch.randn_like(outputs).argmax(1)
    options = {"weight": torch.rand(7, device=device), "reduction": reduction}
    expected = F.cross_entropy(outputs, target, **options)
    actual = compute_fused_loss(layer, target.view(*batch_shape, *target.shape[1:]), **options)
    assert actual.shape == ((*batch_shape, *extra_shape) if reduction == "none" else ())
    assert_close(actual.view_as(expected), expected)
    assert_close(append_gradients(actual.sum(), layer), append_gradients(expected.sum(), layer))


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs a later torch")
def test_torch_options_are_accepted(device):
    layer, target = create_layer(device)
    for options in None, torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2):
        assert_close(
            compute_fused_loss(layer, target, options=options), compute_torch_loss(layer, target)
        )
    with pytest.raises(TypeError, match=r"`options` must be None or .* got \{\}"):
        compute_fused_loss(layer, target, options={})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_chunked_path_does_not_synchronize_cuda(dtype, monkeypatch, request):
    monkeypatch.setattr(chunked, "get_chunk_size", lambda *_, **__: 128)
    layer, target = create_layer("cuda", 1000, dtype=dtype)
    request.addfinalizer(partial(torch.cuda.set_sync_debug_mode, "default"))
    torch.cuda.set_sync_debug_mode("error")
    values, _ = functional.linear_top_k(*layer[:2], 3, linear_bias=layer.bias)
    results = append_gradients(compute_fused_loss(layer, target) + values.mean(), layer)
    torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize(
    ("modify_arguments", "message"),
    [
        (
            lambda input, weight, target: (input, weight.T, target),
            r"`linear_weight` of shape \(classes, features\)",
        ),
        (
            lambda input, weight, target: (input, weight.double(), target),
            "`linear_weight` is torch.float64",
        ),
        (
            lambda input, weight, target: (input.long(), weight, target),
            "`input` must be a floating-point tensor",
        ),
        (
            lambda input, weight, target: (input, weight[:, None], target),
            r"must have shape \(70, 1\)",
        ),
        (lambda input, weight, target: (input, weight, target[1:]), r"must have shape \(70,\)"),
    ],
)
def test_invalid_layer_argument_raises_descriptive_error(modify_arguments, message):
    layer, target = create_layer("cpu")
    with pytest.raises((ValueError, TypeError), match=message):
        functional.linear_cross_entropy(*modify_arguments(*layer[:2], target))
