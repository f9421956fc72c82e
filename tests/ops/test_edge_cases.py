"""Edge cases that are known to cause bugs in loss kernels."""

import math
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers.random_cases import copy_with_layout
from torch.testing import assert_close

from occ_lightning import Codebook, functional
from occ_lightning.ops import native

LOSSES = [functional.cross_entropy, functional.mse, functional.target_mse]
CODEBOOK = Codebook.constant_weight(10)


def create_batch(device, row_count=40, class_count=10, output_count=None, dtype=torch.float32):
    outputs = torch.randn(row_count, output_count or class_count).to(device, dtype).requires_grad_()
    return outputs, torch.randint(class_count, (row_count,)).to(device)


def compute_loss_and_gradient(loss, outputs, target, **options):
    outputs = outputs.detach().requires_grad_()
    value = loss(outputs, target, **options)
    return value.detach(), torch.autograd.grad(value.sum(), outputs)[0]


def create_single_row(device, values, target, dtype=torch.float32):
    return torch.tensor([values], dtype=dtype, device=device), torch.tensor([target], device=device)


@pytest.mark.parametrize("layout", ["transposed", "stepped", "unaligned", "sliced", "expanded"])
@pytest.mark.parametrize("class_count", [10, 300])
def test_strides_do_not_affect_results(device, layout, class_count):
    outputs, target = (
        copy_with_layout(tensor.detach(), layout)
        for tensor in create_batch(device, class_count=class_count)
    )
    assert_close(
        compute_loss_and_gradient(functional.cross_entropy, outputs, target),
        compute_loss_and_gradient(F.cross_entropy, outputs.contiguous(), target.contiguous()),
    )


@pytest.mark.parametrize("has_row_weights", [False, True])
def test_per_row_loss_supports_any_upstream_gradient(device, has_row_weights):
    outputs, target = create_batch(device)
    row_weights = torch.rand(40, device=device) if has_row_weights else 1

    def compute_gradient(loss):
        losses = loss(outputs, target, reduction="none")
        return torch.autograd.grad(
            (losses * row_weights if has_row_weights else losses).sum(), outputs
        )

    assert_close(compute_gradient(functional.cross_entropy), compute_gradient(F.cross_entropy))


def test_repeated_backward_does_not_modify_input_or_earlier_gradient(device):
    leaf, target = create_batch(device)
    outputs = leaf.softmax(1)
    original_outputs = outputs.detach().clone()
    loss = functional.cross_entropy(outputs, target)
    (first_gradient,) = torch.autograd.grad(loss, outputs, retain_graph=True)
    first_gradient_copy = first_gradient.clone()
    (3 * loss).backward(retain_graph=True)
    loss.backward()
    assert torch.equal(outputs, original_outputs)
    assert torch.equal(first_gradient, first_gradient_copy)
    assert_close(
        leaf.grad, 4 * torch.autograd.grad(F.cross_entropy(leaf.softmax(1), target), leaf)[0]
    )


def test_loss_of_detached_input_does_not_require_grad(device):
    outputs, target = create_batch(device)
    loss = functional.cross_entropy(outputs.detach(), target)
    assert not loss.requires_grad
    assert_close(loss, F.cross_entropy(outputs.detach(), target))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("codebook", [None, CODEBOOK], ids=repr)
def test_first_and_second_derivatives_pass_gradcheck(device, loss, codebook):
    outputs, target = create_batch(
        device, 3, output_count=5 if codebook else 10, dtype=torch.float64
    )
    assert torch.autograd.gradcheck(
        lambda outputs: loss(outputs, target, codebook=codebook), outputs
    )
    assert torch.autograd.gradgradcheck(
        lambda outputs: loss(outputs, target, codebook=codebook), outputs
    )


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("row_count", [0, 5])
def test_empty_or_fully_ignored_batch_has_nan_mean_and_zero_gradient(device, loss, row_count):
    outputs = torch.full((row_count, 4), math.nan, device=device)
    target = torch.full((row_count,), -100, device=device)
    mean, gradient = compute_loss_and_gradient(loss, outputs, target)
    assert mean.isnan()
    assert torch.equal(gradient, torch.zeros_like(outputs))
    assert loss(outputs, target, reduction="sum") == 0


