"""Encoding of table columns as network inputs: scaled numbers and one-hot categories."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occ_lightning import names
from occ_lightning.data.dataset import Encoder
from occ_lightning.data.hashing import Hashes, hash_columns, hash_texts
from occ_lightning.data.preprocessing.arrays import ArrayInputs, to_batch
from occ_lightning.data.preprocessing.scaling import compute_center_and_scale, sample_rows
from occ_lightning.data.spec import DataSpec, TableColumns, TablePreprocessor
from occ_lightning.tables import TextColumn, cells
from occ_lightning.tables.categories import (
    find_category_indices,
    get_category_key,
    normalize_category,
)

MAX_CATEGORIES = 1000
MIN_CATEGORY_COUNT = 2  # a category that occurs once could only be memorized
_MAX_SCALED_VALUE = 1e4  # keeps an outlier finite in any precision
MAX_INPUT_MAGNITUDE = 10  # asinh(_MAX_SCALED_VALUE), rounded up


@dataclass(frozen=True, eq=False)
class TableInputs:
    """The numeric and text feature columns of a table. Implements `Inputs`."""

    numbers: dict[str, NDArray[Any]]
    texts: dict[str, TextColumn]
    row_count: int
    origin: str
    columns: TableColumns
    dropped: dict[str, str] = field(default_factory=dict)
    durations: list[str] = field(default_factory=list)  # keys of `numbers` whose unit is seconds
    is_legacy: bool = False  # see `DataSpec.data_version`
    _encoders: list[TableEncoder] = field(default_factory=list)  # a cache of the latest encoder

    def __len__(self) -> int:
        return self.row_count

    @cached_property
    def hashes(self) -> Hashes:
        """A hash of each row's values, independent of their spelling in the file."""
        # Adding 0.0 normalizes -0.0, and `fmin` maps every NaN bit pattern to infinity.
        numbers = (
            np.fmin(np.add(values, 0.0, dtype=np.float64), np.inf)
            for values in self.numbers.values()
        )
        get_key = normalize_category if self.is_legacy else get_category_key
        texts = (
            hash_texts(list(map(get_key, values)))[codes] for values, codes in self.texts.values()
        )
        return hash_columns(chain(numbers, texts), self.row_count)

    def iter_feature_columns(self) -> list[NDArray[Any]]:
        return [*self.numbers.values(), *(texts.codes for texts in self.texts.values())]

    def fit_preprocessor(self, rows: Tensor) -> tuple[tuple[int, ...], TablePreprocessor]:
        indices, scalings = rows.numpy(), {}
        sample = sample_rows(indices)
        for name, values in self.numbers.items():
            center, scale = compute_center_and_scale(values, indices, sample)
            has_nan = values.dtype.kind == "f" and np.isnan(values).any()
            has_flag = has_nan and 0 < np.isnan(values)[indices].sum() < len(indices)
            # An infinite `scale` encodes every value as 0 if the column is constant in training.
            scalings[name] = center, scale or np.inf, bool(has_flag)
        categories = {name: _fit_categories(texts, indices) for name, texts in self.texts.items()}
        has_variation = any(scale < np.inf or has_flag for _, scale, has_flag in scalings.values())
        if not (
            has_variation or any(len(category_names) > 1 for category_names in categories.values())
        ):
            message = f"{self.origin} has no usable feature column besides its label and id."
            if self.dropped:
                reasons = [f"{name} ({reason})" for name, reason in self.dropped.items()]
                message += (
                    f" Dropped: {names.format_list(reasons)}. For free text, save each "
                    "row's embedding in an .npz file, as x_train and y_train. To keep a column, "
                    "add it to `text_columns` or `number_columns`"
                )
            raise ValueError(message)
        preprocessor = TablePreprocessor(
            self.columns,
            scalings,
            categories,
            dropped=self.dropped,
            durations=self.durations,
        )
        return (preprocessor.width,), preprocessor

    def create_encoder(self, spec: DataSpec, training: bool = False) -> Encoder:
        if not isinstance(spec.preprocessor, TablePreprocessor):  # the model was trained on arrays
            values = to_batch(np.stack(list(self.numbers.values()), axis=1), self.origin)
            return ArrayInputs(values, self.origin).create_encoder(spec)
        if not (self._encoders and self._encoders[0].preprocessor is spec.preprocessor):
            self._encoders[:] = [TableEncoder(self, spec.preprocessor)]
        return self._encoders[0]

    @cached_property
    def is_empty(self) -> NDArray[np.bool_]:
        """A mask of the rows that have no value in any column."""
        return reduce(np.logical_and, (is_empty for _, is_empty in self.iter_empty_masks()))

    def iter_empty_masks(self) -> Iterator[tuple[str, NDArray[np.bool_]]]:
        """Yield each column's name and a mask of its missing values."""
        for name, column in self.numbers.items():
            yield name, np.isnan(column)
        for name, texts in self.texts.items():
            yield name, texts.map_values(cells.is_missing_text)


