"""Detection of a CSV file's separator, decimal mark, titles and header from its first lines."""

import csv
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from statistics import multimode
from typing import TextIO

from occ_lightning.names import NUMBER, normalize_case, normalize_name
from occ_lightning.tables import cells, header
from occ_lightning.tables.header import Column, Row
from occ_lightning.tables.text_file import TextFile

MAX_COLUMNS = 100_000
_MAX_LINE_LENGTH, _MAX_MEAN_CELL_LENGTH = 1 << 24, 1 << 14
_SAMPLE_LINES, _MIN_SAMPLE_LINES, _SAMPLE_CHARACTERS = 100, 24, 1 << 13
# The order breaks ties. ";" and tab precede ",", because a comma may be a decimal mark.
_SEPARATORS = ";\t,|"


@dataclass(frozen=True)
class Layout:
    separator: str
    decimal_mark: str
    has_space_after_separator: bool
    title_line_count: int  # lines above the header, or above the data if there is no header
    data_line_offset: int  # lines above the first data row
    has_header: bool
    names: list[str]  # "" for an unnamed column
    numeric_mask: list[bool]  # whether each column's sampled cells are mostly numbers
    width: int  # the column count, excluding empty columns created by trailing separators
    sample_columns: list[Column]  # each column's cells in the first rows


