"""Log-probabilities of all classes or of the top k, from the kernel or from torch operators."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from occ_lightning import tracing
from occ_lightning.codes import Codebook
from occ_lightning.codes.packed import PackedCode
from occ_lightning.ops import checks, eager, native, rowwise
from occ_lightning.ops.options import Options, get_compute_dtype, upcast_to_fp32
from occ_lightning.ops.scores import (
    MAX_GPU_OUTPUTS,
    compute_class_scores,
    create_score_operands,
    get_codeword_matrix,
    may_have_unused_outputs,
)

_DECODE_OPTIONS, _ROW_LOSS_OPTIONS = Options(decode=True), Options("ce", reduction="none")
# Indexed by `needs_grad`. Below this `input.numel()`, `torch.log_softmax` is faster than the
# kernel.
_MIN_ONE_HOT_ELEMENTS = (2048, 8192)
_MAX_GPU_K = 32  # the run time of the CUDA kernel grows with `k`


def compute_log_probs(input: Tensor, codebook: Codebook | None) -> Tensor:
    """Implement `functional.log_probs`."""
    class_count = checks.count_classes(input, codebook)
    codebook = _normalize_codebook(codebook)
    dtype = rowwise.get_result_dtype(input, input.dtype)
    needs_grad = input.requires_grad and torch.is_grad_enabled()
    # Test `numel()` last, so that a compiled graph gets no guard on the size of `input`.
    if not (
        native.uses_cpu_kernel(input)
        and rowwise.select_backend(input) is eager
        and (codebook is not None or input.numel() >= _MIN_ONE_HOT_ELEMENTS[needs_grad])
    ):
        return _compute_log_softmax(_compute_scores(input, codebook), dtype)
    if input.ndim not in (2, 3):
        return _restore_shape(compute_log_probs(rowwise.to_batched(input), codebook), input)
    if needs_grad:
        return _LogProbs.apply(input, codebook, class_count, dtype)  # type: ignore[no-any-return]
    return native.rank_classes(input, _get_dense_code(codebook, input), class_count, dtype)[0]


def compute_top_k(input: Tensor, k: int, codebook: Codebook | None) -> tuple[Tensor, Tensor]:
    """Implement `functional.top_k`."""
    class_count = checks.count_classes(input, codebook)
    if not 1 <= k <= class_count:
        raise ValueError(f"`k` must be between 1 and {class_count}, got {k}")
    if input.ndim not in (2, 3):
        values, classes = compute_top_k(rowwise.to_batched(input), k, codebook)
        return _restore_shape(values, input), _restore_shape(classes, input)
    if tracing.is_exporting():  # ONNX's TopK operator breaks ties by index
        values, classes = compute_log_probs(input, codebook).topk(k, 1)
        return values, classes.masked_fill(values.isnan(), -1)
    codebook = _normalize_codebook(codebook)
    dtype = rowwise.get_result_dtype(input, input.dtype)
    needs_grad = input.requires_grad and torch.is_grad_enabled()
    is_cpu = native.uses_cpu_kernel(input)
    uses_kernel = (is_cpu or k <= _MAX_GPU_K) and rowwise.select_backend(input) is eager
    is_wide = not (is_cpu and uses_kernel) and codebook and codebook.num_outputs > MAX_GPU_OUTPUTS
    if (
        k == 1
        and not is_wide
        and (needs_grad or not uses_kernel or (codebook and codebook.has_trellis))
    ):
        values, classes = _compute_top_1_from_loss(input, codebook)
    elif uses_kernel:
        kernel_input = _compute_scores(input.detach(), codebook) if is_wide else input
        if is_wide and codebook and may_have_unused_outputs(codebook):
            # A NaN in an unused output affects no score, but must invalidate its row.
            kernel_input = kernel_input.masked_fill(input.isnan().any(1, keepdim=True), math.nan)
        code = None if is_wide else _get_dense_code(codebook, input)
        values, classes = native.rank_classes(kernel_input, code, k, dtype, is_top_k=True)
        if not needs_grad:
            return values, classes
        values = compute_log_probs(input, codebook).gather(1, classes.clamp(min=0))
    else:
        values, classes = _compute_top_k_with_torch(input, k, codebook, dtype)
    return values.masked_fill(classes < 0, math.nan), classes


def _compute_top_1_from_loss(input: Tensor, codebook: Codebook | None) -> tuple[Tensor, Tensor]:
    """Use the loss kernel, which supports a trellis and allocates no rows x classes tensor."""
    classes = rowwise.evaluate(input, None, None, codebook, _DECODE_OPTIONS).classes
    loss = rowwise.evaluate(input, classes.clamp(min=0), None, codebook, _ROW_LOSS_OPTIONS).loss
    return -loss.unsqueeze(1), classes.unsqueeze(1)


def _compute_top_k_with_torch(
    input: Tensor, k: int, codebook: Codebook | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    scores = _compute_scores(input, codebook)
    values, classes = _compute_stable_top_k(scores.detach().movedim(1, -1), k)
    has_nan = values[..., :1].isnan().movedim(-1, 1)  # `topk` ranks NaN first
    if codebook is not None:  # a NaN in an unused output affects no score
        has_nan = has_nan | input.isnan().any(1, keepdim=True)
    classes = classes.movedim(-1, 1)
    return _compute_log_softmax(scores, dtype).gather(1, classes), classes.masked_fill(has_nan, -1)


def _compute_stable_top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return `scores.topk(k)` with ties in index order, which torch does not guarantee."""
    if k == 1:
        return scores.max(-1, keepdim=True)
    values, classes = scores.topk(k)
    classes, class_order = classes.sort()
    value_order = values.gather(-1, class_order).argsort(descending=True, stable=True)
    # Classes outside the top `k` may equal the k-th value, so select the lowest tied indices.
    kth_value = values[..., -1:]
    priorities = torch.arange(scores.shape[-1], 0, -1, dtype=torch.int32, device=scores.device)
    lowest_tied = (priorities * (scores == kth_value)).topk(k).indices
    tie_index = torch.arange(k, device=scores.device) - (values > kth_value).sum(-1, keepdim=True)
    tied_classes = lowest_tied.gather(-1, tie_index.clamp(min=0))
    return values, torch.where(tie_index < 0, classes.gather(-1, value_order), tied_classes)


