"""Third-party implementations of the benchmark tasks.

Each `list_*_peers` function maps a library's name to its variants, of which only the fastest is
reported. Libraries that are not installed, or do not support the device, are omitted.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

Variants = dict[str, dict[str, Callable[..., Any]]]

_LIGER_CHUNK_SIZES = (256, 1024, 4096, 16_384)
_FAISS_BLOCK_SIZES = (256, 1024, 4096, 16_384)


def list_loss_peers(input: Tensor, return_classes: bool) -> Variants:
    """Return functions of `(outputs, target)` that return `(loss, classes)` for a one-hot code.

    `classes` is None unless `return_classes` is true. A function may overwrite `outputs` with its
    gradient.
    """
    if not (input.is_cuda and find_spec("liger_kernel")):
        return {}

    def run_liger(outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor | None]:
        cross_entropy = _import_liger().liger_cross_entropy
        if not return_classes:
            return cross_entropy(outputs, target), None
        result = cross_entropy(outputs, target, return_predicted_tokens=True)
        return result.loss, result.predicted_tokens

    return {"liger": {"default": run_liger}}


def list_output_layer_peers(input: Tensor, class_count: int) -> Variants:
    """Return functions of `(input, weight, target)` that compute the mean cross-entropy."""
    peers: Variants = {}
    if input.is_cuda and find_spec("liger_kernel"):
        # Liger's default chunk can be a single row, which would take minutes to time.
        chunk_sizes = sorted({min(size, len(input)) for size in _LIGER_CHUNK_SIZES})
        peers["liger"] = {
            f"chunks of {size} rows": partial(
                _run_liger_layer, -(-size * class_count // input.numel())
            )
            for size in chunk_sizes
        }
    if input.is_cuda and input.element_size() == 2 and find_spec("cut_cross_entropy"):
        peers["cut_cross_entropy"] = {
            f"filter_eps={threshold}": partial(_run_cut_cross_entropy, threshold)
            for threshold in ("high", None)  # The default, "high", drops small gradient terms.
        }
    return peers


def list_top_k_peers(input: Tensor, weight: Tensor, k: int) -> Variants:
    """Return functions of no arguments that return `(None, top_k_classes)`.

    FAISS computes no probabilities, and its index is built outside the timed call.
    """
    if not (input.is_cpu and input.dtype is torch.float32 and find_spec("faiss")):
        return {}
    faiss = import_module("faiss")
    faiss.omp_set_num_threads(torch.get_num_threads())
    index = faiss.IndexFlatIP(weight.shape[1])
    index.add(weight.numpy())

    def search_index(block_size: int) -> tuple[None, Tensor]:
        faiss.cvar.distance_compute_blas_threshold = 1 if block_size else 2**31 - 1
        faiss.cvar.distance_compute_blas_database_bs = block_size or 1
        return None, torch.from_numpy(index.search(input.numpy(), k)[1])

    blas_variants = {
        f"blocks of {size} classes": partial(search_index, size) for size in _FAISS_BLOCK_SIZES
    }
    return {"faiss": {**blas_variants, "without BLAS": partial(search_index, 0)}}


def _import_liger() -> Any:
    return import_module("liger_kernel.transformers.functional")


def _run_liger_layer(chunk_mem_const: int, input: Tensor, weight: Tensor, target: Tensor) -> Any:
    """Run Liger's fused loss in chunks of `chunk_mem_const * input.numel()` scores."""
    loss_function = _import_liger().liger_fused_linear_cross_entropy
    return loss_function(input, weight, target, chunk_mem_const=chunk_mem_const)


def _run_cut_cross_entropy(filter_eps: str | None, *tensors: Tensor) -> Any:
    return import_module("cut_cross_entropy").linear_cross_entropy(*tensors, filter_eps=filter_eps)
