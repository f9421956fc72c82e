"""Parses and validates labels, and maps them to class indices."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occ_lightning import names
from occ_lightning.tables import TextColumn, cells, factorize_texts
from occ_lightning.tables.categories import get_identifier_key

_MAX_FRACTIONAL_CLASSES = 20  # allows scales such as ratings in steps of 0.5
_SAVETXT_NUMBER = re.compile(r"-?\d\.\d{18}e[-+]\d\d")


@dataclass(frozen=True)
class Labels:
    """The labels of a split, dictionary-encoded.

    Attributes:
        values: The distinct labels, in the default class order.
        codes: Each row's index into `values`.
        origin: The name of the source, for error messages.
        is_ordered: Whether the order of `values` is ordinal rather than only alphabetical.
        is_categorical: Whether every value is declared to be a class, which disables the checks
            for missing and continuous labels.
        declared_order: The categories of an ordered Categorical, including unused ones.
    """

    values: Sequence[str]
    codes: NDArray[np.intp]
    origin: str
    is_ordered: bool = False
    is_categorical: bool = False
    declared_order: Sequence[str] = ()

    @classmethod
    def from_texts(cls, texts: TextColumn, origin: str, is_categorical: bool = False) -> Labels:
        """Create labels with sorted `values`. Numeric labels are sorted numerically."""
        values, codes = texts
        if all(map(_SAVETXT_NUMBER.fullmatch, values)):
            values = [repr(float(value)).removesuffix(".0") for value in values]
        sorted_values = names.sort_labels(list(dict.fromkeys(values)))
        indices = np.array(names.find_label_indices(values, sorted_values))
        return cls(sorted_values, indices[codes], origin, names.are_numbers(values), is_categorical)

    @classmethod
    def from_array(cls, labels: NDArray[Any], row_count: int, origin: str) -> Labels:
        if labels.shape not in ((row_count,), (row_count, 1)) or not row_count:
            raise ValueError(
                f"{origin} has {row_count:,} inputs, but labels of shape {labels.shape}; "
                "pass one label for each input"
            )
        if labels.dtype.kind in "US":  # deduplicate first: pandas allocates an object per string
            distinct_labels, codes = np.unique(labels.ravel(), return_inverse=True)
            values, indices = factorize_texts(distinct_labels.astype(object))
            texts = TextColumn(values, indices[codes])
        else:
            texts = factorize_texts(labels.ravel())
        if "" in texts.values:
            row = texts.find_first_row("")
            raise ValueError(f"{origin} has a missing label, at index {row}; remove that row")
        return cls.from_texts(texts, origin)

    def apply_order(self, order: Sequence[str]) -> Labels:
        """Sort `values` by `order`, which must contain every value. An empty `order` is ignored."""
        if not order:
            return self
        values = sort_by_order(self.values, order)
        codes = np.array(names.find_label_indices(self.values, values))[self.codes]
        return replace(self, values=values, codes=codes, is_ordered=True, declared_order=order)

    def find_class_indices(self, class_names: Sequence[str]) -> list[int | None]:
        """Return each label's index in `class_names`, or None for a label with no match."""
        indices = names.find_label_indices(self.values, class_names)
        # Lines of UCI test files end in a dot. Checkpoint format 1 stored bytes labels as repr().
        for convert in (lambda label: label.removesuffix(".")), (lambda label: f"b{label!r}"):
            if None in indices:
                fallbacks = names.find_label_indices(list(map(convert, self.values)), class_names)
                indices = [
                    fallback if index is None else index
                    for index, fallback in zip(indices, fallbacks, strict=True)
                ]
        return indices

    def encode_targets(self, class_names: Sequence[str], classes_origin: str) -> Tensor:
        """Return each row's class index. `classes_origin` identifies `class_names` in errors."""
        indices = self.find_class_indices(class_names)
        if None in indices:
            label = self.values[indices.index(None)]
            message = f"{self.origin} has the label {label}, which is missing from {classes_origin}"
            if matches := get_close_matches(label, class_names, 1):
                message += f"; if it means {matches[0]}, rename it, or else remove its rows"
            raise ValueError(message)
        return torch.from_numpy(np.array(indices, np.int64)[self.codes])

    def resolve_class_names(self, classes: Sequence[str] | None) -> tuple[str, ...]:
        """Return `classes` with the spelling of `values`, or `values` if `classes` is None."""
        if len(self.values) < 2:
            raise ValueError(
                f"every row of {self.origin} has the label {self.values[0]}; "
                "a classifier requires at least 2 classes"
            )
        if classes is None:
            return tuple(self.values)
        indices = names.find_label_indices(self.values, classes)
        label_by_index = dict(zip(indices, self.values, strict=True))
        if len(label_by_index) < len(self.values) and None not in label_by_index:
            self._validate_spellings()
        return tuple(label_by_index.get(index, name) for index, name in enumerate(classes))

    def validate_classes(self, rejects_singletons: bool) -> None:
        """Raise if the labels appear to be typos, missing values or a continuous variable.

        With `rejects_singletons`, also raise if most rows have a label that occurs only once.
        """
        self._validate_spellings()
        if self.is_categorical:
            return
        self._validate_no_missing_labels()
        singleton_count = (
            np.count_nonzero(np.bincount(self.codes) == 1) if rejects_singletons else 0
        )
        is_continuous = (
            len(self.values) > _MAX_FRACTIONAL_CLASSES
            and names.are_numbers(self.values)
            and not all(float(value).is_integer() for value in self.values)
        )
        if is_continuous or singleton_count > max(10, len(self.codes) / 2):
            raise ValueError(
                f"the label of {self.origin} has {len(self.values):,} distinct values in "
                f"{len(self.codes):,} rows ({names.format_list(self.values, 3)}), so it is not "
                "categorical. Set `label` to another column, or bin the values into ranges. "
                "If they are classes, list them in `classes` or add the label column to "
                "`text_columns`"
            )

    def _validate_no_missing_labels(self) -> None:
        missing = cells.MISSING_TEXT_MARKERS.intersection(self.values)
        # "?" is a valid class if every label is a single character.
        if "?" in self.values and max(map(len, self.values)) > 1:
            missing |= {"?"}
        label_type = "words"
        if names.are_numbers(label for label in self.values if not cells.is_empty(label)):
            markers = frozenset(filter(cells.is_empty, self.values))
            if len(self.values) - len(markers) > 1:
                missing, label_type = markers, "numbers"
        if missing:
            raise ValueError(
                f"{self.origin} has the label {min(missing)!r} among {label_type}, which denotes a "
                "missing label; remove those rows. If it is a class, list the classes in `classes` "
                "or add the label column to `text_columns`"
            )

    def _validate_spellings(self) -> None:
        label_by_key: dict[str, str] = {}
        for label in self.values:
            if (first_label := label_by_key.setdefault(get_identifier_key(label), label)) != label:
                raise ValueError(
                    f"{self.origin} has the labels {first_label!r} and {label!r}; spell them "
                    "identically, or list both in `classes` if they are different classes"
                )


def list_unseen_classes(class_names: Sequence[str], codebook_classes: Sequence[str]) -> list[str]:
    matched_indices = (
        set(names.find_label_indices(class_names, codebook_classes)) if codebook_classes else ()
    )
    return [name for index, name in enumerate(codebook_classes) if index not in matched_indices]


def sort_by_order(labels: Sequence[str], order: Sequence[str]) -> list[str]:
    indices = dict(zip(labels, names.find_label_indices(labels, order), strict=True))
    return sorted(labels, key=lambda label: indices[label] or 0)
