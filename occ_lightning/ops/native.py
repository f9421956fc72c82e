"""Loads the compiled CPU and CUDA kernels, allocates their results and calls them."""

import importlib
import os
from functools import cache, partial
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, empty_like

import occ_lightning
from occ_lightning.codes.packed import PackedCode
from occ_lightning.ops.options import FLOAT_DTYPES, Options, Results, Total
from occ_lightning.tracing import assume_constant_result

# Allocating from a template tensor skips torch's parsing of `dtype`, which is measurable for
# small batches.
_TEMPLATES = {
    dtype: torch.empty((), dtype=dtype, device="cpu") for dtype in (*FLOAT_DTYPES, torch.int64)
}
_TOTALS_TEMPLATE = torch.empty(len(Total), dtype=torch.float64, device="cpu")
_REQUIRED_COMPILERS = {"cpu": "GCC or Clang", "cuda": "nvcc 12 or later"}


def _import_extension(name: str) -> ModuleType | None:
    """Import the extension module `name`, or return None if it was not built.

    An extension that was built but fails to load raises its ImportError.
    """
    module_name = f"occ_lightning.{name}"
    # Search only this package's directory: an editable install could supply another build.
    spec = PathFinder.find_spec(module_name, occ_lightning.__path__)
    return importlib.import_module(module_name) if spec else None


cpu = _import_extension("_cpu")
cuda = _import_extension("_cuda")

if cpu is not None and (_instruction_set := os.environ.get("OCC_CPU_KERNEL")):
    cpu.select_instruction_set(_instruction_set)


def get_kernel_info() -> dict[str, Any]:
    """Return the kernels that were built, and the CPU instruction set in use."""
    return {
        "cpu_kernel": None if cpu is None else cpu.get_instruction_set(),
        "cpu_kernels_built": [] if cpu is None else list(cpu.get_instruction_sets()),
        "cuda_kernel_built": cuda is not None,
        "cuda_available": torch.cuda.is_available(),
    }


def supports_tensor(input: Tensor) -> bool:
    """Return whether a compiled kernel can run on the device of `input`."""
    return cpu is not None if input.is_cpu else _has_kernel(input.device)


def uses_cpu_kernel(input: Tensor) -> bool:
    """Return whether the CPU kernel handles `input`. False for CPU tensors in CUDA emulation."""
    return cpu is not None and input.is_cpu


def get_unsupported_reason(device: torch.device) -> str:
    """Return the reason why no compiled kernel supports `device`, or "" if it is supported."""
    if device.type == "cuda" and torch.version.hip:
        return f"torch is built for ROCm {torch.version.hip}, but the kernel requires CUDA"
    if device.type not in _REQUIRED_COMPILERS:
        return f"no compiled kernel exists for device type {device.type!r}"
    if (cpu if device.type == "cpu" else cuda) is None:
        compiler = _REQUIRED_COMPILERS[device.type]
        return f"the kernel was not built; install {compiler} and then reinstall"
    return _probe_gpu(device.index or 0) if device.type == "cuda" else ""


@assume_constant_result
def _has_kernel(device: torch.device) -> bool:
    return not get_unsupported_reason(device)


@cache
def _probe_gpu(device_index: int) -> str:
    assert cuda is not None
    with torch.cuda.device(device_index if torch.cuda.is_available() else -1):
        reason = cuda.probe(device_index)
    return f"the CUDA kernel cannot run on cuda:{device_index}, since {reason}" if reason else ""


def allocate_results(
    input: Tensor, target: Tensor | None, options: Options, loss_dtype: torch.dtype
) -> Results:
    """Allocate uninitialized tensors for the results that `options` request."""
    use_template = input.is_cpu and type(input) is Tensor
    loss = classes = totals = None
    if options.loss is not None:
        if options.reduction == "none":
            loss = _allocate_per_row(input, loss_dtype, use_template)
        elif use_template:
            loss = empty_like(_TEMPLATES[loss_dtype])
        else:
            loss = input.new_empty((), dtype=loss_dtype)
    if options.decode:
        classes = (
            empty_like(target)
            if target is not None and target.ndim == 1
            else _allocate_per_row(input, torch.int64, use_template)
        )
    if options.totals:
        totals = (
            empty_like(_TOTALS_TEMPLATE)
            if use_template
            else input.new_empty(len(Total), dtype=torch.float64)
        )
    return Results(loss, classes, totals)


