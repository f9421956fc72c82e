"""Validation of the arguments that a codebook is created from."""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch
from numpy.typing import NDArray

from occ_lightning.codes.packed import Bits, compute_min_length
from occ_lightning.names import match_class_names, normalize_name
from occ_lightning.validation import validate_integer

MAX_CLASSES = 2**24
MAX_SQUARE_CLASSES = 10_000  # for matrices with about one column per class
MAX_ASSIGNED_CLASSES = 5_000  # assignment compares every class with every codeword
MAX_OUTPUTS = 1024  # for codes that take `num_outputs`


def validate_class_count(
    num_classes: SupportsIndex, maximum: int = MAX_CLASSES, purpose: str = "a codebook"
) -> int:
    """Return `num_classes` as an int from 2 to `maximum`. Error messages name the `purpose`."""
    if not isinstance(num_classes, SupportsIndex):
        raise TypeError(f"`num_classes` must be an integer, got {num_classes!r}")
    class_count = operator.index(num_classes)
    if class_count < 2:
        raise ValueError(f"Expected at least 2 classes for {purpose}, got {class_count}")
    if class_count > maximum:
        raise ValueError(f"Expected at most {maximum:,} classes for {purpose}, got {class_count:,}")
    return class_count


def validate_assignment_size(num_classes: int) -> None:
    validate_class_count(num_classes, MAX_ASSIGNED_CLASSES, "codeword assignment")


def validate_code_length(
    num_outputs: int | None, num_classes: int, maximum: float = math.inf
) -> int:
    """Return `num_outputs` if that many bits can distinguish `num_classes` classes."""
    minimum = compute_min_length(num_classes)
    if num_outputs is None or validate_integer("num_outputs", num_outputs, 0, maximum) < minimum:
        raise ValueError(
            f"{num_classes} classes require at least {minimum} outputs, but `num_outputs` is "
            f"{num_outputs}"
        )
    return int(num_outputs)


def validate_bit_matrix(matrix: Any) -> Bits:
    """Return `matrix` as a boolean (classes, outputs) array."""
    values = _to_numeric_matrix(matrix, "matrix", "(classes, outputs)")
    bits: Bits = values == 1
    if len(invalid_indices := np.argwhere(~bits & (values != 0))):
        row, column = invalid_indices[0]
        raise ValueError(
            f"Expected `matrix` to contain only 0s and 1s, got {values[row, column]:g} "
            f"for class {row}, output {column}"
        )
    validate_code_length(values.shape[1], len(values))
    return bits


def validate_real_matrix(
    matrix: Any, name: str, ignore_diagonal: bool = False
) -> NDArray[np.float64]:
    """Return the argument `name` as a finite float64 array with one row per class.

    With `ignore_diagonal`, return a copy whose diagonal is 0.
    """
    values = _to_numeric_matrix(matrix, name, "(classes, columns)")
    if not values.size:
        raise ValueError(f"Expected `{name}` to have at least one column, got shape {values.shape}")
    values = values.astype(np.float64, copy=ignore_diagonal)
    if ignore_diagonal:
        validate_assignment_size(len(values))
        np.fill_diagonal(values, 0)
    if len(invalid_indices := np.argwhere(~np.isfinite(values))):
        raise ValueError(
            f"Expected `{name}` to be finite, got NaN or infinity for class {invalid_indices[0, 0]}"
        )
    return values


def _to_numeric_matrix(matrix: Any, name: str, expected_shape: str) -> NDArray[Any]:
    if isinstance(matrix, torch.Tensor):
        matrix = matrix.detach().cpu()
        matrix = (matrix.double() if matrix.is_floating_point() else matrix).numpy()
    # Integer arrays keep their dtype: a large codebook takes eight times the memory in float64.
    is_integer = isinstance(matrix, np.ndarray) and matrix.dtype.kind in "biu"
    try:
        values = np.asarray(matrix, dtype=None if is_integer else np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Expected `{name}` to have numeric rows of equal length: {error}"
        ) from error
    if values.ndim != 2:
        raise ValueError(f"Expected `{name}` to have shape {expected_shape}, got {values.shape}")
    validate_class_count(len(values))
    return values


def align_to_classes(
    frame: Any, class_names: Sequence[str] | None, name: str, is_square: bool
) -> Any:
    """Reorder a DataFrame's rows, and with `is_square` its columns, to match `class_names`.

    Other types, and a DataFrame whose labels are only row numbers, are returned unchanged.
    """
    if not hasattr(frame, "iloc"):
        return frame
    axis_labels = []
    for axis in frame.axes[: 2 if is_square else 1]:
        labels = list(map(normalize_name, axis))
        if list(axis) != list(range(len(axis))) or set(labels) == set(class_names or ()):
            axis_labels.append(labels)
    if not axis_labels:
        return frame
    orders = [
        match_class_names(class_names or axis_labels[0], labels, "the codebook", f"`{name}`")
        for labels in axis_labels
    ]
    frame = frame.iloc[orders[0]]
    return frame.iloc[:, orders[-1]] if is_square else frame


def validate_names(
    names: Iterable[object] | None, expected_count: int, source: str
) -> tuple[str, ...] | None:
    """Return `names` as `expected_count` unique strings. Error messages name the `source`."""
    if names is None:
        return None
    if isinstance(names, str | set | frozenset):
        raise TypeError(
            f"Expected {source} to be an ordered sequence of names, got a {type(names).__name__}"
        )
    strings = tuple(map(str, names.tolist() if isinstance(names, torch.Tensor) else names))
    if len(strings) != expected_count:
        raise ValueError(f"Expected {source} to have {expected_count} names, got {len(strings)}")
    name, occurrence_count = Counter(strings).most_common(1)[0]
    if occurrence_count > 1:
        raise ValueError(
            f"Expected unique names in {source}, got {name!r} {occurrence_count} times"
        )
    return strings


def validate_distinct_rows(
    bits: Bits, class_names: Sequence[str] | None, row_description: str = "codeword"
) -> None:
    first_rows: dict[bytes, int] = {}
    for row, codeword in enumerate(np.packbits(bits, axis=1)):
        first_row = first_rows.setdefault(codeword.tobytes(), row)
        if first_row != row:
            labels = class_names or range(len(bits))
            raise ValueError(
                f"classes {labels[first_row]!r} and {labels[row]!r} have the same "
                f"{row_description}; each class must have a distinct row"
            )
