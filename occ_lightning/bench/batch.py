"""Seeded random inputs for a benchmark cell."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from occ_lightning.bench.cells import (
    CUSTOM_OUTPUT_COUNT,
    PIXEL_COUNT,
    TASKS_WITHOUT_LOSS,
    WIDE_OUTPUT_COUNT,
    Cell,
)
from occ_lightning.codes import Codebook


class Batch(NamedTuple):
    input: Tensor
    target: Tensor
    codebook: Codebook
    weight: Tensor | None
    label_smoothing: float


def create_batch(cell: Cell, device: torch.device) -> Batch:
    generator = torch.Generator(device).manual_seed(0)
    factory_kwargs: dict[str, Any] = {"generator": generator, "device": device}
    codebook = _create_codebook(cell)
    dtype = getattr(torch, cell.dtype)
    target_shape = [cell.rows // PIXEL_COUNT, PIXEL_COUNT] if cell.task == "pixels" else [cell.rows]
    input = torch.randn(target_shape[0], codebook.num_outputs, *target_shape[1:], **factory_kwargs)
    target = torch.randint(cell.classes, target_shape, **factory_kwargs)
    weight = None
    if cell.task == "transposed":
        input = input.T.contiguous().T
    elif cell.task == "soft":
        target = torch.randn(cell.rows, cell.classes, **factory_kwargs).softmax(1).to(dtype)
    elif cell.task == "weight":
        weight = torch.rand(cell.classes, **factory_kwargs).add(0.5).to(dtype)
    input = input.to(dtype).requires_grad_(cell.task not in ("forward", *TASKS_WITHOUT_LOSS))
    label_smoothing = 0.1 if cell.task == "smoothing" else 0.0
    return Batch(input, target, codebook, weight, label_smoothing)


def create_layer_batch(cell: Cell, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the input, weight and target of a cell of `LAYER_TASKS`."""
    generator = torch.Generator(device).manual_seed(0)
    factory_kwargs: dict[str, Any] = {"generator": generator, "device": device}
    input = torch.randn(cell.rows, cell.features, **factory_kwargs)
    if cell.task == "linear_softcap":
        input *= 4  # Without large scores, validation would not detect a missing softcap.
    weight = torch.randn(cell.classes, cell.features, **factory_kwargs).div_(cell.features**0.5)
    target = torch.randint(cell.classes, (cell.rows,), **factory_kwargs)
    target[torch.randperm(cell.rows, **factory_kwargs)[cell.valid_row_count :]] = -100
    dtype = getattr(torch, cell.dtype)
    return input.to(dtype), weight.to(dtype), target


def _create_codebook(cell: Cell) -> Codebook:
    rng = np.random.default_rng(0)
    if cell.code == "wide":
        return Codebook(rng.integers(2, size=(cell.classes, WIDE_OUTPUT_COUNT)))
    if cell.code == "custom":
        packed_codewords = rng.choice(2**CUSTOM_OUTPUT_COUNT, cell.classes, replace=False)
        return Codebook(packed_codewords[:, None] >> np.arange(CUSTOM_OUTPUT_COUNT) & 1)
    return Codebook.named(cell.code, cell.classes)  # type: ignore[arg-type]
