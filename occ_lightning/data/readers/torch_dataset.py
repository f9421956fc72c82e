"""Reads a map-style torch Dataset, whose transforms may be random."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from numpy.typing import NDArray
from torch import Tensor

from occ_lightning.data.hashing import Hashes
from occ_lightning.data.labels import Labels
from occ_lightning.data.preprocessing.array_values import requires_float64
from occ_lightning.data.preprocessing.arrays import (
    ArrayEncoder,
    ArrayInputs,
    encode_batch,
    to_array,
    to_batch,
)
from occ_lightning.data.raw import RawSplit
from occ_lightning.data.spec import ArrayPreprocessor, DataSpec, Preprocessor

_SCAN_BATCH_SIZE = 256
_MAX_CACHED_FEATURE_COUNT = 64  # wider rows rarely repeat by chance


def read_dataset(
    dataset: Any, origin: str, unaugmented: Any = None, is_legacy: bool = False
) -> RawSplit:
    """Scan every item of `dataset`, and of `unaugmented`, for its label and its hash."""
    scan = unaugmented_scan = _DatasetScan.from_dataset(dataset, origin, is_legacy)
    if unaugmented is not None:
        unaugmented_scan = _DatasetScan.from_dataset(unaugmented, "unaugmented", is_legacy)
        if not np.array_equal(unaugmented_scan.labels, scan.labels):
            raise ValueError(
                f"the labels of `unaugmented` ({len(unaugmented):,} rows) differ from those of "
                f"`{origin}` ({len(dataset):,} rows); pass the same rows in the same order"
            )
    labels = Labels.from_array(scan.labels, len(dataset), origin)
    return RawSplit(DatasetInputs(scan, unaugmented_scan), labels)


@dataclass(frozen=True, eq=False)
class _DatasetScan:
    """The result of one pass over a Dataset.

    Attributes:
        features: All inputs, if they have at most `_MAX_CACHED_FEATURE_COUNT` features.
        extreme_rows: The two rows that contain the minimum and the maximum value.
        draws: `hashes`, then the first batch's hashes under other seeds. They identify the
            random transforms.
        is_random: Whether the inputs differ between seeds or between reads.
        follows_seed: Whether the global seeds determine the inputs. False if the Dataset has a
            private generator.
    """

    dataset: Any
    origin: str
    labels: NDArray[Any]
    hashes: Hashes
    features: NDArray[Any] | None
    extreme_rows: Tensor
    requires_float64: bool
    draws: Hashes
    is_random: bool
    follows_seed: bool

    @classmethod
    def from_dataset(cls, dataset: Any, origin: str, is_legacy: bool) -> _DatasetScan:
        """Scan `dataset`. With `is_legacy`, round the features to float32.

        Data version 2 rounded before splitting, and a stored study recomputes its split.
        """
        if not len(dataset):
            raise ValueError(f"Expected `{origin}` to have at least one row, got length 0")
        labels, features = [], []
        hashes: list[Hashes] = []
        for inputs, batch_labels in _iter_batches(dataset, origin):
            batch = inputs.values
            if not hashes:
                is_float64, extreme_rows = requires_float64(batch), batch[:1]
            _validate_shapes({tuple(batch.shape[1:]), tuple(extreme_rows.shape[1:])}, origin)
            labels += [to_array(label).tolist() for label in batch_labels]
            hashes.append(inputs.get_checksums(torch.float32))
            extreme_rows = _select_extreme_rows(
                torch.cat([extreme_rows, _select_extreme_rows(batch)])
            )
            if batch.ndim == 2 and batch.shape[1] <= _MAX_CACHED_FEATURE_COUNT:
                features.append((batch.float() if is_legacy else batch).numpy())
        probe_rows = range(len(hashes[0]))
        reseeded_inputs, _ = _read_batch(
            dataset, origin, probe_rows, (row + 1 for row in probe_rows)
        )
        repeated_inputs, _ = _read_batch(dataset, origin, probe_rows, [0] * len(probe_rows))
        reseeded_hashes = reseeded_inputs.get_checksums(torch.float32)
        return cls(
            dataset,
            origin,
            labels=np.array(labels, object if isinstance(labels[0], str) else None),
            hashes=np.concatenate(hashes),
            features=np.concatenate(features) if features else None,
            extreme_rows=extreme_rows,
            requires_float64=is_float64 and not is_legacy,
            draws=np.concatenate([*hashes, reseeded_hashes]),
            is_random=not np.array_equal(reseeded_hashes, hashes[0]),
            follows_seed=np.array_equal(repeated_inputs.get_checksums(torch.float32), hashes[0]),
        )


@dataclass(frozen=True)
class DatasetInputs:
    """The `Inputs` of a Dataset. Training reads `augmented`; evaluation reads `unaugmented`."""

    augmented: _DatasetScan
    unaugmented: _DatasetScan

    def __len__(self) -> int:
        return len(self.unaugmented.hashes)

    @cached_property
    def hashes(self) -> Hashes:
        if not self.unaugmented.requires_float64:
            return self.unaugmented.hashes
        batches = _iter_batches(self.unaugmented.dataset, self.unaugmented.origin)
        return np.concatenate([inputs.get_hashes(torch.float64) for inputs, _ in batches])

    def iter_feature_columns(self) -> Iterable[NDArray[Any]]:
        return () if self.unaugmented.features is None else self.unaugmented.features.T

    def fit_preprocessor(self, rows: Tensor) -> tuple[tuple[int, ...], Preprocessor]:
        inputs = ArrayInputs(self.unaugmented.extreme_rows, self.unaugmented.origin)
        # Random transforms can exceed the scanned range, so record it only for uint8 inputs.
        value_range = inputs.value_range if inputs.values.dtype == torch.uint8 else None
        preprocessor = ArrayPreprocessor(
            "float64" if self.unaugmented.requires_float64 else value_range
        )
        return tuple(inputs.values.shape[1:]), preprocessor

    def create_encoder(self, spec: DataSpec, training: bool = False) -> DatasetEncoder:
        scan = self.augmented if training else self.unaugmented
        ArrayInputs(scan.extreme_rows, scan.origin).create_encoder(spec)  # validates shape, dtype
        return DatasetEncoder(scan, self.unaugmented, spec, training)


@dataclass(frozen=True)
class DatasetEncoder:
    """Reads each batch from the Dataset. Transforms are deterministic unless `training` is true."""

    scan: _DatasetScan
    unaugmented: _DatasetScan
    spec: DataSpec
    training: bool = False
    _input_cache: dict[int, Any] = field(default_factory=dict)

    def __call__(self, rows: Tensor) -> Tensor:
        dataset = self.scan.dataset
        indices = rows.tolist() or [0]  # an empty batch takes its shape from row 0
        if self.training:
            inputs = [dataset[row][0] for row in indices]
        elif self.scan.follows_seed:
            inputs = [item[0] for item in _read_seeded_items(dataset, indices, seeds=indices)]
        else:
            self._input_cache.update(
                {row: dataset[row][0] for row in indices if row not in self._input_cache}
            )
            inputs = [self._input_cache[row] for row in indices]
        return encode_batch(_stack_inputs(inputs, self.scan.origin)[: len(rows)], self.spec)

    @cached_property
    def hashes(self) -> Hashes:
        """Row hashes in `spec.storage_dtype`. A Dataset with a different dtype is rescanned."""
        scan = self.unaugmented
        scanned_dtype = torch.uint8 if scan.extreme_rows.dtype == torch.uint8 else torch.float32
        if self.spec.storage_dtype == scanned_dtype:
            return scan.hashes
        batches = _iter_batches(scan.dataset, scan.origin)
        return np.concatenate([ArrayEncoder(inputs, self.spec).hashes for inputs, _ in batches])

    @property
    def checksums(self) -> Hashes:
        """Row checksums. Zeros for random transforms, whose output depends on library versions."""
        if self.unaugmented.is_random:
            return np.zeros_like(self.unaugmented.hashes)
        return self.hashes if self.spec.value_range == "float64" else self.unaugmented.hashes


def _iter_batches(dataset: Any, origin: str) -> Iterator[tuple[ArrayInputs, list[Any]]]:
    """Yield (inputs, labels), with seed 0 for every item so that duplicates stay equal."""
    for start in range(0, len(dataset), _SCAN_BATCH_SIZE):
        rows = range(start, min(start + _SCAN_BATCH_SIZE, len(dataset)))
        yield _read_batch(dataset, origin, rows, seeds=[0] * len(rows))


def _read_batch(
    dataset: Any, origin: str, rows: Iterable[int], seeds: Iterable[int]
) -> tuple[ArrayInputs, list[Any]]:
    items = _read_seeded_items(dataset, rows, seeds)
    batch = _stack_inputs([item[0] for item in items], origin)
    return ArrayInputs(batch, origin), [item[1] for item in items]


def _select_extreme_rows(batch: Tensor) -> Tensor:
    values = batch.flatten(1)
    return batch[[int(values.amin(1).argmin()), int(values.amax(1).argmax())]]


def _read_seeded_items(dataset: Any, rows: Iterable[int], seeds: Iterable[int]) -> list[Any]:
    items = []
    with isolate_rng(include_cuda=False):
        for row, seed in zip(rows, seeds, strict=True):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            items.append(dataset[row])
    return items


def _stack_inputs(inputs: list[Any], origin: str) -> Tensor:
    arrays = [to_array(input) for input in inputs]
    _validate_shapes({array.shape for array in arrays}, origin)
    return to_batch(np.stack(arrays), origin)


def _validate_shapes(shapes: set[tuple[int, ...]], origin: str) -> None:
    if len(shapes) > 1:
        raise ValueError(
            f"Expected all inputs of `{origin}` to have one shape, got {sorted(shapes)[:3]}"
        )
