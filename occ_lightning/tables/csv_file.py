"""CSV parsing with pandas, plus validation of malformed input that pandas accepts."""

import csv
import math
import re
import warnings
from collections.abc import Callable, Collection
from functools import cached_property, partial
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import infer_dtype

from occ_lightning.tables import cells
from occ_lightning.tables.layout import Layout, detect_layout, split_lines, validate_row_width
from occ_lightning.tables.table import Table
from occ_lightning.tables.text_file import TextFile

_MAX_COLUMNS_WITH_NA_VALUES = 200
_WIDE_COLUMN_COUNT, _WIDE_CHUNK_ROWS = 4096, 2048


class _CsvTable(Table):
    """A table that rejects numbers such as `93.400` if the point may group thousands."""

    def __init__(
        self,
        frame: pd.DataFrame,
        origin: str,
        line_numbers: NDArray[Any],
        layout: Layout,
        file: TextFile,
        read_text_table: Callable[[], Table],
    ) -> None:
        super().__init__(frame, origin, layout.has_header, line_numbers, layout.decimal_mark)
        self._layout, self._file, self._read_text_table = layout, file, read_text_table

    def read_numbers(
        self, column: int, hint: str = "", magnitude: float = 0.0, is_legacy: bool = False
    ) -> NDArray[Any]:
        values = super().read_numbers(column, hint, magnitude)
        # Locales that group digits with points do not separate cells with commas or spaces.
        allows_grouping = self._layout.separator not in ", " or self._layout.width == 1
        if is_legacy:
            sample = [cell.strip() for cell in self._layout.sample_columns[column]]
            is_mixed = any(map(str.isdigit, sample)) and "." in "".join(sample)
            allows_grouping = self._layout.separator == ";" and is_mixed
        if allows_grouping and values.dtype.kind == "f":
            self._validate_points(column, values, magnitude)
        return values

    def _validate_points(self, column: int, values: NDArray[Any], magnitude: float) -> None:
        sample = [cell.strip() for cell in self._layout.sample_columns[column]]
        if any(map(cells.has_decimal_point, sample)) or self._layout.decimal_mark == ",":
            return
        magnitudes = np.abs(values)
        magnitudes = magnitudes[(magnitudes >= 1) & (magnitudes < 1000)]
        if not len(magnitudes):
            return
        # True if `1000 * values` is closer than `values` to `magnitude`, on a log scale.
        is_too_small = magnitude > math.sqrt(1000) * np.median(magnitudes)
        is_semicolon = self._layout.separator == ";"
        is_mixed = any(cell.isdigit() for cell in sample) and (
            not self._has_decimal_points or (is_semicolon and "." in "".join(sample))
        )
        is_unconfirmed = is_semicolon and not (magnitude or self._has_decimal_points)
        if not (is_too_small or is_mixed or is_unconfirmed) or self._text_table is None:
            return
        texts = self._text_table.read_texts(column)
        if not any(map(cells.has_decimal_point, texts.values)):
            for cell in filter(cells.AMBIGUOUS_POINT_NUMBER.fullmatch, texts.values):
                problem = (
                    f"the point in {cell} may be a thousands separator or a decimal mark; write "
                    f"it as {cell.replace('.', '')} or as {cell}0"
                )
                self.raise_cell_error(column, texts.find_first_row(cell), problem)

    @cached_property
    def _has_decimal_points(self) -> bool:
        sample = (cell.strip() for column in self._layout.sample_columns for cell in column)
        return any(map(cells.has_decimal_point, sample))

    @cached_property
    def _text_table(self) -> Table | None:
        """The file parsed again as text, or None if it has no cell such as `93.400`."""
        return (
            self._read_text_table()
            if self._file.contains_pattern(re.compile(rb"\.\d{3}"))
            else None
        )


def _read_csv(source: Any, names: range, **options: Any) -> pd.DataFrame:
    """Call `pd.read_csv` in time linear in the number of columns.

    pandas converts each column once for every 2**20 cells, which is quadratic on a wide table.
    """
    if len(names) < _WIDE_COLUMN_COUNT:
        return pd.read_csv(source, names=names, **options)
    options |= {"low_memory": False, "chunksize": _WIDE_CHUNK_ROWS}
    with pd.read_csv(source, names=names, **options) as reader:
        chunks = list(reader)
    return chunks[0] if len(chunks) == 1 else pd.concat(chunks)