class TableEncoder:
    """Encodes one batch at a time, so that the full one-hot matrix is never materialized."""

    def __init__(self, table: TableInputs, preprocessor: TablePreprocessor) -> None:
        self.table, self.preprocessor, self._width = table, preprocessor, preprocessor.width
        # The input index of each value, by column. Unknown values map to an extra, discarded input.
        self.category_inputs: dict[str, NDArray[np.intp]] = {}
        offset = self._width - sum(map(len, preprocessor.categories.values()))
        for name, category_names in preprocessor.categories.items():
            indices = find_category_indices(table.texts[name].values, category_names)
            inputs = [self._width if index is None else offset + index for index in indices]
            self.category_inputs[name] = np.array(inputs)
            offset += len(category_names)

    def __call__(self, rows: Tensor) -> Tensor:
        indices, numbers = rows.numpy(), self._scaled_numbers
        batch = np.zeros((len(indices), self._width + 1), np.float32)
        batch[:, : numbers.shape[1]] = numbers[indices]
        for name, inputs in self.category_inputs.items():
            batch[np.arange(len(indices)), inputs[self.table.texts[name].codes[indices]]] = 1
        return torch.from_numpy(batch[:, :-1].copy())

    @property
    def hashes(self) -> Hashes:
        return self.table.hashes

    checksums = hashes

    def find_mostly_unseen_columns(self) -> list[str]:
        """Return the text columns in which most non-empty cells have an unseen category."""
        column_names = []
        for name, inputs in self.category_inputs.items():
            texts = self.table.texts[name]
            filled_codes = texts.codes[~texts.map_values(cells.is_missing_text)]
            unseen_count = np.count_nonzero(inputs[filled_codes] == self._width)
            if self.preprocessor.categories[name] and 2 * unseen_count > len(filled_codes):
                column_names.append(name)
        return column_names

    @cached_property
    def _scaled_numbers(self) -> NDArray[np.float32]:
        """The scaled numeric columns, followed by their missing-value indicators."""
        scalings = self.preprocessor.numbers
        flagged_names = [name for name, (_, _, has_flag) in scalings.items() if has_flag]
        inputs = torch.empty(
            len(scalings) + len(flagged_names), len(self.table), dtype=torch.float32
        )
        for row, (name, (center, scale, _)) in zip(inputs, scalings.items(), strict=False):
            values = torch.from_numpy(self.table.numbers[name].astype(np.float64))
            row.copy_(scale_numbers(values, center, scale, self.preprocessor.compresses))
        for row, name in zip(inputs.numpy()[len(scalings) :], flagged_names, strict=True):
            row[:] = np.isnan(self.table.numbers[name])
        return inputs.T.contiguous().numpy()


def scale_numbers(
    values: Tensor, center: Tensor | float, scale: Tensor | float, compresses: bool
) -> Tensor:
    """Standardize float64 `values` to float32, mapping NaN to 0. `compresses` applies asinh."""
    scaled = ((values - center) / scale).float().clamp(-_MAX_SCALED_VALUE, _MAX_SCALED_VALUE)
    scaled = scaled.masked_fill(scaled.isnan(), 0)
    return scaled.asinh() if compresses else scaled


def select_frequent_categories(counts: Counter[str]) -> list[str]:
    """Return up to `MAX_CATEGORIES` of the most frequent categories, sorted by name."""
    ranked = sorted((-count, name) for name, count in counts.items() if count >= MIN_CATEGORY_COUNT)
    return sorted(name for _, name in ranked[:MAX_CATEGORIES])


def _fit_categories(texts: TextColumn, rows: NDArray[Any]) -> list[str]:
    counts: Counter[str] = Counter()
    for value, count in zip(texts.values, np.bincount(texts.codes[rows]).tolist(), strict=False):
        counts[normalize_category(value)] += count
    return select_frequent_categories(counts)
