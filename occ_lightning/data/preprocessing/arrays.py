"""Converts, validates and encodes inputs that are stored as one dense array."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occ_lightning.data.hashing import Hashes
from occ_lightning.data.preprocessing import handwriting
from occ_lightning.data.preprocessing.array_values import (
    get_value_range,
    hash_values,
    requires_float64,
    validate_values,
)
from occ_lightning.data.preprocessing.scaling import compute_center_and_scale, sample_rows
from occ_lightning.data.spec import (
    ArrayPreprocessor,
    DataSpec,
    ImagePreprocessor,
    Preprocessor,
    ValueRange,
)

_OUTLIER_THRESHOLD = 100  # distance from a feature's median, in units of its scale


@dataclass(frozen=True, eq=False)
class ArrayInputs:
    """The `Inputs` of an array.

    Attributes:
        values: A tensor of shape (rows, features) or (rows, channels, height, width).
        origin: The name of the source, for error messages.
        image_defaults: The preprocessor fields that the reader determined from the file format.
    """

    values: Tensor
    origin: str
    image_defaults: ImagePreprocessor = field(default_factory=ImagePreprocessor)
    _hash_cache: dict[tuple[torch.dtype, int], Hashes] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def hashes(self) -> Hashes:
        return self.get_checksums(self._float_dtype)

    def get_hashes(self, dtype: torch.dtype, byte_scale: int = 1) -> Hashes:
        is_scaled = (dtype == torch.uint8) != (self.values.dtype == torch.uint8)
        key = dtype, byte_scale if is_scaled else 1
        if key not in self._hash_cache:
            self._hash_cache[key] = hash_values(self.values, *key)
        return self._hash_cache[key]

    def list_hash_variants(self) -> list[Hashes]:
        """Return the row hashes for every dtype and byte scale that a checkpoint may have used."""
        float_dtypes = [torch.float32, torch.float64] if self.values.ndim == 2 else [torch.float32]
        for dtype, byte_scale in product([torch.uint8, *float_dtypes], (1, 255)):
            self.get_hashes(dtype, byte_scale)
        return list(self._hash_cache.values())

    def get_checksums(self, float_dtype: torch.dtype) -> Hashes:
        """Hash uint8 values as uint8 and other dtypes as `float_dtype`, as fingerprints require."""
        return self.get_hashes(torch.uint8 if self.values.dtype == torch.uint8 else float_dtype)

    @cached_property
    def value_range(self) -> ValueRange:
        if self._float_dtype == torch.float64:
            return "float64"
        is_binary_features = self._actual_range == "binary" and self.values.ndim == 2
        return "bytes" if is_binary_features else self._actual_range

    @cached_property
    def _actual_range(self) -> ValueRange:
        return get_value_range(self.values)

    @cached_property
    def _float_dtype(self) -> torch.dtype:
        return torch.float64 if requires_float64(self.values) else torch.float32

    def iter_feature_columns(self) -> Iterable[NDArray[Any]]:
        return self.values.numpy().T if self.values.ndim == 2 else ()

    def fit_preprocessor(self, rows: Tensor) -> tuple[tuple[int, ...], Preprocessor]:
        shape, value_range = tuple(self.values.shape[1:]), self.value_range
        if len(shape) == 1:
            dtype = np.float64 if value_range == "float64" else np.float32
            clip = {} if value_range == "bytes" else _compute_clip_bounds(self.values, rows, dtype)
            return shape, ArrayPreprocessor(value_range, clip=clip)
        sample = self.values[rows[:: len(rows) // 500 + 1]].numpy()
        style = self.image_defaults.handwriting or handwriting.detect_style(sample)
        return shape, replace(self.image_defaults, values=value_range, handwriting=style)

    def create_encoder(self, spec: DataSpec, training: bool = False) -> ArrayEncoder:
        if self.values.shape[1:] != spec.input_shape:
            raise ValueError(
                f"{self.origin} has inputs of shape {tuple(self.values.shape[1:])}, "
                f"but the training data has {spec.input_shape}"
            )
        validate_values(self.values, self._actual_range, spec, self.origin)
        return ArrayEncoder(self, spec)


@dataclass(frozen=True)
class ArrayEncoder:
    inputs: ArrayInputs
    spec: DataSpec

    def __call__(self, rows: Tensor) -> Tensor:
        return encode_batch(self.inputs.values.index_select(0, rows), self.spec)

    @property
    def hashes(self) -> Hashes:
        """Row hashes in `spec.storage_dtype`, so that a copy in another dtype still matches."""
        return self.inputs.get_hashes(
            self.spec.storage_dtype, 255 if self.spec.divides_bytes else 1
        )

    @property
    def checksums(self) -> Hashes:
        return self.inputs.get_checksums(self.spec.float_dtype)


def to_array(values: Any) -> NDArray[Any]:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        is_low_precision = values.is_floating_point() and values.element_size() < 4
        values = (values.float() if is_low_precision else values).numpy()
    return np.asarray(values)


def to_batch(values: Any, origin: str) -> Tensor:
    """Convert `values` to a tensor of shape (rows, features) or (rows, channels, height, width).

    The dtype is uint8 or float32. Features that float32 may round are int64 or float64 instead,
    because the model's spec determines whether that rounding is acceptable.
    """
    array = to_array(values)
    casting: Any = "same_kind" if array.dtype.kind in "cmM" else "unsafe"  # no complex or datetime
    try:
        with np.errstate(over="ignore"):
            array = array.astype(_select_dtype(array), casting=casting, copy=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"the inputs of {origin} must be real numbers: {error}") from error
    if not 2 <= array.ndim <= 4 or not array.size:
        raise ValueError(
            f"Expected {origin} to be a non-empty array of rows of features or images, with 2 to 4 "
            f"dimensions, got shape {array.shape}"
        )
    if array.ndim == 3:
        array = array[:, None]
    elif array.ndim == 4 and array.shape[3] <= 4 < array.shape[1]:
        array = array.transpose(0, 3, 1, 2)
    batch = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    if batch.is_floating_point() and not torch.stack(batch.aminmax()).float().isfinite().all():
        raise ValueError(
            f"the inputs of {origin} contain NaN, infinity or values outside the float32 range"
        )
    return batch


def encode_batch(batch: Tensor, spec: DataSpec) -> Tensor:
    """Cast `batch` to the dtype of the data loaders, and clip its outliers."""
    if batch.dtype == torch.uint8 and (spec.divides_bytes or spec.value_range == "bytes"):
        return batch
    return clip_outliers(batch.to(spec.float_dtype), spec)


def clip_outliers(batch: Tensor, spec: DataSpec) -> Tensor:
    preprocessor = spec.preprocessor
    if not (isinstance(preprocessor, ArrayPreprocessor) and preprocessor.clip):
        return batch
    bounds = [preprocessor.clip.get(index, (-np.inf, np.inf)) for index in range(batch.shape[1])]
    low, high = torch.tensor(bounds, dtype=spec.float_dtype, device=batch.device).T
    return batch.clamp(low, high)


def _select_dtype(array: NDArray[Any]) -> Any:
    if array.dtype == np.uint8:
        return np.uint8
    if array.ndim != 2 or np.can_cast(array.dtype, np.float32):
        return np.float32
    return np.int64 if array.dtype == np.int64 else np.float64


def _compute_clip_bounds(
    values: Tensor, rows: Tensor, dtype: Any
) -> dict[int, tuple[float, float]]:
    """Return (low, high) for each feature that has outliers: three times its inliers' range."""
    array, indices = values.numpy(), rows.numpy()
    minima, maxima = array.min(0).astype(dtype), array.max(0).astype(dtype)
    sample = array[sample_rows(indices)].T.astype(dtype, order="C")
    bounds = {}
    for feature, column in enumerate(sample):
        center, scale = compute_center_and_scale(column)
        limit = _OUTLIER_THRESHOLD * scale
        if scale and max(maxima[feature] - center, center - minima[feature]) > limit:
            column = array[indices, feature].astype(dtype)
            if len(inliers := column[np.abs(column - center) <= limit]) >= 0.95 * len(column):
                margin = np.ptp(inliers)  # keeps clipped outliers distinguishable from inliers
                bounds[feature] = float(inliers.min() - margin), float(inliers.max() + margin)
    return bounds
