"""Behavior specific to the CUDA kernel. Each test runs on a GPU, in emulation, or both."""

import ctypes
import re
import subprocess
import sys

import pytest
import torch
from helpers.random_cases import (
    Case,
    assert_matches_reference,
    create_random_codebook,
    shuffle_codewords,
)
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from occ_lightning import Codebook, functional, metrics
from occ_lightning.cli import main
from occ_lightning.ops import Options, native, reference, rowwise

CODEBOOK = Codebook.constant_weight(10)
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
INVALID_TARGET_PROGRAM = """
import torch
from occ_lightning import functional
outputs, target = torch.zeros(2, 3, device=device), torch.tensor([0, 3], device=device)
print(functional.cross_entropy(outputs, target).item())
"""


def run_step(outputs, target):
    loss, classes = functional.loss_and_decode(outputs, target, codebook=CODEBOOK)
    return loss, classes, *torch.autograd.grad(loss, outputs)


def create_batch(device, row_count=3000):
    outputs = torch.randn(row_count, 5, device=device, requires_grad=True)
    return outputs, torch.randint(10, (row_count,), device=device)


@pytest.fixture
def emulated_module_path(request):
    path = request.config.getoption("kernel_module")
    if path is None or path.stem != "_cuda":
        pytest.skip("requires an emulated `--kernel-module`, which tests/native builds")
    return path


@pytest.mark.parametrize(
    ("row_count", "class_count", "output_count"),
    [
        (900, 10, None),  # one thread per row, with a grid-stride loop
        (301, 16, None),  # rows that are padded in shared memory
        (70, 100, None),  # a partial warp per row
        (14, 256, None),  # a partial warp per row, streamed
        (14, 500, None),  # one warp per row
        (5, 2500, None),  # one block per row
        (2, 9001, None),  # the maximum block size
        (500, 10, 5),  # the codebook in shared memory, without lookup tables
        (40, 100, 24),  # lookup tables
        (14, 300, 40),  # two 32-bit words per codeword, or a matmul
        (4, 2500, 20),  # one block per row, with a codebook too large for shared memory
        (4, 20, 2100),  # a row buffer too large for shared memory
    ],
)
@pytest.mark.parametrize("decoder", ["likelihood", "hamming", "euclidean"])
def test_code_path_for_row_partitioning_matches_reference(
    kernel, row_count, class_count, output_count, decoder
):
    codebook = (
        create_random_codebook(class_count, output_count)
        if output_count
        else Codebook.one_hot(class_count)
    )
    outputs = (
        torch.randn(row_count, codebook.num_outputs)
        .mul(2)
        .round()
        .div(8)
        .to(kernel)
        .requires_grad_()
    )
    target = torch.randint(class_count, (row_count,), device=kernel)
    activation = "sigmoid" if decoder == "hamming" else "softmax"
    options = Options("ce", activation, decoder=decoder, decode=True, totals=True)
    assert_matches_reference(
        Case(outputs, target, None, codebook, options, torch.tensor(0.5, device=kernel))
    )
    # Without a gradient, the kernel executes fewer barriers between tiles.
    scores = outputs if output_count is None else outputs @ codebook.matrix.T.to(kernel)
    assert torch.equal(functional.decode(outputs, codebook=codebook), scores.argmax(1))
    if decoder == "likelihood":
        expected_classes = scores.argsort(dim=1, descending=True, stable=True)[:, :3]
        assert torch.equal(
            functional.top_k(outputs.detach(), 3, codebook=codebook).indices, expected_classes
        )


