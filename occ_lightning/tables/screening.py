"""Detection of columns and rows that leak the label or are unusable as features."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occ_lightning.tables import cells
from occ_lightning.tables.table import Table

_ID_NAME = re.compile(
    r"(^|[\W_])(id|idx|nr)\W*$|^(row[\W_]?)?(index|key|serial|no\.?|#|names?|id)?$"
)
_ID_OR_MEASUREMENT_NAME = re.compile(r"(^|[\W_])(no|num|number|key|index)\W*$", re.IGNORECASE)
_KEY_SUFFIX = re.compile(r"([\W_](no|key)|(row|serial)[\W_]?(num|number|index))\W*$")
# Names that denote an index if the column counts from 0 or 1. "column 0" is an unnamed column.
_COUNTER_NAME = re.compile(
    r"(row|record|line|entry|obs|observation|sample|case|item|subject|patient|participant|"
    r"respondent|seq|sequence|[ins]|sl|sr|level_0|column 0|unnamed: [\d.]+|"
    r"\w*id|\.\.\.1|_c0|__index_level_0__)?"
    r"[\W_]*(no|num|number|index)?\W*"
)
_TOTAL_NAME = re.compile(r"((grand |sub)?totals?|sum|average|mean)\W*", re.IGNORECASE)
_MIN_ROWS = 20


def is_id_name(name: str) -> bool:
    """Return whether `name` denotes an id, as `Nr`, `customer_id` and `PassengerId` do."""
    return bool(_ID_NAME.search(name.lower()) or re.search(r"[a-z]I[dD]$", name))


def validate_row_index(
    origin: str, name: str, values: NDArray[Any], labels: NDArray[np.intp]
) -> None:
    """Raise if a sequential column predicts the label but `name` does not denote an index.

    Neither default is safe: it may be a measurement to keep, or an index that leaks the label.
    """
    minimum, maximum = np.nanmin(values), np.nanmax(values)
    is_counter = minimum in (0, 1) and _COUNTER_NAME.fullmatch(name.lower())
    has_index_name = is_counter or is_id_name(name) or _KEY_SUFFIX.search(name.lower())
    if not has_index_name and _are_labels_clustered(labels[np.argsort(values)]):
        raise ValueError(
            f"column {name!r} of {origin} counts from {minimum:.0f} to {maximum:.0f} in the "
            "order of the labels, so it may be a row index or a measurement. Add it to `ignore` if "
            "it is an index, or to `number_columns` if it is a measurement"
        )


def validate_no_total_row(table: Table) -> None:
    """Raise if the last row is a spreadsheet total of the other rows.

    Such a row has no text but a caption. Either its numbers are the column sums, or the caption
    is a term such as `Total` and a text column is blank.
    """
    last_row, columns = len(table) - 1, range(len(table.names))
    text_cells = {c: table.get_cell(c, last_row) for c in columns if not table.is_numeric(c)}
    caption_cells = {
        c: cell for c, cell in text_cells.items() if cell and not cells.is_number_like(cell)
    }
    if len(caption_cells) > 1:
        return
    is_named_total = any(
        _TOTAL_NAME.fullmatch(cell) and table.sample_values(c)[cell] <= 1
        for c, cell in caption_cells.items()
    )
    filled_columns = [c for c in columns if c not in caption_cells and table.get_cell(c, last_row)]
    are_sums = (_is_last_value_sum(table, c, is_named_total) for c in filled_columns)
    if is_named_total:
        has_blank_text = any(not cell and table.get_cell(c, 0) for c, cell in text_cells.items())
        is_total = has_blank_text or any(are_sums)
    else:  # Without a total caption, a single matching sum beside a caption may be a coincidence.
        is_total = len(filled_columns) > len(caption_cells) and all(are_sums)
    if is_total:
        problem = "the row appears to be a total of the rows above; remove it, or reorder the rows"
        table.raise_cell_error(min(caption_cells, default=0), last_row, problem)


def _is_last_value_sum(table: Table, column: int, is_named_total: bool) -> bool:
    try:
        values = table.read_numbers(column)
    except ValueError:  # a text column, or an invalid cell that is reported when it is read
        return False
    terms = values[:-1][~np.isnan(values[:-1])].astype(np.float64)
    # The sum of a zero-mean column can be close to one of its values by chance.
    min_term_count, min_ratio = (2, 1) if is_named_total else (3, 2)
    if np.count_nonzero(terms) < min_term_count:
        return False
    if abs(float(values[-1])) <= min_ratio * np.abs(terms).max():
        return False
    return bool(np.isclose(terms.sum(), values[-1], rtol=1e-3, atol=0))


def is_row_index(
    name: str,
    values: NDArray[Any],
    labels: NDArray[np.intp],
    is_only_feature: bool,
    is_legacy: bool,
) -> bool:
    """Return whether `values` are row indices, which leak the label of a sorted table.

    A measurement can also be sequential. A column without an id name must therefore be mostly
    monotonic, and either start at 0 or 1 or follow the order of `labels`.
    """
    head = values[:256]
    head = head[~np.isnan(head)]
    has_index_name = is_id_name(name) or (
        bool(_ID_OR_MEASUREMENT_NAME.search(name)) and (np.diff(head) > 0).all()
    )
    if (head % 1).any() or not (has_index_name or len(np.unique(head)) > 0.9 * len(head)):
        return False
    filled_rows = np.flatnonzero(~np.isnan(values))
    numbers = values[filled_rows]
    if has_index_name:  # consecutive rows may share an id, such as one customer's rows
        numbers = numbers[np.diff(numbers, prepend=np.nan) != 0]
    if len(numbers) < max(len(values) / 5, 5 if has_index_name else _MIN_ROWS):
        return False
    gaps = np.diff(np.sort(numbers))
    duplicate_count = np.count_nonzero(gaps == 0)
    if has_index_name:
        first_rows = filled_rows[np.unique(values[filled_rows], return_index=True)[1]]
        has_many_values = len(first_rows) >= max(len(values) / 5, _MIN_ROWS)
        return bool(duplicate_count <= len(gaps) / 20) or (
            has_many_values and _are_labels_clustered(labels[first_rows])
        )
    # An index has many unit steps and few duplicates. Random values of the same density would
    # contain more duplicates.
    unit_step_count = np.count_nonzero(gaps == gaps[gaps > 0].min())
    ascending_fraction = np.mean(np.diff(numbers) > 0)
    if (
        unit_step_count < _MIN_ROWS - 1
        or duplicate_count > unit_step_count / 10
        or 0.2 < ascending_fraction < 0.8
    ):
        return False
    first_number = numbers.min() if is_legacy else min(numbers[0], numbers[-1])
    is_row_counter = first_number in (0, 1) and not is_only_feature
    return is_row_counter or _are_labels_clustered(labels[filled_rows[np.argsort(numbers)]])


def get_unusable_text_reason(table: Table, column: int) -> str | None:
    """Return why a text column cannot be encoded as categories, or None if it can."""
    values, codes = table.read_texts(column)
    if len(values) <= _MIN_ROWS:
        return None
    sample = table.sample_values(column)

    def is_majority_match(predicate: Callable[[str], object]) -> bool:
        return 2 * sum(count for cell, count in sample.items() if predicate(cell)) > sample.total()

    filled_count = len(codes) - np.count_nonzero(table.get_blank_mask(column))
    if is_majority_match(cells.NUMBER_LIST.fullmatch):
        table.raise_list_error(column)
    is_free_text = is_majority_match(lambda cell: cell.count(" ") > 2)
    if is_free_text and len(values) > filled_count / 4:
        return "free text"
    if len(values) <= filled_count / 2:
        return None
    return (
        "dates, most of which differ"
        if is_majority_match(cells.DATE.fullmatch)
        else "text, most of whose values differ"
    )


def _are_labels_clustered(labels: NDArray[np.intp]) -> bool:
    """Return whether adjacent `labels` match at a rate over 3 standard errors above chance."""
    expected_rate = np.square(np.bincount(labels) / len(labels)).sum()
    standard_error = np.sqrt(expected_rate * (1 - expected_rate) / len(labels))
    return bool(np.mean(labels[1:] == labels[:-1]) > expected_rate + 3 * standard_error)
