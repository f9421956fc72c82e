"""Tables of codewords, similarities or attributes, with class names in the first column."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from occ_lightning import names
from occ_lightning.codes.packed import Bits
from occ_lightning.tables import CsvFile, Table, categories, cells, screening
from occ_lightning.tables.writing import escape_formula, open_csv_writer, unescape_formula

_MAX_BITS = 1 << 30
_MAX_SPARSE_LEVELS = 20
# An integer column with more than `_MAX_SPARSE_LEVELS` distinct values is categorical only if those
# values cover more than this fraction of their range.
_MIN_LEVEL_DENSITY = 0.8
_MAX_NUMERIC_OUTPUTS = 100  # the limit is the class count if that is larger
_MIN_CLASSES_WITH_UNIQUE_VALUES = 5
_MIN_BITS_BESIDE_OTHER_VALUE = 10
_MEASUREMENT_HINT = "bin a measurement into named ranges, or pass it to `Codebook.from_features`"
_CATEGORY_HINT = "; if the values are categories, write them as non-numeric text"


def read_codewords(path: Path) -> tuple[NDArray[np.float64], list[str], list[str] | None]:
    """Return the matrix, the class names and, if the file has a header, the output names."""
    table, class_names, header, matrix = _read_class_rows(path, None, "bit per output")
    for row, column in np.argwhere((matrix != 0) & (matrix != 1)).tolist():
        problem = f"expected only 0s and 1s in a codeword, got {matrix[row, column]:g}"
        table.raise_cell_error(column + 1, row, problem)
    has_output_names = all(header) and header != _create_default_output_names(len(header))
    return matrix, class_names, header if has_output_names else None


def write_codewords(
    path: Path, bits: Bits, class_names: Sequence[str] | None, output_names: Sequence[str] | None
) -> None:
    output_names = output_names or _create_default_output_names(bits.shape[1])
    with open_csv_writer(path) as writer:
        writer.writerow(["class", *map(escape_formula, output_names)])
        for name, codeword in zip(class_names or range(len(bits)), bits, strict=True):
            writer.writerow([escape_formula(name), *codeword.view(np.uint8).tolist()])


def read_similarity(path: Path) -> pd.DataFrame:
    """Return a square matrix labeled by class. The file's columns may be in any order."""
    table, class_names, header, matrix = _read_class_rows(path, True, "number per class")
    columns = names.find_label_indices(class_names, header)
    if None in columns or len(set(columns)) != len(header) or len(header) != len(class_names):
        raise ValueError(
            f"{path} must name each class once in its header and once in its first column, got "
            f"{names.format_list(header)} and {names.format_list(class_names)}"
        )
    order = np.array(columns)
    matrix = matrix[:, order]
    np.fill_diagonal(matrix, 0)
    for row, column in np.argwhere(np.isnan(matrix)).tolist():
        table.raise_cell_error(order[column] + 1, row, "the similarity is missing")
    return pd.DataFrame(matrix, class_names, class_names)


def _read_class_names(table: Table) -> list[str]:
    values, codes = table.read_required_texts(0, "class name")
    return [unescape_formula(values[code]) for code in codes]


def _read_class_rows(
    path: Path, has_header: bool | None, cell_description: str
) -> tuple[Table, list[str], list[str], NDArray[np.float64]]:
    """Return the table, its class names, the names of its other columns, and their values."""
    file = CsvFile(path, has_header, has_row_names=True)
    table = file.read_table(text_columns=[0])
    class_names = _read_class_names(table)
    hint = f"; each row must have a class name and then one {cell_description}"
    if len(file.names) < 2:
        raise ValueError(f"{path} has only one column{hint}")
    columns = [table.read_numbers(column, hint) for column in range(1, len(file.names))]
    column_names = [unescape_formula(name) for name in file.names[1:]]
    return table, class_names, column_names, np.stack(columns, axis=1).astype(np.float64)


