"""What only a GPU can show of the Triton back end: graph capture, memory and 64-bit offsets."""

import pytest
import torch
from helpers.dense_layers import create_layer_case
from torch.testing import assert_close

from occ_lightning import functional
from occ_lightning.ops.linear.triton import probe, tiles

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU"),
    # A fallback would pass these tests without running the kernels.
    pytest.mark.filterwarnings("error:occ_lightning uses its"),
]


def run_step(case):
    loss = functional.linear_cross_entropy(case.input, case.weight, case.target)
    return loss.detach(), *torch.autograd.grad(loss, case[:2])


def run_options_and_ranking(case):
    input, weight, _, target, excluded = case
    loss = functional.linear_cross_entropy(input, weight, target, softcap=5.0, label_smoothing=0.1)
    return (
        *torch.autograd.grad(loss, (input, weight)),
        functional.linear_target_rank(input, weight, target, excluded_classes=excluded),
        *functional.linear_top_k(input.detach(), weight.detach(), 10, excluded_classes=excluded),
    )


@pytest.fixture(autouse=True)
def repeat_fallback_warning(monkeypatch):
    monkeypatch.setattr(probe, "_warned_devices", set())


@pytest.mark.parametrize("dtype", tiles.DTYPES, ids=str)
@pytest.mark.parametrize("feature_block", tiles.FEATURE_BLOCKS)
def test_cuda_probe_accepts_each_variant(dtype, feature_block):
    assert probe._get_unsupported_reason(torch.device("cuda", 0), dtype, feature_block) == ""


@pytest.mark.parametrize("dtype", tiles.DTYPES, ids=str)
@pytest.mark.parametrize("run_calls", [run_step, run_options_and_ranking])
def test_cuda_graph_replay_equals_eager_calls(run_calls, dtype):
    case = create_layer_case(0, (300, 64, 5000), "cuda", dtype)
    expected, graph = run_calls(case), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = run_calls(case)
    graph.replay()
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("feature_count", [50, 128])
def test_cuda_step_stays_within_the_memory_limit(feature_count):
    case = create_layer_case(0, (4096, feature_count, 500_000), "cuda", torch.bfloat16)
    run_step(case)
    torch.cuda.reset_peak_memory_stats()
    limit = torch.cuda.memory_allocated() + case.input.nbytes + case.weight.nbytes + 64e6
    run_step(case)
    assert torch.cuda.max_memory_allocated() <= limit


def test_cuda_weight_may_exceed_32_bit_offsets():
    class_count = (1 << 24) + 100
    weight = torch.zeros(class_count, 128, dtype=torch.bfloat16, device="cuda")
    weight[-1] = 1
    input = weight.new_ones(1, 128)
    assert functional.linear_top_k(input, weight, 1).indices.item() == class_count - 1
    loss = functional.linear_logsumexp(input, weight.requires_grad_())
    assert torch.autograd.grad(loss.sum(), weight)[0][-1].eq(1).all()
