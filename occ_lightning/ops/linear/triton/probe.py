"""Decides whether a device runs the Triton kernels, by comparing them with the chunked back end."""

import math
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from occ_lightning import tracing
from occ_lightning.ops import native
from occ_lightning.ops.linear import chunked
from occ_lightning.ops.linear.query import Query, Sum
from occ_lightning.ops.linear.triton import gradients, launch, ranking, statistics, tiles
from occ_lightning.ops.options import Layer, get_compute_dtype

DEVICE_TYPE = "cuda"  # Triton's interpreter accepts "cpu"
_MIN_CAPABILITY, _MAX_COUNT = (8, 0), 1 << 30  # the kernels index rows and classes in 32 bits
# (rows, classes). On a GPU, both dimensions of `_EXACT_SHAPE` are split. `_INEXACT_SHAPE` has one
# split for 16-bit dtypes, so the kernels round its gradients. Every split has several tiles.
_EXACT_SHAPE, _INEXACT_SHAPE = (1100, 531), (450, 202)
# The maximum error of a gradient, relative to its largest magnitude.
# Results other than gradients use the float32 tolerance.
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 5e-5}

_reasons: dict[tuple[torch.device, torch.dtype, int], str] = {}
_warned_devices: set[torch.device] = set()


class OutputLayerPath(NamedTuple):
    path: str  # "triton", "chunked" or "reference"
    cause: str | None  # why `path` is not "triton"


def supports_layer(layer: Layer, dtype: torch.dtype) -> bool:
    """Return whether to run `layer` on the Triton kernels, with products in `dtype`."""
    device, (class_count, feature_count) = layer.input.device, layer.weight.shape
    return (
        device.type == DEVICE_TYPE
        and dtype in tiles.DTYPES
        and feature_count <= tiles.MAX_FEATURES
        and class_count <= _MAX_COUNT
        and layer.input.shape[0] <= _MAX_COUNT
        and _passes_probe(device, dtype, tiles.get_feature_block(feature_count))
    )


def get_output_layer_path(device: torch.device) -> OutputLayerPath:
    """Return the back end of a bfloat16 layer of 64 features on the GPU `device`."""
    if reason := native.get_unsupported_reason(device):
        return OutputLayerPath("reference", reason)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    reason = _get_unsupported_reason(device, torch.bfloat16, 64)
    return OutputLayerPath("chunked" if reason else "triton", reason or None)


@tracing.assume_constant_result
def _passes_probe(device: torch.device, dtype: torch.dtype, feature_block: int) -> bool:
    if (device, dtype, feature_block) not in _reasons and tracing.is_capturing_cuda_graph():
        return False  # the probe synchronizes with the host
    reason = _get_unsupported_reason(device, dtype, feature_block)
    if reason and device not in _warned_devices:
        _warned_devices.add(device)
        warnings.warn(
            f"occ_lightning uses its chunked output layer for {device} tensors: {reason}.",
            stacklevel=2,
        )
    return not reason


def _get_unsupported_reason(device: torch.device, dtype: torch.dtype, feature_block: int) -> str:
    """Return "" if the kernels agree with `chunked`. Each compiled variant is probed once."""
    key = device, dtype, feature_block
    if key not in _reasons:
        with tracing.disable_tracing(), tracing.disable_autocast(device), torch.no_grad():
            _reasons[key] = _run_probe(*key)
    return _reasons[key]


def _run_probe(device: torch.device, dtype: torch.dtype, feature_block: int) -> str:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < _MIN_CAPABILITY:
        capability = torch.cuda.get_device_capability(device)
        return f"the Triton kernels require compute capability {_MIN_CAPABILITY}, got {capability}"
    variant = f"for {dtype} and up to {feature_block} features"
    try:
        launch.import_kernels()
        actual = compute_probe_results(device, dtype, feature_block)
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    except torch.OutOfMemoryError:  # transient, so it must not disable the kernels
        raise
    except Exception as error:
        return f"the Triton kernels failed {variant} ({type(error).__name__}: {error})"
    expected = compute_probe_results(device, dtype, feature_block, is_chunked=True)
    for name, value in expected.items():
        relative_error = _TOLERANCES[dtype if name.endswith("gradient") else torch.float32]
        tolerance = relative_error * value.abs().max() if value.is_floating_point() else 0
        difference = (actual[name] - value).abs().max()
        if not difference <= tolerance:
            return f"the Triton kernels' {name} {variant} is off by {difference.item():.3g}"
    return ""