class _LogProbs(torch.autograd.Function):
    """Runs the CPU kernel. `backward` uses only torch operators, so it supports every transform."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, codebook: Codebook | None, class_count: int, dtype: torch.dtype
    ) -> Tensor:
        code = _get_dense_code(codebook, input)
        log_probs, _ = native.rank_classes(input, code, class_count, dtype)
        ctx.save_for_backward(log_probs)
        ctx.codebook = codebook
        return log_probs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (log_probs,) = ctx.saved_tensors
        gradient = tracing.compute_log_softmax_gradient(upstream, log_probs)
        if ctx.codebook is not None:
            gradient = gradient.to(get_compute_dtype(log_probs.dtype))
            matrix = ctx.codebook.get_matrix(log_probs.device).to(gradient.dtype)
            with tracing.disable_autocast(log_probs.device):
                gradient = gradient @ matrix if gradient.ndim == 2 else matrix.T @ gradient
        return gradient, None, None, None


def _normalize_codebook(codebook: Codebook | None) -> Codebook | None:
    """Return None for a one-hot `codebook`, whose scores equal its outputs."""
    return None if codebook is None or codebook.is_one_hot else codebook


def _get_dense_code(codebook: Codebook | None, input: Tensor) -> PackedCode | None:
    return None if codebook is None else codebook.get_packed(input.device, dense=True)


def _restore_shape(result: Tensor, input: Tensor) -> Tensor:
    """Undo `rowwise.to_batched(input)` on `result`."""
    return result[0] if input.ndim == 1 else result.unflatten(2, input.shape[2:])


def _compute_log_softmax(scores: Tensor, dtype: torch.dtype) -> Tensor:
    class_dim = 1 if scores.ndim > 1 else 0
    if dtype is scores.dtype and (dtype.itemsize > 2 or not scores.is_cpu):
        return scores.log_softmax(class_dim)
    # On a CPU, a 16-bit `log_softmax` would round more than once.
    return scores.log_softmax(class_dim, dtype=get_compute_dtype(scores.dtype)).to(dtype)


def _compute_scores(input: Tensor, codebook: Codebook | None) -> Tensor:
    """Return `input` with its output dimension replaced by the class scores."""
    if codebook is None:
        return input
    output_dim = min(input.ndim - 1, 1)
    with tracing.disable_autocast(input.device):
        outputs = upcast_to_fp32(input).movedim(output_dim, -1)
        if (
            tracing.is_eager_cpu_tensor(outputs)
            or tracing.is_exporting()
            or tracing.is_transformed()
        ):
            matrix = get_codeword_matrix(codebook, input.device).to(outputs.dtype)
            return compute_class_scores(outputs, matrix).movedim(-1, output_dim)
        return F.linear(*create_score_operands(outputs, codebook)).movedim(-1, output_dim)
