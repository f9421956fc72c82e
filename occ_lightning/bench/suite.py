"""Entry points that measure a cell and describe the hardware."""

import platform
from typing import Any

import torch

from occ_lightning import __version__
from occ_lightning.bench import losses, metric_updates, rankings
from occ_lightning.bench.cells import (
    LAYER_STEP_TASKS,
    LAYER_TASKS,
    METRIC_TASKS,
    RANKING_TASKS,
    Cell,
)
from occ_lightning.bench.comparison import Comparison
from occ_lightning.bench.output_layers import retrieval, steps
from occ_lightning.bench.timing import measure_matmul_rate
from occ_lightning.codes import Codebook, trellis
from occ_lightning.ops import get_kernel_info, native

_MIN_PAUSED_SCORE_COUNT = 2**23  # From 32 MB up, malloc maps new pages on every call.


def resolve_device(name: str) -> torch.device:
    """Return the device called `name`, or raise if it is not an available CPU or CUDA device."""
    available_names = ["cpu"]
    if gpu_count := torch.cuda.device_count():
        available_names += ["cuda", *(f"cuda:{index}" for index in range(gpu_count))]
    if name not in available_names:
        raise ValueError(f"Expected `device` to be one of {available_names}, got {name!r}")
    return torch.device(name)


def create_comparison(cell: Cell, device: torch.device) -> Comparison:
    if cell.task in LAYER_TASKS:
        torch.compiler.reset()
    if cell.task in LAYER_STEP_TASKS:
        return steps.create_comparison(cell, device)
    if cell.task == "linear_top_k":
        return retrieval.create_top_k_comparison(cell, device)
    if cell.task == "linear_rank":
        return retrieval.create_rank_comparison(cell, device)
    if cell.task in METRIC_TASKS:
        return metric_updates.create_comparison(cell, device)
    if cell.task in RANKING_TASKS:
        return rankings.create_comparison(cell, device)
    return losses.create_comparison(cell, device)


def measure_cell(
    cell: Cell, device: torch.device, min_seconds: float, include_compiled: bool, pause: float = 0.0
) -> dict[str, Any]:
    """Benchmark `cell` and return its report entry. `pause` applies only to large CPU cells."""
    original_thread_count = torch.get_num_threads()
    cell = cell._replace(threads=cell.threads or original_thread_count)
    torch.set_num_threads(cell.threads)
    try:
        comparison = create_comparison(cell, device)
        if not include_compiled:
            comparison.compiled = None
            comparison.references.pop("ours_compiled", None)
        should_pause = device.type == "cpu" and cell.rows * cell.classes >= _MIN_PAUSED_SCORE_COUNT
        result = comparison.run_benchmark(device, min_seconds, pause if should_pause else 0.0)
        if cell.task in LAYER_TASKS:
            matmul_rate = measure_matmul_rate(device, getattr(torch, cell.dtype))
            matmul_share = cell.flop_count / result["seconds"]["ours"] / matmul_rate
            result |= {"matmul_rate": matmul_rate, "matmul_share": matmul_share}
        return cell._asdict() | {"trellis": _uses_trellis(cell)} | result
    finally:
        torch.set_num_threads(original_thread_count)


def _uses_trellis(cell: Cell) -> bool:
    if cell.code not in trellis.FAMILIES or cell.task in ("soft", *RANKING_TASKS):
        return False
    return Codebook.named(cell.code, cell.classes).has_trellis  # type: ignore[arg-type]


def describe_machine(device: torch.device) -> dict[str, Any]:
    """Return the report's `machine` entry: device name, thread count, versions and kernel."""
    kernel: object
    if device.type == "cuda":
        device_name = torch.cuda.get_device_name(device)
        kernel = False if native.get_unsupported_reason(device) else "CUDA"
    else:
        device_name = str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())
        kernel = get_kernel_info()["cpu_kernel"]
    return {
        "device": device_name,
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "occ_lightning": __version__,
        "kernel": kernel,
    }