def _allocate_per_row(input: Tensor, dtype: torch.dtype, use_template: bool) -> Tensor:
    shape = input.shape
    size = shape[0] if len(shape) == 2 else (shape[0], shape[2])
    return _TEMPLATES[dtype].new_empty(size) if use_template else input.new_empty(size, dtype=dtype)


class LinearCode(NamedTuple):
    """A Linear layer, which the CPU kernel accepts as `code`. It fills the non-None gradients."""

    weight: Tensor
    bias: Tensor | None  # float32, like both gradients
    weight_gradient: Tensor | None = None
    bias_gradient: Tensor | None = None


class Call(NamedTuple):
    """The arguments of the loss kernel, which fills the non-None `results` and `gradient`.

    A forward pass has `upstream=None`: the kernel assumes 1, and writes the mean's `divisor`.
    On a GPU, a backward pass requires that `divisor`.
    """

    input: Tensor
    target: Tensor | None
    weight: Tensor | None
    code: PackedCode | LinearCode | None
    options: Options
    results: Results = Results()
    gradient: Tensor | None = None
    upstream: Tensor | None = None
    divisor: Tensor | None = None


class RankingCall(NamedTuple):
    """The arguments of the ranking kernel, which fills `log_probs` and a non-None `classes`."""

    input: Tensor
    code: PackedCode | None
    log_probs: Tensor
    classes: Tensor | None


class StatisticsCall(NamedTuple):
    """The arguments of the CPU statistics kernel, which fills the fields of `RowStatistics`.

    With `upstream`, it reads `sums`, and fills `gradient` and the gradients of `code`.
    """

    input: Tensor
    code: LinearCode
    query: tuple[Any, ...]  # a `Query` with a float32 `class_weight` and an int32 `row_mask`
    sums: Tensor
    max_scores: Tensor | None = None
    classes: Tensor | None = None
    upstream: Tensor | None = None
    gradient: Tensor | None = None


def run_statistics_kernel(call: StatisticsCall) -> None:
    assert cpu is not None
    cpu.evaluate_statistics(call, torch.get_num_threads())


def run_kernel(call: Call, has_unit_gradient: bool = False) -> None:
    """Run the loss kernel on the device of `call.input`.

    `has_unit_gradient` means that `call.gradient` already holds the gradient for `upstream == 1`.
    The CUDA kernel then recomputes it only if `call.upstream` differs from 1.
    """
    if cpu is not None and call.input.is_cpu:
        cpu.evaluate(call, torch.get_num_threads())
    else:
        assert cuda is not None
        _launch_cuda_kernel(cuda.evaluate, call, has_unit_gradient)


def _launch_cuda_kernel(
    kernel: Any, call: Call | RankingCall, has_unit_gradient: bool = False
) -> None:
    # Switch devices here: restoring the device in C++ could create a context on an unused GPU.
    with torch.cuda.device(call.input.get_device()):
        kernel(call, (has_unit_gradient, partial(call.input.new_empty, dtype=torch.float64)))


def rank_classes(
    input: Tensor,
    code: PackedCode | None,
    column_count: int,
    dtype: torch.dtype,
    is_top_k: bool = False,
) -> tuple[Tensor, Any]:
    """Return the log-probabilities and indices of the `column_count` most probable classes.

    With `is_top_k=False` (CPU only), return the log-probabilities of all classes, and None.
    """
    shape = input.shape
    size = (shape[0], column_count) if len(shape) == 2 else (shape[0], column_count, shape[2])
    if cpu is not None and input.is_cpu:
        log_probs = _TEMPLATES[dtype].new_empty(*size)
        classes = _TEMPLATES[torch.int64].new_empty(*size) if is_top_k else None
        cpu.rank(RankingCall(input, code, log_probs, classes), torch.get_num_threads())
    else:
        assert cuda is not None
        log_probs = input.new_empty(size, dtype=dtype)
        classes = input.new_empty(size, dtype=torch.int64)
        _launch_cuda_kernel(cuda.rank, RankingCall(input, code, log_probs, classes))
    return log_probs, classes
