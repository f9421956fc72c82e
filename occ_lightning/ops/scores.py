"""Class scores from a matmul. A score is the sum of the outputs where the class's codeword is 1."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from occ_lightning.codes import Codebook
from occ_lightning.ops.native import uses_cpu_kernel
from occ_lightning.tracing import assume_constant_result, is_eager_cpu_tensor, is_exporting

MAX_GPU_OUTPUTS = 32  # a GPU scores dense codes with more outputs by matmul, not in the kernel


def get_codeword_matrix(codebook: Codebook, device: torch.device) -> Tensor:
    """Return `codebook.matrix` on `device`. An exported graph unpacks it from bytes."""
    if not is_exporting():
        return codebook.get_matrix(device)
    packed_bytes = codebook.get_packed_bits(device).long()
    bits_by_byte = (
        torch.arange(256, device=device)[:, None] // 2 ** torch.arange(7, -1, -1, device=device)
    ) % 2
    return F.embedding(packed_bytes, bits_by_byte.float()).flatten(1)[:, : codebook.num_outputs]


def compute_class_scores(outputs: Tensor, matrix: Tensor | None) -> Tensor:
    """Return `outputs @ matrix.T`, treating `0 * inf` as 0. `matrix=None` means one-hot."""
    if matrix is None:
        return outputs
    if is_exporting():  # keeps the graph small, but an infinite output then makes its row NaN
        return F.linear(outputs, matrix)
    if is_eager_cpu_tensor(outputs) and math.isfinite(outputs.detach().sum()):
        return F.linear(*_split_operands(outputs, matrix))
    # Add infinities separately: in a matmul, `0 * inf` would make the other classes' scores NaN.
    scores = F.linear(*_split_operands(torch.where(outputs.isfinite(), outputs, 0), matrix))
    for infinity in (math.inf, -math.inf):
        is_infinite = ((outputs == infinity) | outputs.isnan()).to(outputs.dtype) @ matrix.T > 0
        scores = scores + torch.where(is_infinite, infinity, 0).to(outputs.dtype)
    return scores


def create_score_operands(
    outputs: Tensor, codebook: Codebook, is_exact_product: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the input and weight of one `F.linear` that computes the scores without a host sync.

    An infinite output is replaced by a finite value that overflows when multiplied by a 1 bit, and
    is 0 when multiplied by a 0 bit. A row with +inf and -inf is NaN, even if no codeword has a 1
    at both outputs.

    `is_exact_product` means that the product keeps float32's precision even if TF32 is allowed.
    """
    is_readable = uses_cpu_kernel(outputs) and is_eager_cpu_tensor(outputs)
    if is_readable and math.isfinite(outputs.detach().sum()):
        operands = outputs, codebook.get_matrix(outputs.device).to(outputs.dtype)  # no scaled copy
        return operands if is_exact_product else _split_operands(*operands)
    if may_have_unused_outputs(codebook):  # an unused inf or NaN would make every score NaN
        code = codebook.get_packed(outputs.device)
        assert code is not None
        outputs = torch.where(code.column_ones > 0, outputs, 0)
    operands = (
        _DivideAndClamp.apply(outputs),
        codebook.get_matrix(outputs.device).to(outputs.dtype) * 8,
    )
    return operands if is_exact_product else _split_operands(*operands)


def may_have_unused_outputs(codebook: Codebook) -> bool:
    """Return whether some output is 0 in every codeword. Always True while tracing."""
    assert codebook.packed is not None
    column_ones = codebook.packed.column_ones
    return not (is_eager_cpu_tensor(column_ones) and column_ones.all())


class _DivideAndClamp(torch.autograd.Function):
    """Divides by 8 and clamps to finite values.

    The backward pass of `torch.clamp` would zero the gradient of a NaN, so that a GradScaler
    could not detect it.
    """

    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        """Save nothing. `torch.func` requires this method."""

    @staticmethod
    def forward(outputs: Tensor) -> Tensor:
        scaled, limit = outputs / 8, torch.finfo(outputs.dtype).max / 2
        is_nan_row = scaled.sum(-1, keepdim=True).isnan()
        return scaled.clamp(-limit, limit).masked_fill(is_nan_row, math.nan)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream / 8


def _split_operands(outputs: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return operands with the same product that stay exact if matmul rounds to TF32 or bfloat16.

    `matrix` is exact in both formats, and a float32 value is the sum of three bfloat16 values.
    """
    if outputs.dtype is not torch.float32 or not _has_reduced_precision(outputs.device.type):
        return outputs, matrix
    high = _truncate_to_bfloat16(outputs.detach())
    middle = _truncate_to_bfloat16(outputs.detach() - high)
    return torch.cat([outputs - high - middle, middle, high], -1), matrix.repeat(1, 3)


def _truncate_to_bfloat16(values: Tensor) -> Tensor:
    """Clear the low 16 bits of float32 `values`. A compiler would remove a round-trip cast."""
    return (values.view(torch.int32) & -(1 << 16)).view(torch.float32)


@assume_constant_result
def _has_reduced_precision(device_type: str) -> bool:
    backend = torch.backends.cuda if device_type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("tf32", "bf16")
