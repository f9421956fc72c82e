"""Plain PyTorch implementations of each loss and decoder."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from occ_lightning.bench.batch import Batch
from occ_lightning.bench.cells import Cell

# (input, target) -> (loss, predicted classes). A result that the task omits is None.
Forward = Callable[[Tensor, Tensor], tuple[Any, Any]]
# (outputs, class scores, target) -> loss
_Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def get_code_matrix(cell: Cell, batch: Batch) -> Tensor | None:
    """Return the codebook's matrix in the dtype for its matmul, or None for one-hot."""
    if cell.code == "one_hot":
        return None
    # On most CPUs, a 16-bit matmul is far slower than a cast followed by a float32 matmul.
    should_upcast = batch.input.is_cpu and batch.input.element_size() == 2
    dtype = torch.float32 if should_upcast else batch.input.dtype
    return batch.codebook.matrix.to(batch.input.device, dtype)


def create_formulations(cell: Cell, batch: Batch) -> dict[str, Forward]:
    """Return equivalent implementations by name. The first is the fastest when compiled."""
    matrix = get_code_matrix(cell, batch)
    decoders: dict[str, Callable[[Tensor], Tensor | None]] = {
        "argmax": lambda scores: scores.argmax(1),
        "max": lambda scores: scores.max(1).indices,
    }
    if cell.task == "loss":
        decoders = {"": lambda scores: None}
    losses: dict[str, Any] = {"": lambda outputs, scores, target: None}
    if cell.task != "decode":
        losses = _create_losses(cell, batch, matrix)

    def run_forward(
        loss_name: str, decoder: Any, outputs: Tensor, target: Tensor
    ) -> tuple[Any, Any]:
        scores = outputs
        if matrix is not None:
            outputs = outputs.to(matrix.dtype)
            loss_uses_scores = cell.activation == "softmax" and loss_name != "linear_cross_entropy"
            if loss_uses_scores or cell.task != "loss":
                operand = outputs if loss_uses_scores else outputs.detach()
                scores = operand @ matrix.T if outputs.dim() == 2 else matrix @ operand
        return losses[loss_name](outputs, scores, target), decoder(scores.detach())

    return {
        f"{loss_name} {decoder_name}".strip(): partial(run_forward, loss_name, decoder)
        for loss_name in losses
        for decoder_name, decoder in decoders.items()
    }


def _create_losses(cell: Cell, batch: Batch, matrix: Tensor | None) -> dict[str, _Loss]:
    if (cell.loss, cell.activation) == ("ce", "softmax"):
        return _create_cross_entropy_losses(batch, matrix)
    if cell.task not in ("train", "loss", "forward", "transposed"):
        raise ValueError(
            f"Task {cell.task!r} supports softmax cross-entropy only, "
            f"got loss={cell.loss!r} and activation={cell.activation!r}"
        )
    if cell.activation == "softmax":
        return {"mse_loss": _compute_softmax_mse, "expanded": _compute_expanded_softmax_mse}
    return _create_sigmoid_losses(cell.loss, matrix)


def _create_cross_entropy_losses(batch: Batch, matrix: Tensor | None) -> dict[str, _Loss]:
    options: dict[str, Any] = {"weight": batch.weight, "label_smoothing": batch.label_smoothing}
    if matrix is not None and batch.weight is not None:
        options["weight"] = batch.weight.to(matrix)
    losses: dict[str, _Loss] = {
        "cross_entropy": lambda outputs, scores, target: F.cross_entropy(scores, target, **options)
    }
    if matrix is not None and batch.input.dim() == 2 and hasattr(F, "linear_cross_entropy"):
        chunking = None if batch.label_smoothing else torch.nn.LinearCrossEntropyOptions()
        losses["linear_cross_entropy"] = lambda outputs, scores, target: F.linear_cross_entropy(
            outputs, matrix, target, options=chunking, **options
        )
    return losses


def _encode_one_hot(target: Tensor, template: Tensor) -> Tensor:
    """Return `target` one-hot encoded, with the shape and dtype of `template`."""
    # `torch.compile` fuses a comparison, whereas a scatter allocates a tensor.
    if torch.compiler.is_compiling():
        class_indices = torch.arange(template.shape[1], device=target.device)
        return (class_indices == target[:, None]).to(template.dtype)
    return torch.zeros_like(template).scatter_(1, target[:, None], 1.0)


def _compute_softmax_mse(outputs: Tensor, scores: Tensor, target: Tensor) -> Tensor:
    total = F.mse_loss(scores.softmax(1), _encode_one_hot(target, scores), reduction="sum")
    return total / len(target)


def _compute_expanded_softmax_mse(outputs: Tensor, scores: Tensor, target: Tensor) -> Tensor:
    """Compute `sum(p ** 2) - 2 * p[target] + 1`, which needs no one-hot tensor."""
    probabilities = scores.softmax(1)
    square_sum = (probabilities * probabilities).sum()
    return (square_sum - 2 * probabilities.gather(1, target[:, None]).sum()) / len(target) + 1


def _create_sigmoid_losses(loss: str, matrix: Tensor | None) -> dict[str, _Loss]:
    def compute_elementwise_loss(outputs: Tensor, scores: Tensor, target: Tensor) -> Tensor:
        if matrix is None:
            codewords = _encode_one_hot(target, outputs)
        else:
            codewords = matrix.index_select(0, target)
        if loss == "mse":
            return F.mse_loss(outputs.sigmoid(), codewords, reduction="sum") / len(target)
        return F.binary_cross_entropy_with_logits(outputs, codewords, reduction="sum") / len(target)

    def compute_softplus_loss(outputs: Tensor, scores: Tensor, target: Tensor) -> Tensor:
        if matrix is None:
            positive_logits = outputs.gather(1, target[:, None])
        else:
            positive_logits = outputs * matrix.index_select(0, target)
        return (F.softplus(outputs).sum() - positive_logits.sum()) / len(target)

    if loss == "mse":
        return {"mse_loss": compute_elementwise_loss}
    return {"softplus": compute_softplus_loss, "binary_cross_entropy": compute_elementwise_loss}
