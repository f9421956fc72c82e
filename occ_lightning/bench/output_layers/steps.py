"""Benchmark comparisons for a training step of an output layer."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from occ_lightning.bench import peers
from occ_lightning.bench.batch import create_layer_batch
from occ_lightning.bench.cells import Cell
from occ_lightning.bench.comparison import Comparison, get_tolerance, is_close
from occ_lightning.bench.output_layers.objectives import (
    LinearLoss,
    Objective,
    compute_dense_cross_entropy,
    get_objective,
)
from occ_lightning.bench.timing import Call

_CHUNK_SIZES = (64, 256, 1024)  # In rows. torch's automatic chunk size can be far slower.
_MAX_UNCHUNKED_CPU_SCORES = 2**29
_UNCHUNKED_BYTES_PER_SCORE = 16  # Four float32 tensors of shape (rows, classes).
_REFERENCE_CHUNK_SCORES = 2**27


def create_eager_losses(
    row_count: int, class_count: int, device: torch.device
) -> dict[str, LinearLoss]:
    """Return the unchunked loss if it fits in memory, and torch's chunked loss at several sizes."""
    if not hasattr(F, "linear_cross_entropy"):
        return {"cross_entropy": compute_dense_cross_entropy}
    losses: dict[str, LinearLoss] = {}
    max_score_count = _MAX_UNCHUNKED_CPU_SCORES
    if device.type == "cuda":
        max_score_count = torch.cuda.mem_get_info(device)[1] // _UNCHUNKED_BYTES_PER_SCORE
    if row_count * class_count <= max_score_count:
        losses["cross_entropy"] = compute_dense_cross_entropy
    for chunk_size in _CHUNK_SIZES:
        if chunk_size < row_count or chunk_size == _CHUNK_SIZES[0]:
            options = torch.nn.LinearCrossEntropyOptions(
                batch_chunk_size=chunk_size, chunking_method=None
            )
            losses[f"linear_cross_entropy {chunk_size}"] = partial(
                F.linear_cross_entropy, options=options
            )
    return losses


def create_comparison(cell: Cell, device: torch.device) -> Comparison:
    input, weight, target = create_layer_batch(cell, device)
    objective = get_objective(cell.task)
    valid_rows = (target >= 0).nonzero().squeeze(1)
    valid_input, valid_target = input[valid_rows], target[valid_rows]
    reference_chunk_size = max(1, _REFERENCE_CHUNK_SCORES // cell.classes)
    expected_result = _run_chunked_step(
        objective, reference_chunk_size, valid_input.float(), weight.float(), valid_target
    )

    def bind_step(loss_function: LinearLoss) -> Call:
        """Bind `loss_function` to the valid rows.

        Row selection is excluded from the timing, which favors the baselines.
        """
        return partial(_run_step, loss_function, valid_input, weight, valid_target)

    def include_transform(loss_function: LinearLoss) -> LinearLoss:
        return lambda input, weight, target: loss_function(
            input, objective.transform_weight(weight), target
        )

    def is_correct(result: tuple[Tensor, ...]) -> bool:
        expected = list(expected_result)
        if len(result[1]) > len(valid_rows):  # The gradient of an ignored row must be 0.
            expected[1] = expected[1].new_zeros(input.shape).index_copy_(0, valid_rows, expected[1])
        tolerance = get_tolerance(input.dtype)
        return all(is_close(*pair, tolerance) for pair in zip(result, expected, strict=True))

    fused_loss, dense_loss = map(include_transform, objective[:2])
    library_losses: peers.Variants = {}
    if objective.dense_loss is compute_dense_cross_entropy:
        eager_losses = create_eager_losses(len(valid_rows), cell.classes, device)
        eager = {name: bind_step(loss) for name, loss in eager_losses.items()}
        library_losses = peers.list_output_layer_peers(valid_input, cell.classes)
    else:
        eager = {"cross_entropy": bind_step(dense_loss)} | {
            f"chunks of {size} rows": partial(
                _run_chunked_step, objective, size, input, weight, target
            )
            for size in _CHUNK_SIZES
            if size < cell.rows
        }
    references: dict[str, Call] = {"copy": partial(torch.empty_like(weight).copy_, weight)}
    if cell.task == "linear_padded":
        references["unpadded"] = bind_step(fused_loss)
    if cell.task == "linear_margin":  # Compiling also fuses the weight's normalization.
        compiled_fused_loss = torch.compile(fused_loss, fullgraph=True, dynamic=False)
        references["ours_compiled"] = bind_step(compiled_fused_loss)
    compiled_loss = torch.compile(dense_loss, fullgraph=True, dynamic=False)
    return Comparison(
        ours=partial(_run_step, fused_loss, input, weight, target),
        eager=eager,
        compiled=bind_step(compiled_loss) if "cross_entropy" in eager else None,
        references=references,
        is_correct=is_correct,
        peers={
            library: {name: bind_step(loss) for name, loss in variants.items()}
            for library, variants in library_losses.items()
        },
    )


def _run_step(
    loss_function: LinearLoss, input: Tensor, weight: Tensor, target: Tensor
) -> tuple[Tensor, ...]:
    """Return the loss and the gradients of `input` and `weight`."""
    leaf_tensors = input.detach().requires_grad_(), weight.detach().requires_grad_()
    loss = loss_function(*leaf_tensors, target)
    return loss.detach(), *torch.autograd.grad(loss, leaf_tensors)


def _run_chunked_step(
    objective: Objective, chunk_size: int, input: Tensor, weight: Tensor, target: Tensor
) -> tuple[Tensor, ...]:
    """Compute the result of `_run_step` for the dense loss, `chunk_size` rows at a time."""
    weight = weight.detach().requires_grad_()
    transformed_weight = objective.transform_weight(weight)
    shared_weight = transformed_weight.detach().requires_grad_()
    input_chunks = [chunk.detach().requires_grad_() for chunk in input.split(chunk_size)]
    losses = []
    for input_chunk, target_chunk in zip(input_chunks, target.split(chunk_size), strict=True):
        row_fraction = len(input_chunk) / len(input)
        loss = objective.dense_loss(input_chunk, shared_weight, target_chunk) * row_fraction
        loss.backward()
        losses.append(loss.detach())
    input_gradient = torch.cat([chunk.grad for chunk in input_chunks])
    (weight_gradient,) = torch.autograd.grad(transformed_weight, weight, shared_weight.grad)
    return torch.stack(losses).sum(), input_gradient, weight_gradient
