"""The spec of format 1, and the splitting rules of formats 1 and 2.

A format 1 checkpoint and every study store only a seed and fingerprints, so their split and class
order are derived again on every read. These algorithms must therefore never change.
"""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occ_lightning import names
from occ_lightning.data.dataset import EncodedDataset
from occ_lightning.data.duplicates import Indices
from occ_lightning.data.labels import Labels, list_unseen_classes
from occ_lightning.data.preprocessing.arrays import ArrayEncoder
from occ_lightning.data.preprocessing.images import ImageEncoder
from occ_lightning.data.preprocessing.tabular import (
    TableEncoder,
    TableInputs,
    select_frequent_categories,
)
from occ_lightning.data.raw import Inputs, RawSplit
from occ_lightning.data.spec import (
    LEGACY_DATA_VERSION,
    ArrayPreprocessor,
    DataSpec,
    ImagePreprocessor,
    Preprocessor,
    TableColumns,
    TablePreprocessor,
)
from occ_lightning.data.splitting.rules import SplitRules
from occ_lightning.tables import TextColumn
from occ_lightning.tables.categories import normalize_category_case


class Format2Rules(SplitRules):
    data_version = LEGACY_DATA_VERSION
    matches_approximately = False

    def group_rows(self, split: RawSplit) -> Indices:
        return split.compute_row_groups()

    def list_classes(
        self,
        labels: Labels,
        classes: Sequence[str] | None,
        codebook_classes: Sequence[str],
        trained_order: Sequence[str],
    ) -> tuple[str, ...]:
        """Ignore `labels.declared_order`, and append the classes without rows."""
        class_names = labels.resolve_class_names(classes or names.sort_labels(labels.values))
        return (*class_names, *list_unseen_classes(class_names, codebook_classes))

    def are_classes_ordered(self, labels: Labels, class_names: Sequence[str]) -> bool:
        return names.are_numbers(labels.values)


_UINT16_RANGE = (0.0, 65536.0)


def migrate_spec(stored: Mapping[str, Any]) -> DataSpec:
    fields, columns = stored["preprocessing"], None
    if "columns" in fields:
        columns = TableColumns(
            fields["columns"], fields["has_header"], fields["label"], fields["id"]
        )
    preprocessor: Preprocessor
    if fields.get("kind") == "table" and columns:
        numbers = {
            name: (float(center), float(scale), bool(has_flag))
            for name, (center, scale, has_flag) in fields["numbers"].items()
        }
        preprocessor = TablePreprocessor(columns, numbers, fields["categories"], compresses=False)
    elif fields.get("kind") == "image":
        preprocessor = ImagePreprocessor(
            fields.get("values"), fields.get("handwriting"), _UINT16_RANGE, columns
        )
    else:
        preprocessor = ArrayPreprocessor(fields.get("values"), fields.get("features", []))
    return DataSpec(
        stored["input_shape"],
        stored["class_names"],
        preprocessor,
        stored.get("is_ordered", True),
        data_version=LEGACY_DATA_VERSION,
    )


class Format1Rules(Format2Rules):
    validates_inputs = False

    def hold_out_rows(
        self,
        targets: Tensor,
        groups: Indices,
        row_counts: dict[str, int],
        seed: int,
        exposures: NDArray[np.int8] | None,
    ) -> dict[str, Tensor]:
        remaining, held_out = np.arange(len(targets)), {}
        for name, row_count in row_counts.items():
            is_held_out = _sample_stratified(targets.numpy()[remaining], row_count, seed)
            held_out[name] = torch.from_numpy(remaining[is_held_out])
            remaining = remaining[~is_held_out]
        return held_out

    def fit_preprocessor(
        self, inputs: Inputs, indices: Tensor
    ) -> tuple[tuple[int, ...], Preprocessor]:
        """Fit the preprocessor again for a study, whose directory does not store it."""
        if isinstance(inputs, TableInputs):
            rows = indices.numpy()
            numbers = {name: _fit_scaling(values[rows]) for name, values in inputs.numbers.items()}
            categories = {name: _fit_categories(text, rows) for name, text in inputs.texts.items()}
            table = TablePreprocessor(inputs.columns, numbers, categories, compresses=False)
            return (table.width,), table
        input_shape, preprocessor = inputs.fit_preprocessor(indices)
        if isinstance(preprocessor, ImagePreprocessor):
            return input_shape, replace(preprocessor, pixel_range=_UINT16_RANGE)
        assert isinstance(preprocessor, ArrayPreprocessor)
        return input_shape, replace(preprocessor, clip={})

    def compute_fingerprint(self, dataset: EncodedDataset) -> str:
        digest, encoder, content = hashlib.sha256(), dataset.encoder, dataset.indices
        if isinstance(encoder, ArrayEncoder):
            content = dataset.inputs
        elif isinstance(encoder, ImageEncoder):
            digest.update(hashlib.sha256(encoder.checksums.data).digest())
        elif isinstance(encoder, TableEncoder):
            digest.update(_hash_table(encoder))
        digest.update(content.contiguous().numpy().data)
        digest.update(dataset.targets.numpy().astype("<i8", copy=False).data)
        return digest.hexdigest()


def _sample_stratified(targets: NDArray[Any], sample_size: int, seed: int) -> NDArray[np.bool_]:
    """Return a mask of `sample_size` rows that leaves at least one row of every class."""
    class_sizes, row_count = np.bincount(targets), len(targets)
    # If `min` reduces `sample_size`, the data has changed and fails the fingerprint check.
    sample_size = min(sample_size, row_count - int(np.count_nonzero(class_sizes)))
    permutation = np.random.RandomState(seed).permutation(row_count)
    rows_by_class = permutation[np.argsort(targets[permutation], kind="stable")]
    class_ends = np.cumsum(class_sizes)
    ranks = np.arange(row_count) - np.repeat(class_ends - class_sizes - 0.5, class_sizes)
    priority = ranks / class_sizes.repeat(class_sizes)
    priority[class_ends[class_sizes > 0] - 1] = np.inf
    is_sampled = np.zeros(row_count, np.bool_)
    is_sampled[rows_by_class[np.argsort(priority, kind="stable")[:sample_size]]] = True
    return is_sampled


def _fit_scaling(values: NDArray[Any]) -> tuple[float, float, bool]:
    present = values[~np.isnan(values)].astype(np.float64)
    has_flag = 0 < len(present) < len(values)
    if not len(present) or present.min() == present.max():
        return 0.0, np.inf, has_flag
    return float(present.mean()), float(present.std()), has_flag


def _fit_categories(texts: TextColumn, rows: NDArray[Any]) -> list[str]:
    values = (texts.values[code] for code in texts.codes[rows].tolist())
    return select_frequent_categories(
        Counter(normalize_category_case(value) for value in values if value)
    )


def _hash_table(encoder: TableEncoder) -> bytes:
    digest = hashlib.sha256()
    for column in encoder.table.numbers.values():
        digest.update(np.nan_to_num(column.astype("<f8"), copy=False, nan=np.inf).data)
    for name, inputs in encoder.category_inputs.items():
        digest.update(inputs.astype("<i4")[encoder.table.texts[name].codes].data)
    return digest.digest()