def _create_default_output_names(output_count: int) -> list[str]:
    return [f"output_{index}" for index in range(output_count)]


def read_attributes(path: Path) -> Table:
    """Read a CSV file as text, with the class names in the first column.

    The first row is the header, unless each of its cells recurs in its column.
    """
    table = _read_text_table(path, has_header=True)
    recurs_by_name = {
        name: name in table.read_texts(column).values
        for column, name in enumerate(table.names)
        if column and name
    }
    recurring_names = [name for name, recurs in recurs_by_name.items() if recurs]
    if not recurring_names:
        return table
    if not all(recurs_by_name.values()) and not names.are_numbers(recurring_names):
        raise ValueError(
            f"the first row of {path} may be a header or a class, because its cell "
            f"{recurring_names[0]!r} recurs in its column; add a header whose names differ from "
            "the values"
        )
    return _read_text_table(path, has_header=False)


def _read_text_table(path: Path, has_header: bool) -> Table:
    file = CsvFile(path, has_header, has_row_names=True)
    return file.read_table(text_columns=range(len(file.names)))


def contains_attributes(table: Table) -> bool:
    """Return whether `table` contains attributes rather than codewords.

    Codewords with an invalid number count as codewords, so that `read_codewords` reports the cell.
    """
    columns = range(1, len(table.names))
    values = [value for column in columns for value in table.read_texts(column).values if value]
    if not all(map(cells.is_number_like, values)):
        return True
    has_named_columns = table.has_header and not names.are_numbers(filter(None, table.names[1:]))
    return has_named_columns and any(categories.parse_bit(value) < 0 for value in values)


def convert_frame_to_table(frame: pd.DataFrame) -> Table:
    """Return `frame` as a table whose first column is its index."""
    return Table(pd.concat([frame.index.to_series(name=""), frame], axis=1), "the DataFrame")


def encode_attributes(table: Table) -> tuple[Bits, list[str], list[str]]:
    """Return the codewords, the class names and the output names."""
    screening.validate_no_total_row(table)
    class_names = _read_class_names(table)
    blocks, output_names, numeric_output_count = [], [], 0
    for column in range(1, len(table.names)):
        name = table.names[column] or f"column {column}"
        if (flags := _read_flags(table, column)) is not None:
            blocks.append(flags[:, None])
            output_names.append(name)
            continue
        if screening.is_id_name(name) and table.is_unique(column):
            continue  # row numbers are dropped, as in a data table
        levels, level_indices = _read_levels(table, column)
        if _is_numeric(table, column) and len(levels) > 2:
            numeric_output_count += len(levels)
            if numeric_output_count > max(len(table), _MAX_NUMERIC_OUTPUTS):
                _raise_column_error(
                    table,
                    column,
                    f"increases the numeric columns' total to {numeric_output_count} outputs for "
                    f"{len(table)} classes",
                )
        if len(table) * (len(output_names) + len(levels)) > _MAX_BITS:
            raise ValueError(
                f"{table.describe_column(column)} of {table.origin} has {len(levels):,} distinct "
                f"values, so the codebook would exceed {_MAX_BITS:,} bits; remove the column"
            )
        blocks.append(level_indices[:, None] == np.arange(len(levels)))
        output_names += [f"{name}={level}" for level in levels]
    if not output_names:
        raise ValueError(
            f"Expected {table.origin} to have at least one attribute column after the class "
            "names, got none"
        )
    return np.concatenate(blocks, axis=1), class_names, output_names