class CsvFile:
    """A CSV file with a detected layout. See `detect_layout` for the arguments."""

    def __init__(
        self,
        path: Path,
        has_header: bool | None = None,
        expected_names: Collection[str] = (),
        has_row_names: bool = False,
    ) -> None:
        self._file = TextFile(path)
        self._layout = layout = detect_layout(self._file, has_header, expected_names, has_row_names)
        self.origin, self.names = str(path), layout.names[: layout.width]
        self.has_header, self.title_line_count = layout.has_header, layout.title_line_count

    def read_table(
        self, text_columns: Collection[int] = (), keep_empty_rows: bool = False
    ) -> Table:
        """Parse the file. `text_columns` keep their spelling, so that `007` does not become 7.

        With `keep_empty_rows`, keep rows that contain only separators, except at the end.
        """
        layout = self._layout
        string_columns = {
            column
            for column, is_numeric in enumerate(layout.numeric_mask)
            if column in text_columns or not is_numeric
        }
        # pandas is fastest when it infers the dtypes, but it would parse 007 as a number.
        frame = self._parse_frame(
            string_columns,
            object_columns={column for column in string_columns if layout.numeric_mask[column]},
        )
        if any(infer_dtype(frame[column]) not in ("string", "empty") for column in string_columns):
            frame = self._parse_frame(string_columns, object_columns=string_columns)
        frame = frame.iloc[: max(0, len(frame) - self._file.count_trailing_blank_lines())]
        line_numbers = np.arange(len(frame)) + layout.data_line_offset + 1
        if (is_empty := self._find_empty_rows(frame, keep_empty_rows)).any():
            frame, line_numbers = frame[~is_empty], line_numbers[~is_empty]
        frame.columns = layout.names
        read_text_table = partial(self.read_table, range(len(layout.names)), keep_empty_rows)
        table = _CsvTable(frame, self.origin, line_numbers, layout, self._file, read_text_table)
        text_values = (
            table.read_texts(column).values
            for column in range(frame.shape[1])
            if not table.is_numeric(column)
        )
        has_line_breaks = any(re.search("[\r\n]", "".join(values)) for values in text_values)
        # pandas pads a truncated line, so blank cells in the last column may indicate truncation.
        if has_line_breaks or 0 < table.get_blank_mask(layout.width - 1).sum() < len(table):
            self._validate_lines(strict=has_line_breaks)
        for column in range(layout.width, len(layout.names)):
            if not (is_blank := table.get_blank_mask(column)).all():
                table.raise_cell_error(
                    column,
                    int(is_blank.argmin()),
                    "expected an empty cell, because this column is empty in the first lines",
                )
        return table

    def _parse_frame(
        self, string_columns: set[int], object_columns: set[int], usecols: range | None = None
    ) -> pd.DataFrame:
        layout, columns = self._layout, range(len(self._layout.names))
        # "None" is a valid category, so `na_values` differs by column. That is slow for a wide
        # table, where columns with markers fall back to `Table._parse_numbers` instead.
        na_values: object = [""]
        if len(columns) <= _MAX_COLUMNS_WITH_NA_VALUES:
            na_values = {
                column: [""] if column in string_columns else cells.MISSING_NUMBER_MARKERS
                for column in columns
            }
        with self._file.open_text() as file, warnings.catch_warnings():
            # `read_numbers` reports the invalid cells of a mixed-type column.
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            skipped_rows = csv.reader(
                islice(file, layout.data_line_offset), delimiter=layout.separator
            )
            try:
                return _read_csv(
                    self._file.get_pandas_source(),
                    compression=None,
                    skiprows=len(list(skipped_rows)),
                    sep=r"\s+" if layout.separator == " " else layout.separator,
                    decimal=layout.decimal_mark,
                    names=columns,
                    index_col=False,
                    usecols=usecols,
                    dtype=dict.fromkeys(object_columns, object),
                    na_values=na_values,
                    keep_default_na=False,
                    # `skipinitialspace=True` makes parsing about a third slower.
                    skipinitialspace=layout.has_space_after_separator,
                    skip_blank_lines=False,  # so that row indices map to line numbers
                )
            except pd.errors.ParserError as error:
                self._validate_lines(strict=True)
                if usecols is not None:
                    raise csv.Error(error) from error
                # The extra cells passed validation, so they are empty and can be skipped.
                return self._parse_frame(string_columns, object_columns, usecols=columns)

    def _find_empty_rows(self, frame: pd.DataFrame, keep_empty_rows: bool) -> NDArray[np.bool_]:
        is_empty, layout = np.ones(len(frame), np.bool_), self._layout
        for column in np.argsort([dtype.kind == "O" for dtype in frame.dtypes], kind="stable"):
            if frame[column].dtype.kind == "O":
                candidate_cells = frame[column][is_empty].tolist()
                is_empty[is_empty] = [
                    cell != cell or not str(cell).strip() for cell in candidate_cells
                ]
            else:
                is_empty &= np.isnan(frame[column].to_numpy())
            if not is_empty.any():
                return is_empty
        has_cells = np.zeros_like(is_empty)
        with self._file.open_text() as file:  # a row of markers such as NA is not empty
            rows = csv.reader(
                islice(file, layout.data_line_offset, None), delimiter=layout.separator
            )
            for index, row in zip(
                np.flatnonzero(is_empty), compress(rows, is_empty.tolist()), strict=False
            ):
                is_empty[index] = not "".join(row).strip(' \t"')
                has_cells[index] = layout.width == 1 or (len(row) > 1 and layout.separator != " ")
        if keep_empty_rows:
            is_empty &= ~has_cells | np.logical_and.accumulate(is_empty[::-1])[::-1]
        return is_empty

    def _validate_lines(self, strict: bool = False) -> None:
        layout = self._layout
        with self._file.open_text() as file:
            for line_number, row in split_lines(file, layout.separator, strict):
                if line_number > layout.data_line_offset:
                    self._validate_quotes(line_number, row)
                    validate_row_width(
                        self._file.path, line_number, row, layout.width, layout.width
                    )

    def _validate_quotes(self, last_line: int, row: list[str]) -> None:
        """Raise if two unmatched quotes have merged the rows between them into one cell."""
        if not any("\n" in cell for cell in row):
            return
        separator, width = self._layout.separator, self._layout.width
        lines = separator.join(row).split("\n")
        cell_counts = [line.count(separator) + 1 for line in lines if line.strip()]
        full_row_count = sum(width <= count <= len(self._layout.names) for count in cell_counts)
        # Multiline text can contain a few separators by chance, so require at least 6.
        has_lone_quote = any(cell[0] in (separator, "\n") for cell in row if "\n" in cell)
        if full_row_count >= 0.8 * len(cell_counts) and (
            has_lone_quote or full_row_count * (width - 1) >= 6
        ):
            raise ValueError(
                f"line {last_line - len(lines) + 1} of {self.origin} opens a quote that closes "
                f"only on line {last_line}, so the rows between would be read as one cell; "
                'escape a literal " as """"'
            )
