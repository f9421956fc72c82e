"""Time the output layer on a GPU with the Triton kernels, the chunked path and eager PyTorch.

It prints the median milliseconds and the peak megabytes of each call in bfloat16.
"""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from triton.testing import do_bench

from occ_lightning import functional
from occ_lightning.ops.linear.triton import get_output_layer_path, probe

SHAPES = [(4096, 64, 100_000), (4096, 128, 100_000), (4096, 32, 100_000), (4096, 64, 1_000_000)]

type Call = Callable[[], Any]


def create_calls(row_count: int, feature_count: int, class_count: int) -> dict[str, list[Call]]:
    """Return the fused call and the eager PyTorch call for each operation."""
    input, weight = (
        torch.randn(count, feature_count, dtype=torch.bfloat16, device="cuda").requires_grad_()
        for count in (row_count, class_count)
    )
    target = torch.randint(class_count, (row_count,), device="cuda")

    def compute_eager_ranks() -> torch.Tensor:
        scores = F.linear(input.detach(), weight.detach())
        return (scores > scores.gather(1, target[:, None])).sum(1)

    return {
        "step": [
            lambda: torch.autograd.grad(
                functional.linear_cross_entropy(input, weight, target), (input, weight)
            ),
            lambda: torch.autograd.grad(
                F.cross_entropy(F.linear(input, weight), target), (input, weight)
            ),
        ],
        "rank": [lambda: functional.linear_target_rank(input, weight, target), compute_eager_ranks],
        "top 10": [
            lambda: functional.linear_top_k(input.detach(), weight.detach(), 10),
            lambda: F.linear(input.detach(), weight.detach()).topk(10),
        ],
    }


def measure_call(call: Call) -> str:
    milliseconds = do_bench(call, return_mode="median")
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    call()
    megabytes = (torch.cuda.max_memory_allocated() - initial_bytes) / 1e6
    return f"{milliseconds:.3f} ms, {megabytes:.0f} MB"


def main() -> None:
    print(torch.cuda.get_device_name(), get_output_layer_path(torch.device("cuda")))
    for shape in SHAPES:
        for name, (fused_call, eager_call) in create_calls(*shape).items():
            results = {"triton": measure_call(fused_call), "eager": measure_call(eager_call)}
            with mock.patch.object(probe, "DEVICE_TYPE", ""):
                results["chunked"] = measure_call(fused_call)
            print(shape, name, results, flush=True)


if __name__ == "__main__":
    main()