def split_lines(
    lines: Iterable[str], separator: str, strict: bool = False
) -> Iterator[tuple[int, Row]]:
    """Yield each non-blank row with the number of its last line."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    last_line = 0
    try:
        for row in reader:
            last_line = reader.line_num
            if "".join(row).strip():
                yield last_line, row
    except csv.Error as error:
        raise csv.Error(f"line {last_line + 1} may have an unmatched quote ({error})") from error


def detect_layout(
    source: TextFile, has_header: bool | None, expected_names: Collection[str], has_row_names: bool
) -> Layout:
    """Return the layout of `source`.

    If `has_header` is None, detect the header, using `expected_names` as likely column names.
    With `has_row_names`, the first column is excluded from the header heuristics.
    """
    path = source.path
    with source.open_text() as file:
        lines, is_complete = _read_sample_lines(file, path)
        if lines and lines[0].startswith("# "):  # the header prefix of `np.savetxt`
            lines[0] = lines[0][2:]
        separator = _detect_separator(lines)
        numbered_rows = list(split_lines(lines, separator))
    if not is_complete:  # the last row may end inside a quoted cell
        numbered_rows = numbered_rows[:-1] or numbered_rows
    if not numbered_rows:
        raise ValueError(f"{path} is empty")
    rows = [row for _, row in numbered_rows]
    modal_width = _get_modal_width(rows)
    if modal_width > MAX_COLUMNS:
        raise ValueError(f"Expected at most {MAX_COLUMNS:,} columns in {path}, got {modal_width:,}")

    expected_names = {normalize_case(name) for name in expected_names}
    start = header.find_first_full_row(rows, modal_width, expected_names)
    width = max(len(row) for row in rows[start:])
    first_row, *body = (row + [""] * (width - len(row)) for row in rows[start:])
    columns: list[Column] = list(zip(*body, strict=True)) if body else [()] * width
    numeric_mask = [header.contains_numbers(column) for column in columns]
    if has_header is None:
        offset = 1 if has_row_names and width > 1 else 0
        has_header = header.has_expected_names(first_row, body, expected_names) or header.is_header(
            first_row[offset:], columns[offset:], numeric_mask[offset:], path
        )
    if has_header:
        max_width = len(rows[start])
        min_width = max(column + 1 for column, name in enumerate(first_row) if name.strip())
    else:  # without a header, sparse rows above `start` may be data
        start = next((i for i in range(start) if header.is_data_row(rows[i], modal_width)), start)
        max_width = min_width = modal_width
    for line_number, row in numbered_rows[start + has_header :]:
        validate_row_width(path, line_number, row, max_width, min_width)

    title_line_count = numbered_rows[start - 1][0] if start else 0
    all_columns = [(cell, *column) for cell, column in zip(first_row, columns, strict=True)]
    return Layout(
        separator=separator,
        decimal_mark=","
        if separator != "," and _has_decimal_commas(columns, numeric_mask)
        else ".",
        has_space_after_separator=any(f"{separator} " in line for line in lines),
        title_line_count=title_line_count,
        data_line_offset=numbered_rows[start][0] if has_header else title_line_count,
        has_header=has_header,
        names=[normalize_name(name) for name in first_row] if has_header else [""] * width,
        numeric_mask=numeric_mask,
        width=_compute_width(all_columns, has_header),
        sample_columns=columns if has_header else all_columns,
    )


def validate_row_width(
    path: Path, line_number: int, row: Row, max_width: int, min_width: int
) -> None:
    """Raise if `row` has a non-empty cell beyond `max_width`, or fewer than `min_width` cells."""
    if "".join(row[max_width:]).strip() or len(row) < min(max_width, min_width):
        raise ValueError(
            f"line {line_number} of {path} has {len(row)} cells, but the table has {max_width}"
        )


def _compute_width(columns: list[Column], has_header: bool) -> int:
    """Return the column count without trailing empty columns.

    Without a header at most one is excluded, because the others may have values in later rows.
    """
    width = max(index + 1 for index, column in enumerate(columns) if "".join(column).strip())
    return width if has_header else max(width, len(columns) - 1)


def _read_sample_lines(file: TextIO, path: Path) -> tuple[list[str], bool]:
    """Return the first lines of `file`, and whether they are the entire file."""
    lines: list[str] = []
    character_count = row_count = 0
    while row_count < (
        _SAMPLE_LINES if character_count < _SAMPLE_CHARACTERS else _MIN_SAMPLE_LINES
    ):
        if not (line := file.readline(_MAX_LINE_LENGTH)):
            return lines, True
        if len(line) == _MAX_LINE_LENGTH or "\0" in line:
            raise ValueError(f"{path} is not a CSV table: line {len(lines) + 1} is not plain text")
        lines.append(line)
        character_count += len(line)
        row_count += bool(line.strip(_SEPARATORS + " \n"))
    return lines, False


def _get_modal_width(rows: list[Row]) -> int:
    return max(multimode(map(len, rows)), default=0)


def _detect_separator(lines: list[str]) -> str:
    """Return the separator that splits the most rows into the same number of cells."""

    def count_regular_rows(separator: str) -> int:
        rows = [row for _, row in split_lines(lines, separator)]
        width = _get_modal_width(rows)
        return sum(len(row) == width for row in rows) if width > 1 else 0

    # Skip rare separators: in a wide table, the cells would exceed `csv.field_size_limit()`.
    text = "".join(lines)
    row_counts = {
        separator: count_regular_rows(separator)
        for separator in _SEPARATORS
        if text.count(separator) * _MAX_MEAN_CELL_LENGTH > len(text)
    }
    tokens = lines[-1].split()[:100] if lines and lines[-1].strip() else text[-1000:].split()[1:]
    # Text contains spaces too, so accept a space separator only between numbers, as `np.savetxt`
    # writes them.
    if " " in text and 2 * sum(bool(NUMBER.fullmatch(token)) for token in tokens) > len(tokens):
        has_other_separator = 2 * max(row_counts.values(), default=0) >= len(lines)
        row_counts[" "] = 0 if has_other_separator else count_regular_rows(" ")
    return max(row_counts, key=row_counts.__getitem__, default=",")


def _has_decimal_commas(columns: list[Column], numeric_mask: list[bool]) -> bool:
    values = {cell.strip() for column in compress(columns, numeric_mask) for cell in column}
    comma_numbers = filter(cells.COMMA_NUMBER.fullmatch, values)
    has_decimal_comma = not all(map(cells.AMBIGUOUS_COMMA_NUMBER.fullmatch, comma_numbers))
    # With decimal commas, the point in 1.234 may group thousands, so it is not a decimal point.
    return has_decimal_comma and not any(
        "." in cell and NUMBER.fullmatch(cell) and cell[-4:-3] != "." for cell in values
    )
