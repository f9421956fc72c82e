"""Evaluates a code with many outputs on a GPU as a Linear layer whose weight is the codewords.

The CUDA kernel sums the outputs of each class by table lookups, which is much slower than a matmul
for more than `MAX_GPU_OUTPUTS` outputs.
"""

import math

import torch
from torch import Tensor

from occ_lightning import tracing
from occ_lightning.codes import Codebook
from occ_lightning.ops import linear, rowwise, scores
from occ_lightning.ops.linear import backends, local
from occ_lightning.ops.options import Layer, Options, Results, Total, upcast_to_fp32


def should_use_matmul(codebook: Codebook, options: Options) -> bool:
    """Return whether a GPU should compute the scores of `codebook` with a matmul.

    False for the euclidean decoder, whose ties only the kernel breaks exactly, and for bit counts.
    """
    if codebook.is_one_hot or codebook.num_outputs <= scores.MAX_GPU_OUTPUTS:
        return False
    needs_classes = options.decode or options.totals
    if (needs_classes and options.decoder == "euclidean") or (
        options.totals and options.count_bits
    ):
        return False
    return needs_classes or options.activation == "softmax"


def _uses_triton(layer: Layer, target: Tensor, weight: Tensor | None, options: Options) -> bool:
    return (
        not target.is_floating_point()
        and local.is_fusable(layer, target, weight)
        and backends.uses_triton(layer, layer.input.dtype, options)
    )


def evaluate(
    input: Tensor,
    target: Tensor | None,
    weight: Tensor | None,
    codebook: Codebook,
    options: Options,
) -> Results:
    """Compute the results of `dispatch.evaluate` for arguments that it has validated."""
    loss_dtype = input.dtype
    if target is not None:
        input, target, loss_dtype = rowwise.promote_dtypes(input, target, weight)
    output_dim = min(input.ndim - 1, 1)
    outputs = upcast_to_fp32(input).movedim(output_dim, -1)
    labels = outputs.new_zeros(outputs.shape[:-1], dtype=torch.int64) if target is None else target
    if labels.is_floating_point():
        labels = labels.movedim(output_dim, -1)

    def evaluate_layer(layer_input: Tensor, layer_options: Options) -> Results:
        with tracing.disable_autocast(input.device):
            # The Triton kernels split float32 operands themselves, without tripling the width.
            layer = Layer(layer_input, codebook.get_matrix(input.device), None)
            is_exact_product = _uses_triton(layer, labels, weight, layer_options)
            operands = scores.create_score_operands(layer_input, codebook, is_exact_product)
            return linear.evaluate(Layer(*operands, None), labels, weight, layer_options)

    needs_classes = options.decode or options.totals
    # A NaN in an unused output affects no score, but its row must still decode to -1.
    masks_nan_rows = needs_classes and scores.may_have_unused_outputs(codebook)
    loss_options = options._replace(decoder="likelihood", decode=options.decode or masks_nan_rows)
    # `linear.evaluate` always computes a loss, so decode-only calls request the cheapest: "ce".
    decode_options = loss_options._replace(
        loss="ce", activation="softmax", reduction="sum", label_smoothing=0.0
    )
    is_hamming = options.decoder == "hamming"
    loss = classes = totals = error_count = None
    if options.loss is not None and options.activation == "softmax":
        loss, classes, totals = evaluate_layer(outputs, loss_options)
        loss = loss.to(rowwise.get_result_dtype(input, loss_dtype))
    else:
        if options.loss is not None:
            sigmoid_options = options._replace(decode=False, totals=False)
            loss = rowwise.evaluate(input, target, weight, codebook, sigmoid_options).loss
        if options.totals or not is_hamming:
            _, classes, totals = evaluate_layer(outputs.detach(), decode_options)
    if needs_classes and (is_hamming or (masks_nan_rows and options.top_k > 1)):
        decoder_input = (outputs > 0).to(outputs.dtype) * 2 - 1 if is_hamming else outputs.detach()
        decoder_input = decoder_input.masked_fill(outputs.isnan().any(-1, keepdim=True), math.nan)
        _, classes, error_count = evaluate_layer(decoder_input, decode_options)
    elif masks_nan_rows:
        classes = classes.masked_fill(outputs.isnan().any(-1), -1)  # type: ignore[union-attr]
        if options.totals:
            error_count = ((classes != labels) & (labels != options.ignore_index)).sum()
    if totals is not None and error_count is not None:
        is_error_index = torch.arange(len(Total), device=input.device) == int(Total.ERRORS)
        totals = torch.where(is_error_index, error_count, totals)
    return Results(loss, classes if options.decode else None, totals)