@pytest.mark.parametrize("invalid_target", [10, -1, 2**40])
def test_out_of_bounds_target_raises_index_error(device, invalid_target):
    if device.type != "cpu" or (native.cpu is None and native.supports_tensor(torch.empty(0))):
        pytest.skip("a GPU raises a device-side assertion, which terminates the process")
    outputs, target = create_batch(device, output_count=5)
    target[33] = invalid_target
    with pytest.raises(
        IndexError, match=f"target {invalid_target} is out of bounds for 10 classes"
    ):
        functional.cross_entropy(outputs, target, torch.ones(10), codebook=CODEBOOK)


def test_masked_columns_have_zero_gradient(device):
    outputs = torch.randn(2, 100_000, device=device)
    outputs[:, :50_000] = -math.inf
    target = torch.tensor([50_000, 99_999], device=device)
    loss, gradient = compute_loss_and_gradient(functional.cross_entropy, outputs, target)
    assert_close(loss, F.cross_entropy(outputs.double(), target).float())
    assert gradient.isfinite().all()
    assert not gradient[:, :50_000].any()


def test_infinite_output_does_not_affect_other_codewords(device):
    outputs, target = create_single_row(device, [-math.inf, 1.0], 1)
    loss, gradient = compute_loss_and_gradient(
        functional.cross_entropy, outputs, target, codebook=Codebook.binary(4)
    )
    assert float(loss) == pytest.approx(math.log1p(math.exp(-1)))
    assert gradient[0].tolist() == pytest.approx([0, -1 / (1 + math.e)])


@pytest.mark.parametrize(("target", "expected"), [(0, 0), (1, 2e4), (2, 1e4)])
def test_large_outputs_do_not_overflow(device, target, expected):
    assert functional.cross_entropy(*create_single_row(device, [1e4, -1e4, 0], target)) == expected


def test_small_mse_has_no_cancellation_error(device):
    non_target_probability = 1 / (2 + math.exp(8))
    loss = functional.mse(*create_single_row(device, [28, 20, 20], 0))
    assert float(loss) == pytest.approx(6 * non_target_probability**2, rel=1e-5)


@pytest.mark.parametrize("scale", [1, 100])
def test_euclidean_decoder_distinguishes_saturated_outputs(device, scale):
    def decode_row(values, codebook):
        outputs = torch.tensor(values, device=device) * scale
        return int(functional.decode(outputs, codebook=codebook, decoder="euclidean"))

    assert decode_row([18.0, 25.0, 0.0], None) == 1
    assert decode_row([18.0, 25.0, 0.001], Codebook([[1, 0, 1], [0, 1, 1], [0, 0, 0]])) == 1


@pytest.mark.parametrize("decoder", ["likelihood", "euclidean", "hamming"])
def test_decode_handles_ties_nan_and_invalid_codewords(device, decoder):
    outputs = torch.tensor([[0.0] * 4, [5, math.nan, 1, 1], [3, 3, 3, 3]], device=device)
    decoded_classes = functional.decode(outputs, codebook=Codebook.binary(10), decoder=decoder)
    assert decoded_classes.tolist() == [0, -1, 7]
    assert functional.decode(outputs, decoder=decoder).tolist() == [0, -1, 0]


def test_bfloat16_preserves_small_gradient(device):
    outputs, target = create_single_row(device, [7, 0], 0, torch.bfloat16)
    _, gradient = compute_loss_and_gradient(functional.cross_entropy, outputs, target)
    assert float(gradient[0, 0]) == pytest.approx(-9.11e-4, rel=5e-3)