def compute_probe_results(
    device: torch.device, dtype: torch.dtype, feature_block: int, is_chunked: bool = False
) -> dict[str, Tensor]:
    """Run one variant's kernels on two fixed layers; with `is_chunked`, `chunked` in float64."""
    backend: Any = chunked
    if not is_chunked:
        backend = SimpleNamespace(**vars(statistics) | vars(gradients) | vars(ranking))
    sample_integers = _create_sampler(device)

    def sample_operand(limit: int, divisor: int, *shape: int) -> Tensor:
        values = (sample_integers(-limit, limit + 1, *shape).float() / divisor).to(dtype)
        return values.double() if is_chunked else values

    # Every score is exact in float32, so ranks and ties must be equal.
    (row_count, class_count), feature_count = _EXACT_SHAPE, feature_block - 3
    shapes = (row_count, feature_count), (class_count, feature_count), (class_count,)
    layer = Layer(*(sample_operand(2, 4, *shape) for shape in shapes))
    results = _compute_layer_results(backend, layer, sample_integers)

    # These operands use the low bits of `dtype`, and each class has a duplicate.
    (row_count, class_count), limit = _INEXACT_SHAPE, 1 << 21
    input = sample_operand(limit, limit, row_count, feature_block)
    weight = sample_operand(limit, 2 * limit, class_count // 2, feature_block).repeat(2, 1)
    inexact_results = _compute_layer_results(backend, Layer(input, weight, None), sample_integers)
    for name in "rank", "top-k classes", "argmax":  # rounding may reorder close scores
        del inexact_results[name]
    return results | {f"inexact {name}": value for name, value in inexact_results.items()}


def _compute_layer_results(
    backend: Any, layer: Layer, sample_integers: Callable[..., Tensor]
) -> dict[str, Tensor]:
    row_count, class_count, dtype = len(layer.input), len(layer.weight), layer.input.dtype
    target = sample_integers(-9, class_count, row_count)
    excluded = sample_integers(-9, class_count, row_count, 5)
    class_weight = sample_integers(1, 9, class_count).to(get_compute_dtype(dtype))
    upstream = sample_integers(-1, 2, len(Sum), row_count).to(class_weight.dtype)
    upstream[Sum.WEIGHTED_SCORES] /= 1024

    def count_preceding_classes(classes: Tensor) -> Any:
        return backend.count_preceding_classes(layer, classes, None, excluded, None, dtype)

    top_k = backend.compute_top_k(layer, 5, excluded, dtype)
    results = {
        "rank": count_preceding_classes(target),
        "top-k classes": top_k.classes,
        "top-k log-probabilities": top_k.log_probs,
        # This count is 2 in every row only if the rank and top-k kernels round scores identically.
        "rank of a top-k class": count_preceding_classes(top_k.classes[:, 2]),
    }
    query = Query(target, None, class_weight, None, 4.0, True, True, True)
    sums, _, results["argmax"] = backend.compute_statistics(layer, query, dtype)
    results |= {f"`Sum.{index.name}`": sums[index] for index in Sum}
    outputs = [None if x is None else torch.full_like(x, math.nan) for x in layer]
    backend.compute_statistics_gradients(layer, query, sums, upstream, dtype, outputs)
    for name, gradient in zip(Layer._fields, outputs, strict=True):
        if gradient is not None:
            results[f"{name} gradient"] = gradient

    query = Query(target, excluded)
    upstream[Sum.TARGET_SCORE] /= 8  # a larger term would mask errors in the non-target terms
    input_gradient, weight_gradient = (torch.full_like(x, math.nan) for x in layer[:2])
    if backend is chunked:
        sums = backend.compute_statistics(layer, query, dtype).sums
    else:
        (sums, _, _), jacobian = backend.compute_statistics_with_jacobian(layer, query, dtype)
        input_gradient = backend.compute_input_gradient(
            layer.weight, target, jacobian, upstream, dtype
        )
    outputs = [input_gradient if backend is chunked else None, weight_gradient, None]
    backend.compute_statistics_gradients(layer, query, sums, upstream, dtype, outputs)
    return results | {
        "log-sum-exp": sums[Sum.LOG_EXPONENTIALS],
        "cross-entropy input gradient": input_gradient,
        "cross-entropy weight gradient": weight_gradient,
    }


def _create_sampler(device: torch.device) -> Callable[..., Tensor]:
    generator = torch.Generator("cpu").manual_seed(0)

    def sample_integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, device="cpu").to(device)

    return sample_integers
