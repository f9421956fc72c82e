"""The output-layer back end in which the CPU kernel also computes the matrix products."""

import torch
from torch import Tensor

from occ_lightning.ops import native
from occ_lightning.ops.linear.query import Query, RowStatistics, Sum
from occ_lightning.ops.options import Layer, Options
from occ_lightning.tracing import assume_constant_result

MIN_FUSED_CLASSES = 192
_MAX_BFLOAT16_FEATURES = 48  # applies only to processors with bfloat16 matmul instructions


def supports_layer(layer: Layer, dtype: torch.dtype, options: Options | None = None) -> bool:
    """Return whether to run `layer` on this back end, with products in `dtype`."""
    if options and (
        (options.activation, options.decoder) != ("softmax", "likelihood")
        or (options.loss != "ce" and options.label_smoothing)
        or options.top_k > 1
        or options.count_bits
    ):
        return False
    if not native.uses_cpu_kernel(layer.input) or dtype is torch.float64:
        return False
    class_count, feature_count = layer.weight.shape
    if dtype is torch.bfloat16 and _has_bfloat16_matmul():
        return class_count >= MIN_FUSED_CLASSES and feature_count <= _MAX_BFLOAT16_FEATURES
    return class_count >= MIN_FUSED_CLASSES


@assume_constant_result
def _has_bfloat16_matmul() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def create_linear_code(layer: Layer, *gradients: Tensor | None) -> native.LinearCode:
    """Return the kernel's `code` argument for `layer` and its weight and bias `gradients`."""
    bias = None if layer.bias is None else layer.bias.detach().float().contiguous()
    return native.LinearCode(layer.weight, bias, *gradients)


def compute_statistics(layer: Layer, query: Query, dtype: torch.dtype) -> RowStatistics:
    """Return the `RowStatistics`. As in the fused loss, products are float32 for any `dtype`."""
    input = layer.input
    sums = input.new_empty((len(Sum), len(input)), dtype=torch.float32)
    max_scores = sums.new_empty(len(input) if query.needs_argmax else 0)
    statistics = RowStatistics(sums, max_scores, torch.empty_like(max_scores, dtype=torch.int64))
    native.run_statistics_kernel(
        native.StatisticsCall(input, create_linear_code(layer), _convert_query(query), *statistics)
    )
    return statistics


def compute_statistics_gradients(
    layer: Layer,
    query: Query,
    sums: Tensor,
    upstream: Tensor,
    dtype: torch.dtype,
    gradients: list[Tensor | None],
) -> None:
    """Implement `chunked.compute_statistics_gradients`."""
    native.run_statistics_kernel(
        native.StatisticsCall(
            layer.input,
            create_linear_code(layer, *gradients[1:]),
            _convert_query(query),
            sums.contiguous(),
            upstream=upstream.contiguous(),
            gradient=gradients[0],
        )
    )


def _convert_query(query: Query) -> Query:
    """Return `query` with the dtypes and strides that `native.StatisticsCall` requires."""
    class_weight, row_mask = query.class_weight, query.row_mask
    return query._replace(
        class_weight=None if class_weight is None else class_weight.float().contiguous(),
        row_mask=None if row_mask is None else row_mask.int().contiguous(),
    )
