"""Benchmark comparisons for the loss and decoding tasks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from occ_lightning import functional
from occ_lightning.bench import peers
from occ_lightning.bench.baselines import Forward, create_formulations
from occ_lightning.bench.batch import Batch, create_batch
from occ_lightning.bench.cells import Cell
from occ_lightning.bench.comparison import Comparison, get_tolerance, is_close


def create_comparison(cell: Cell, device: torch.device) -> Comparison:
    batch = create_batch(cell, device)
    input, target = batch.input, batch.target
    formulations = create_formulations(cell, batch)
    torch.compiler.reset()
    compiled = torch.compile(next(iter(formulations.values())), fullgraph=True, dynamic=False)

    def bind_step(forward: Forward) -> Callable[[], object]:
        return partial(_run_step, forward, input, target)

    references: dict[str, Callable[[], object]] = {
        "copy": partial(torch.empty_like(input).copy_, input.detach())
    }
    if input.requires_grad:
        references["bare"] = bind_step(lambda input, target: (input.sum(), None))
    return Comparison(
        ours=bind_step(_create_fused_forward(cell, batch)),
        eager={name: bind_step(forward) for name, forward in formulations.items()},
        compiled=bind_step(compiled),
        references=references,
        is_correct=_create_result_validator(cell, batch),
        peers=_bind_peers(cell, batch),
    )


def _bind_peers(cell: Cell, batch: Batch) -> peers.Variants:
    """Bind each third-party variant to a separate copy of `batch.input`.

    A variant may overwrite its copy, so only the result of its first call can be validated.
    """
    if cell.task not in ("train", "loss") or not cell.is_one_hot_cross_entropy:
        return {}

    def run_peer_step(forward: Forward, outputs: Tensor) -> tuple[Any, ...]:
        # `backward` would copy a gradient that shares memory with `outputs`.
        loss, classes = forward(outputs, batch.target)
        return loss, classes, *torch.autograd.grad(loss, outputs)

    return {
        library: {
            name: partial(run_peer_step, forward, batch.input.detach().clone().requires_grad_())
            for name, forward in variants.items()
        }
        for library, variants in peers.list_loss_peers(batch.input, cell.task == "train").items()
    }


def _run_step(forward: Forward, input: Tensor, target: Tensor) -> tuple[Any, Any, Any]:
    """Return the loss, the predicted classes and the gradient of `input`, each possibly None."""
    loss, classes = forward(input, target)
    if input.requires_grad:
        loss.backward()
    gradient, input.grad = input.grad, None
    return loss, classes, gradient


def _create_fused_forward(cell: Cell, batch: Batch) -> Forward:
    codebook = batch.codebook
    options: dict[str, Any] = {
        "codebook": codebook,
        "activation": cell.activation,
        "label_smoothing": batch.label_smoothing,
    }
    if cell.task == "decode":
        return lambda input, target: (None, functional.decode(input, codebook=codebook))
    if cell.task == "loss":
        loss_function = functional.cross_entropy if cell.loss == "ce" else functional.mse
        return lambda input, target: (loss_function(input, target, **options), None)
    options |= {"weight": batch.weight, "loss": cell.loss}
    return partial(functional.loss_and_decode, **options)


def _upcast_to_float32(tensor: Any) -> Any:
    """Return a float32 leaf copy of a 16-bit tensor, and any other value unchanged."""
    if tensor is None or tensor.element_size() != 2:
        return tensor
    return tensor.detach().float().requires_grad_(tensor.requires_grad)


def _create_result_validator(cell: Cell, batch: Batch) -> Callable[[Any], bool]:
    """Return a predicate that compares a result with plain PyTorch in at least float32."""
    input, target, weight = map(_upcast_to_float32, (batch.input, batch.target, batch.weight))
    formulations = create_formulations(cell, batch._replace(input=input, weight=weight))
    loss, classes, gradient = _run_step(next(iter(formulations.values())), input, target)
    tolerance = get_tolerance(batch.input.dtype)

    def gather_scores(class_indices: Tensor) -> Any:
        if cell.code == "one_hot":
            return input.detach().gather(1, class_indices.unsqueeze(1))
        codewords = batch.codebook.matrix.to(input)[class_indices]
        return (input.detach().movedim(1, -1) * codewords).sum(-1)

    def is_correct(result: tuple[Any, Any, Any]) -> bool:
        actual_loss, actual_classes, actual_gradient = result
        if loss is not None and not is_close(actual_loss, loss, tolerance):
            return False
        if gradient is not None and not is_close(actual_gradient, gradient, tolerance):
            return False
        # Compare scores instead of class indices, because scores can tie within rounding error.
        return classes is None or is_close(
            gather_scores(actual_classes), gather_scores(classes), tolerance
        )

    return is_correct
