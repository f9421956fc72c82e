"""Classifies, validates and hashes array values consistently across dtypes.

A feature has the same value in every dtype. A uint8 pixel is a fraction of 255 if
`DataSpec.divides_bytes` is true.
"""

import numpy as np
import torch
from torch import Tensor

from occ_lightning.data.hashing import Hashes, hash_rows
from occ_lightning.data.preprocessing.scaling import compute_center_and_scale
from occ_lightning.data.spec import DataSpec, TablePreprocessor, ValueRange

_MAX_ROUNDING_ERROR = 1 / 64  # as a fraction of the feature's scale
_CHUNK_ELEMENTS = 1 << 18
_RANGE_DESCRIPTIONS = {
    "bytes": "uint8 values",
    "binary": "uint8 values of only 0 and 1",
    "fractions": "values from 0 to 1 that are not uint8",
    "numbers": "values outside 0 to 1 that are not uint8",
}
# (actual, expected) ranges whose scales differ, because only uint8 values are divided by 255.
_INCOMPATIBLE_RANGES = {
    ("bytes", "numbers"),
    ("binary", "numbers"),
    ("binary", "fractions"),
    ("numbers", "bytes"),
}


def get_value_range(values: Tensor) -> ValueRange:
    low, high = (bound.float() for bound in values.aminmax())
    if values.dtype == torch.uint8:
        return "binary" if high == 1 else "bytes"
    return "fractions" if low >= 0 and high <= 1 else "numbers"


def requires_float64(values: Tensor) -> bool:
    """Return whether rounding to float32 loses a feature's variance, as for 1.7e9 +- 1."""
    if values.ndim != 2 or values.element_size() < 8:
        return False
    sample = values[:: len(values) // 256 + 1].double().numpy()
    errors = np.abs(sample - sample.astype(np.float32)).max(0)
    # The smallest nonzero gap is a vectorized lower bound on each feature's scale.
    gaps = np.diff(np.sort(sample, 0), axis=0)
    min_gaps = gaps.min(0, where=gaps > 0, initial=np.inf)
    return any(
        errors[feature] > _MAX_ROUNDING_ERROR * compute_center_and_scale(sample[:, feature])[1]
        for feature in np.flatnonzero(errors > _MAX_ROUNDING_ERROR * min_gaps)
    )


def validate_value_range(actual: ValueRange, spec: DataSpec, origin: str) -> None:
    if isinstance(spec.preprocessor, TablePreprocessor):
        raise ValueError(f"the model was trained on a table, but {origin} is not a table")
    expected = spec.preprocessor.values
    if spec.divides_bytes and (actual, expected) in _INCOMPATIBLE_RANGES:
        raise ValueError(
            f"{origin} contains {_RANGE_DESCRIPTIONS[actual]}, but the training data contained "
            f"{_RANGE_DESCRIPTIONS[str(expected)]}. This model divides only uint8 inputs by 255: "
            "cast the inputs to the training data's dtype, or pass both as floats from 0 to 1"
        )


def validate_values(values: Tensor, actual: ValueRange, spec: DataSpec, origin: str) -> None:
    """Raise if the dtype of `values`, whose range is `actual`, implies a different scale."""
    validate_value_range(actual, spec, origin)
    validate_mask(values, spec.value_range, origin)
    has_byte_features = values.ndim == 2 and spec.divides_bytes and spec.value_range == "bytes"
    if has_byte_features and actual == "fractions" and values.any() and is_integral(values):
        raise ValueError(
            f"{origin} contains only 0 and 1, and this checkpoint divided its uint8 training "
            "features by 255. If 1 is a raw value, cast the inputs to uint8; if it is already "
            "normalized, multiply them by 255 before the cast"
        )


def validate_mask(values: Tensor, expected: ValueRange | None, origin: str) -> None:
    """Raise for integer `values` above 1 if `expected` is "binary", which is not divided by 255."""
    if expected == "binary" and (maximum := float(values.max())) > 1 and is_integral(values):
        raise ValueError(
            f"{origin} contains values up to {maximum:g}, but the training images contained only "
            "0 and 1; pass masks with the values 0 and 1"
        )


def is_integral(values: Tensor) -> bool:
    return not (values.is_floating_point() and values.frac().any())


def hash_values(values: Tensor, dtype: torch.dtype, byte_scale: int = 1) -> Hashes:
    """Hash each row as `dtype`, converting with `uint8_value == float_value * byte_scale`.

    A row that uint8 cannot represent is hashed as float32.
    """
    if values.dtype == dtype:
        return hash_rows(values.numpy())
    chunks = values.split(max(1, _CHUNK_ELEMENTS // values[0].numel()))
    return np.concatenate([_hash_chunk(chunk, dtype, byte_scale) for chunk in chunks])


def _hash_chunk(values: Tensor, dtype: torch.dtype, byte_scale: int) -> Hashes:
    if dtype != torch.uint8:
        floats = values.to(dtype)
        return hash_rows((floats / byte_scale if values.dtype == torch.uint8 else floats).numpy())
    floats = values.float()
    quantized = (floats * byte_scale).round().clamp(0, 255).byte()
    is_exact = (quantized / byte_scale == floats).flatten(1).all(1)
    return np.where(is_exact.numpy(), hash_rows(quantized.numpy()), hash_rows(floats.numpy()))