def test_float16_gradient_is_scaled_before_rounding(device):
    outputs = torch.tensor([[10.0, 0.0]] * 4096, device=device).half().requires_grad_()
    target = torch.zeros(4096, dtype=torch.long, device=device)
    (functional.cross_entropy(outputs, target) * 1024).backward()
    assert float(outputs.grad[0, 1]) == pytest.approx(math.exp(-10) / 4, rel=5e-3)


@pytest.mark.parametrize("codebook", [None, CODEBOOK], ids=repr)
def test_autocast_computes_in_float32(device, codebook):
    outputs, target = create_batch(device, output_count=5 if codebook else 10, dtype=torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16):
        loss = functional.cross_entropy(outputs, target, codebook=codebook)
        log_probs = functional.log_probs(outputs, codebook=codebook)
    assert_close(loss, functional.cross_entropy(outputs.float(), target, codebook=codebook))
    assert_close(log_probs, functional.log_probs(outputs.float(), codebook=codebook))


@pytest.mark.parametrize("class_count", [5, 300])
def test_offsets_above_31_bits_do_not_overflow(kernel, class_count):
    stride = 2**31 + 8  # only the pages of the two rows are accessed
    storage = torch.empty(stride + class_count, dtype=torch.bfloat16, device=kernel)
    outputs = storage.as_strided((2, class_count), (stride, 1)).copy_(torch.randn(2, class_count))
    target = torch.tensor([1, 3], device=kernel)
    assert_close(
        compute_loss_and_gradient(functional.cross_entropy, outputs, target),
        compute_loss_and_gradient(functional.cross_entropy, outputs.contiguous(), target),
    )


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_does_not_deadlock():
    outputs, target = (tensor.detach() for tensor in create_batch("cpu", 50_000))
    expected = float(functional.cross_entropy(outputs, target))
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(float(functional.cross_entropy(outputs, target)) != expected),
        daemon=True,
    )
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_concurrent_calls_match_sequential_calls(device):
    def compute_mse(batch):
        return compute_loss_and_gradient(functional.mse, *batch, codebook=CODEBOOK)

    batches = [create_batch(device, 20_000, output_count=5) for _ in range(8)]
    with ThreadPoolExecutor(2) as pool:
        assert_close(
            list(pool.map(compute_mse, batches)), [compute_mse(batch) for batch in batches]
        )


def test_long_kernel_call_releases_gil():
    outputs = torch.randn(1, 1000).expand(100_000, -1)
    target = torch.zeros(100_000, dtype=torch.long)
    is_finished, sampled_code_objects = threading.Event(), set()

    def sample_main_thread():
        while not is_finished.wait(0.001):
            sampled_code_objects.add(sys._current_frames()[threading.main_thread().ident].f_code)

    sampler, default_interval = threading.Thread(target=sample_main_thread), sys.getswitchinterval()
    sys.setswitchinterval(100)  # threads now switch only when the GIL is released
    try:
        sampler.start()
        functional.cross_entropy(outputs, target)
    finally:
        is_finished.set()
        sys.setswitchinterval(default_interval)
    sampler.join()
    assert native.run_kernel.__code__ in sampled_code_objects


def test_memory_does_not_grow_with_rows_times_classes():
    program = """
import resource, sys, torch
from occ_lightning import Codebook, functional
def get_peak_rss(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
functional.mse(torch.randn(9, 9, requires_grad=True), torch.arange(9)).backward()
initial_rss = get_peak_rss()
for codebook, row_count in (Codebook.binary(32768), 8192), (Codebook.one_hot(32768), 4):
    outputs = torch.randn(row_count, codebook.num_outputs, requires_grad=True)
    target = torch.arange(row_count)
    functional.loss_and_decode(outputs, target, codebook=codebook, loss="mse")[0].backward()
print((get_peak_rss() - initial_rss) / (2**20 if sys.platform == "darwin" else 2**10))
"""
    megabytes = float(subprocess.check_output([sys.executable, "-c", program]))
    assert megabytes < 20 + 4 * torch.get_num_threads()  # dense scores would need 1,024 MB