@pytest.mark.parametrize(("row_count", "class_count"), [(50, 10), (13, 256), (7, 301), (3, 2500)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_code_path_for_in_place_gradient_preserves_row_padding(
    kernel, row_count, class_count, dtype
):
    buffer = torch.randn(row_count, class_count + 11).to(kernel, dtype)
    outputs = buffer[:, :class_count]
    target = torch.randint(class_count, (row_count,), device=kernel)
    expected, options = buffer.clone(), Options("ce", label_smoothing=0.1 * (class_count == 301))
    native.run_kernel(
        native.Call(outputs, target, None, None, options, gradient=(gradient := outputs.clone()))
    )
    native.run_kernel(native.Call(outputs, target, None, None, options, gradient=outputs))
    expected[:, :class_count] = gradient
    assert_close(buffer, expected)


@pytest.mark.parametrize("class_count", [2, 3, 8, 17, 48, 101, 128, 240, 255])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_short_row_losses_match_reference(kernel, class_count, dtype):
    row_count = 3 + 4100 // max(class_count, 16)
    outputs = torch.randn(row_count, class_count).mul(16).round().div(8).to(kernel, dtype)
    outputs[1, 0], target = -torch.inf, torch.randint(1, class_count, (row_count,), device=kernel)
    target[2], weight = -100, torch.rand(class_count).add(0.5).to(kernel, dtype)
    loss = "mse" if class_count % 5 == 3 else "ce"
    activation = "softmax" if class_count % 3 else "sigmoid"
    options = Options(loss, activation, decode=class_count % 2 == 1, totals=class_count > 100)
    assert_matches_reference(
        Case(
            outputs.requires_grad_(),
            target,
            weight,
            Codebook.one_hot(class_count),
            options,
            outputs.new_ones(()),
        )
    )


@pytest.mark.parametrize("row_count", [50, 700])  # one block, and a grid-stride loop
def test_code_path_for_trellis_matches_reference(kernel, row_count):
    codebook = shuffle_codewords(Codebook.constant_weight(400))
    assert codebook.packed.nodes is not None
    outputs = (
        torch.randn(row_count, codebook.num_outputs)
        .mul(2)
        .round()
        .div(8)
        .to(kernel)
        .requires_grad_()
    )
    target = torch.randint(400, (row_count,), device=kernel)
    options = Options("mse", decode=True, totals=True)
    assert_matches_reference(
        Case(outputs, target, None, codebook, options, torch.tensor(0.5, device=kernel))
    )


@pytest.mark.parametrize(("row_count", "forward_launch_count"), [(100, 1), (3000, 2)])
def test_emulated_kernel_launch_count(emulated_module_path, row_count, forward_launch_count):
    get_launch_count = ctypes.CDLL(emulated_module_path).get_launch_count
    initial_count = get_launch_count()
    loss, _ = functional.loss_and_decode(*create_batch("cpu", row_count), codebook=CODEBOOK)
    assert get_launch_count() - initial_count == forward_launch_count
    loss.backward()
    assert get_launch_count() - initial_count == forward_launch_count + 1


def test_emulated_wide_code_uses_one_matmul_and_one_hot_kernel(emulated_module_path, monkeypatch):
    codebook, codes, run_kernel = create_random_codebook(300, 64), [], native.run_kernel
    monkeypatch.setattr(
        native, "run_kernel", lambda call: (codes.append(call.code), run_kernel(call))
    )
    with torch.profiler.profile() as profile:
        functional.loss_and_decode(torch.randn(9, 64), torch.arange(9), codebook=codebook)
    assert codes == [None]
    assert [event.name for event in profile.events()].count("aten::mm") == 1


def assert_invalid_target_aborts(preamble):
    result = subprocess.run(
        [sys.executable, "-c", preamble + INVALID_TARGET_PROGRAM], capture_output=True
    )
    assert result.returncode != 0
    assert b"target is out of bounds" in result.stdout + result.stderr


def test_emulated_invalid_target_fails_assertion(emulated_module_path):
    assert_invalid_target_aborts(f"""
import sys; sys.path.append({str(emulated_module_path.parent)!r})
from occ_lightning.ops import native
import _cuda
native.cpu, native.cuda, native.supports_tensor, device = None, _cuda, lambda input: True, "cpu"
""")


@requires_gpu
def test_invalid_target_fails_device_assertion_on_cuda():
    assert_invalid_target_aborts("device = 'cuda'")


@requires_gpu
def test_cuda_graph_captures_step_on_side_stream():
    outputs, target = create_batch("cuda")
    side_stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        run_step(outputs, target)
    with torch.cuda.graph(graph, stream=side_stream):  # raises on another stream or a host sync
        captured = run_step(outputs, target)
    outputs.detach().normal_()
    graph.replay()
    assert_close(captured, run_step(outputs.detach().requires_grad_(), target), rtol=0, atol=0)


@requires_gpu
def test_cuda_graph_captures_first_use_of_codebook():
    (outputs, _), codebook = create_batch("cuda"), Codebook.constant_weight(10)
    expected, graph = functional.decode(outputs, codebook=CODEBOOK), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = functional.decode(outputs, codebook=codebook)
    assert torch.equal(functional.decode(outputs, codebook=codebook), expected)  # before any replay
    graph.replay()
    assert torch.equal(captured, expected)


@requires_gpu
@pytest.mark.parametrize("input_type", ["logits", "probs"])
def test_metric_update_does_not_synchronize_cuda(input_type):
    outputs, target = create_batch("cuda")
    metric = metrics.CrossEntropy(input_type=input_type).cuda()
    preds, target = outputs.softmax(1), target % 5
    torch.cuda.set_sync_debug_mode("error")
    try:
        metric.update(preds, target)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metric.compute() > 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernel_runs_on_cuda_device_of_input():
    outputs, target = create_batch("cpu")
    actual = run_step(outputs.to("cuda:1"), target.to("cuda:1"))
    assert {tensor.device.index for tensor in actual} == {1}
    assert torch.cuda.current_device() == 0
    assert_close(actual, run_step(outputs, target), check_device=False)


def test_device_without_kernel_warns_once(monkeypatch):
    outputs, target = create_batch("cuda" if torch.cuda.is_available() else "cpu")
    expected = run_step(outputs, target)
    monkeypatch.setattr(native, outputs.device.type, None)
    monkeypatch.setattr(rowwise, "_warned_devices", set())
    with pytest.warns(UserWarning, match="plain-PyTorch reference") as warnings:
        assert_close([run_step(outputs, target), run_step(outputs, target)], [expected, expected])
    assert len(warnings) == 1


@pytest.mark.skipif(
    torch.cuda.is_available() or native.cuda is None, reason="needs the CUDA kernel, and no driver"
)
@pytest.mark.parametrize(
    ("hip_version", "reason"), [(None, "the runtime of CUDA 1"), ("6.4", "ROCm")]
)
def test_unusable_kernel_falls_back_and_reports_reason(monkeypatch, capsys, hip_version, reason):
    """Probe the real CUDA runtime, with fake tensors because no driver is available."""
    monkeypatch.setattr(rowwise, "_warned_devices", set())
    with FakeTensorMode(), pytest.warns(UserWarning, match=reason) as warnings:
        outputs = torch.empty(9, 5, device="cuda")
        monkeypatch.setattr(torch.version, "hip", hip_version)
        assert [rowwise.select_backend(outputs) for _ in range(2)] == [reference] * 2
    assert len(warnings) == 1
    assert main(["info"]) == 0
    assert re.search(f"Path for cuda: the PyTorch reference; .*{reason}", capsys.readouterr().out)
