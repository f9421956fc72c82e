"""Applies a trained model's preprocessing to the argument of `predict` or `log_probs`."""

from typing import Any

import torch
from torch import Tensor

from occ_lightning.data.config import DataConfig
from occ_lightning.data.preprocessing.array_values import (
    get_value_range,
    is_integral,
    validate_values,
)
from occ_lightning.data.preprocessing.arrays import clip_outliers
from occ_lightning.data.preprocessing.empty_inputs import find_empty_rows
from occ_lightning.data.preprocessing.tabular import MAX_INPUT_MAGNITUDE
from occ_lightning.data.raw import ReadOptions
from occ_lightning.data.readers.in_memory import read_inputs
from occ_lightning.data.spec import DataSpec, TablePreprocessor
from occ_lightning.tracing import is_eager_cpu_tensor


def preprocess_inputs(inputs: Any, spec: DataSpec) -> tuple[Tensor, Tensor | None]:
    """Return the network's inputs and a mask of the empty rows.

    A tensor is treated as an already encoded batch, and its mask is None.
    """
    if isinstance(inputs, Tensor):
        preprocessor = spec.preprocessor
        is_bounded = isinstance(preprocessor, TablePreprocessor) and preprocessor.compresses
        if (
            is_bounded
            and is_eager_cpu_tensor(inputs)
            and (inputs.abs() > MAX_INPUT_MAGNITUDE).any()
        ):
            raise ValueError(
                "Expected the tensor `inputs` to contain encoded table rows, with magnitudes of "
                f"at most {MAX_INPUT_MAGNITUDE}, got {inputs.abs().max().item():g}; "
                "pass raw values as a DataFrame, or as a NumPy array of the columns in order"
            )
        if inputs.shape[1:] == spec.input_shape:
            _validate_tensor(inputs, spec)
            inputs = clip_outliers(inputs, spec)
        return inputs, None
    raw_inputs = read_inputs(inputs, ReadOptions(DataConfig(), spec))
    encoder, rows = raw_inputs.create_encoder(spec), torch.arange(len(raw_inputs))
    batch = encoder(rows)
    return batch, find_empty_rows(encoder, spec, batch, rows)


def _validate_tensor(inputs: Tensor, spec: DataSpec) -> None:
    """Validate the range of integer values. Fractional values may come from custom transforms."""
    has_scale = spec.value_range == "binary" or (spec.divides_bytes and spec.value_range)
    if has_scale and is_eager_cpu_tensor(inputs) and len(inputs):
        values = inputs.detach() if inputs.dtype == torch.uint8 else inputs.detach().float()
        if is_integral(values):
            validate_values(values, get_value_range(values), spec, "the tensor")