def _read_flags(table: Table, column: int) -> Bits | None:
    """Return a column of 0s and 1s or of booleans, or None for any other column."""
    texts = table.read_texts(column)
    bits = texts.map_values(categories.parse_bit)
    is_bit = bits >= 0
    other_count = np.count_nonzero(~is_bit & ~texts.map_values(cells.is_empty))
    # A single non-bit value among many bits is ambiguous: a typo, or a third category.
    max_other_count = 1 if np.count_nonzero(is_bit) >= _MIN_BITS_BESIDE_OTHER_VALUE else 0
    if not is_bit.any() or other_count > max_other_count:
        return None
    if not is_bit.all():
        row = int(is_bit.argmin())
        problem = f"expected 0 or 1, as in the other rows, got {texts.values[texts.codes[row]]!r}"
        table.raise_cell_error(column, row, problem + _CATEGORY_HINT)
    return np.asarray(bits == 1)


def _read_levels(table: Table, column: int) -> tuple[list[str], NDArray[np.intp]]:
    """Return the sorted categories and each row's index into them, or -1 for a missing value."""
    is_numeric = _is_numeric(table, column)
    get_key = categories.get_number_key if is_numeric else categories.get_identifier_key
    texts = categories.read_categories(table, column, get_key=get_key)
    missing_values = cells.MISSING_TEXT_MARKERS
    if is_numeric:
        _validate_integer_levels(table, column, table.read_numbers(column, _CATEGORY_HINT))
        missing_values = frozenset(filter(cells.is_empty, texts.values))
    elif "?" in texts.values:
        problem = "'?' may be a missing value or a category; empty the cell, or name the category"
        table.raise_cell_error(column, texts.find_first_row("?"), problem)
    spellings = {value.casefold(): value for value in texts.values if value not in missing_values}
    ranks = {key: rank for rank, key in enumerate(names.sort_labels(list(spellings)))}
    levels = sorted(
        set(texts.values) - missing_values, key=lambda level: (ranks[level.casefold()], level)
    )
    indices = {level: index for index, level in enumerate(levels)}
    level_indices = texts.map_values(lambda value: indices.get(value, -1))
    is_unique = (
        len(levels) == np.count_nonzero(level_indices >= 0) >= _MIN_CLASSES_WITH_UNIQUE_VALUES
    )
    reason = screening.get_unusable_text_reason(table, column)
    if (reason or is_unique) and not table.is_categorical(column):
        reason = reason or "a different value for each class"
        _raise_column_error(table, column, f"contains {reason} ({names.format_list(levels, 3)})")
    return levels, level_indices


def _is_numeric(table: Table, column: int) -> bool:
    """Return whether the column is numeric, treating any non-numeric cells as typos.

    Two or more non-numeric values that each repeat, such as the card ranks J, Q and K, are
    categories instead.
    """
    value_counts = table.sample_values(column)
    text_counts = [count for cell, count in value_counts.items() if not cells.is_number_like(cell)]
    return table.contains_numbers(column) and not (len(text_counts) > 1 and min(text_counts) > 1)


def _validate_integer_levels(table: Table, column: int, numbers: NDArray[Any]) -> None:
    """Raise unless `numbers` are integers that are either few or nearly consecutive."""
    if (is_fractional := numbers % 1 > 0).any():
        row = int(is_fractional.argmax())
        problem = f"{numbers[row]:g} is a real value, but attributes must be categories or bits"
        table.raise_cell_error(column, row, f"{problem}; {_MEASUREMENT_HINT}")
    levels = np.unique(numbers[~np.isnan(numbers)])
    is_categorical = len(levels) <= _MAX_SPARSE_LEVELS or (
        len(levels) <= len(table) / 2
        and len(levels) > _MIN_LEVEL_DENSITY * np.ptp(levels.astype(np.float64))
    )
    if not is_categorical:
        _raise_column_error(table, column, f"contains {len(levels)} distinct numbers")


def _raise_column_error(table: Table, column: int, problem: str) -> NoReturn:
    raise ValueError(
        f"{table.describe_column(column)} of {table.origin} {problem}, so it may not be an "
        "attribute. Remove it if it is a row number or a description; make it the first column if "
        f"it names the classes; {_MEASUREMENT_HINT}; or write categories as one column of 0s and "
        "1s per value"
    )
