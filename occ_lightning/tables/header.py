"""Classification of a table's first rows as titles, a header or data."""

from collections.abc import Collection, Sequence
from pathlib import Path

from occ_lightning.names import normalize_case
from occ_lightning.tables import cells

Row = list[str]
Column = tuple[str, ...]

_MAX_TITLE_ROWS = 20
# In a column with at most `_MAX_RECURRING_CATEGORIES` categories, each category is expected to
# recur within `_MIN_ROWS_FOR_RECURRENCE` rows.
_MAX_RECURRING_CATEGORIES, _MIN_ROWS_FOR_RECURRENCE = 5, 20


def find_first_full_row(rows: list[Row], width: int, expected_names: set[str]) -> int:
    """Return the index of the first row after any titles, which have missing or empty cells."""
    max_filled_count = max(map(_count_filled_cells, rows))
    for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        filled_count, later_rows = _count_filled_cells(row), rows[index + 1 :]
        is_full_width = len(row) >= width and filled_count > 1
        if is_full_width and has_expected_names(row, later_rows, expected_names):
            return index
        if len(row) >= min(width, max_filled_count) and 2 * filled_count > max_filled_count:
            # Skip the first cell, which is empty in the header that `DataFrame.to_csv` writes.
            has_empty_cells = _count_filled_cells(row[1:]) < max_filled_count - 1
            if not (has_empty_cells and _starts_with_names(later_rows, max_filled_count)):
                return index
    return 0


def is_data_row(row: Row, width: int) -> bool:
    """Return whether a sparse `row` of a headerless table is data rather than a title."""
    return len(row) >= width and (_count_filled_cells(row[1:]) > 0 or cells.is_number_like(row[0]))


def has_expected_names(row: Row, later_rows: list[Row], expected_names: set[str]) -> bool:
    """Return whether `row` contains `expected_names` that do not recur in `later_rows`."""
    matched_names = {
        normalize_case(cell)
        for column, cell in enumerate(row)
        if normalize_case(cell) in expected_names and not _is_repeated(row, column, later_rows)
    }
    return len(matched_names) >= (1 if len(expected_names) <= 3 else 2)


def contains_numbers(column: Collection[str]) -> bool:
    """Return whether most distinct non-empty cells of `column` look like numbers."""
    filled_cells = [cell for cell in set(column) if not cells.is_empty(cell)]
    return 2 * sum(map(cells.is_number_like, filled_cells)) > len(filled_cells)


def is_header(
    first_row: Row, columns: Sequence[Column], numeric_mask: list[bool], path: Path
) -> bool:
    """Return whether `first_row` is a header, and raise if that is ambiguous.

    A header has text above numeric columns, or text that its categorical columns never repeat.
    """
    if not any(columns):
        return not any(map(cells.is_number_like, first_row))
    cells_above_numbers, has_recurring_cell = [], False
    # The category count of each categorical column that lacks its `first_row` value.
    category_counts = []
    for cell, column, is_numeric in zip(first_row, columns, numeric_mask, strict=True):
        if is_numeric and not cells.is_empty(cell):
            cells_above_numbers.append(cell.strip())
        elif not is_numeric and cell.strip():
            has_recurring_cell |= cell in column
            if cell not in column and len(column) >= 2 * len(set(column)):
                category_counts.append(len(set(column)))
    numbers = [cell for cell in cells_above_numbers if cells.is_number_like(cell)]
    text_count = len(cells_above_numbers) - len(numbers)
    if text_count > len(numbers) or (
        category_counts and not has_recurring_cell and not cells_above_numbers
    ):
        return True
    is_index_sequence = len(numbers) > 2 and any(
        numbers == [str(start + i) for i in range(len(numbers))] for start in (0, 1)
    )
    has_unexpected_category = (
        not has_recurring_cell
        and any(count <= _MAX_RECURRING_CATEGORIES for count in category_counts)
        and len(columns[0]) >= _MIN_ROWS_FOR_RECURRENCE
    )
    if (numbers or has_recurring_cell) and not (
        text_count or is_index_sequence or has_unexpected_category
    ):
        return False
    raise ValueError(
        f"Cannot determine whether the first row of {path} is a header; use non-numeric column "
        "names, or set `header` to true or false"
    )


def _count_filled_cells(row: Row) -> int:
    return sum(map(bool, map(str.strip, row)))


def _is_repeated(row: Row, column: int, later_rows: list[Row]) -> bool:
    return any(later_row[column : column + 1] == [row[column]] for later_row in later_rows)


def _starts_with_names(rows: list[Row], name_count: int) -> bool:
    """Return whether `rows[0]` has `name_count` non-numeric cells, none of which recurs."""
    return (
        len(rows) >= 2
        and _count_filled_cells(rows[0]) >= name_count
        and not any(map(cells.is_number_like, rows[0]))
        and not any(
            cell.strip() and _is_repeated(rows[0], column, rows[1:])
            for column, cell in enumerate(rows[0])
        )
    )
