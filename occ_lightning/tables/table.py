"""Access to a DataFrame's columns as numbers or as text."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import infer_dtype

from occ_lightning.names import NUMBER, normalize_name
from occ_lightning.tables import cells, dates

_MAX_MAGNITUDE = 1e100  # keeps a column's sum of squares finite
_SAMPLE_ROWS = 1000
_MAX_LEVELS = 12
_MIN_CODE_COUNT, _MIN_CODE_FRACTION = 3, 0.05


class TextColumn(NamedTuple):
    """A dictionary-encoded column of strings."""

    values: list[str]  # distinct values; "" denotes an empty cell
    codes: NDArray[np.intp]  # each row's index into `values`

    @classmethod
    def from_spellings(cls, spellings: Sequence[str], codes: NDArray[np.intp]) -> TextColumn:
        """Merge duplicate `spellings` in order of first appearance, and remap `codes` to match."""
        if len(set(spellings)) == len(spellings) and codes.min() >= 0:
            return cls(list(spellings), codes)
        indices: dict[str, int] = {}
        new_codes = np.array([indices.setdefault(cell, len(indices)) for cell in spellings])
        return cls(list(indices), new_codes[codes])

    def map_values(self, function: Callable[[str], Any]) -> NDArray[Any]:
        """Return `function` of each row's value, calling it once per distinct value."""
        return np.array([function(value) for value in self.values])[self.codes]

    def find_first_row(self, value: str) -> int:
        return int((self.codes == self.values.index(value)).argmax())


class Table:
    """A table whose columns are accessed by index, and whose errors name the row and column.

    Args:
        frame: The cells. A column name may be empty.
        origin: The name of the table in error messages.
        has_header: Whether the column names come from the data.
        line_numbers: The line number of each row, for a text file.
        decimal_mark: The decimal mark of that text file.
    """

    title_line_count = 0

    def __init__(
        self,
        frame: pd.DataFrame,
        origin: str,
        has_header: bool = True,
        line_numbers: NDArray[Any] | None = None,
        decimal_mark: str = ".",
    ) -> None:
        if frame.empty:
            raise ValueError(f"{origin} has no rows of data")
        self.origin, self.has_header, self.line_numbers = origin, has_header, line_numbers
        self.names = [normalize_name(name) if has_header else "" for name in frame.columns]
        self._columns: list[pd.Series] = [series for _, series in frame.items()]
        self._decimal_mark = decimal_mark
        self._texts: dict[int, TextColumn] = {}
        self._samples: dict[int, Counter[str]] = {}

    def read_table(
        self, text_columns: Collection[int] = (), keep_empty_rows: bool = False
    ) -> Table:
        """Return `self`, so that an in-memory table can be used in place of a `CsvFile`."""
        return self

    def __len__(self) -> int:
        return len(self._columns[0])

    def describe_column(self, column: int) -> str:
        name = self.names[column]
        return f"column {name!r}" if name else f"column {column}"

    def raise_cell_error(self, column: int, row: int, problem: str) -> NoReturn:
        location = (
            f"row {row + 1}" if self.line_numbers is None else f"line {self.line_numbers[row]}"
        )
        raise ValueError(f"{location} of {self.origin}, {self.describe_column(column)}: {problem}")

    def is_numeric(self, column: int) -> bool:
        """Return whether the column has a numeric dtype."""
        return self._columns[column].dtype.kind in "iuf"

    def is_categorical(self, column: int) -> bool:
        return isinstance(self._columns[column].dtype, pd.CategoricalDtype)

    def is_unique(self, column: int) -> bool:
        return bool(self._columns[column].is_unique)

    def get_blank_mask(self, column: int) -> NDArray[np.bool_]:
        if self.is_numeric(column):
            return np.asarray(self._columns[column].isna())
        values, codes = self.read_texts(column)
        return np.asarray(codes == (values.index("") if "" in values else -1))

    def read_raw_strings(self, column: int) -> list[str]:
        """Return each cell as stripped text, without Unicode normalization."""
        series = self._columns[column]
        pairs = zip(series.tolist(), series.isna().tolist(), strict=True)
        return ["" if is_missing else str(cell).strip() for cell, is_missing in pairs]

    def read_texts(self, column: int) -> TextColumn:
        if column not in self._texts:
            try:
                self._texts[column] = factorize_texts(self._columns[column])
            except TypeError, NotImplementedError:  # the cells are unhashable
                self.raise_list_error(column)
        return self._texts[column]

    def read_required_texts(self, column: int, role: str) -> TextColumn:
        """Return `read_texts(column)`, and raise an error that names `role` for an empty cell."""
        if (is_blank := self.get_blank_mask(column)).any():
            self.raise_cell_error(column, int(is_blank.argmax()), f"the {role} is empty")
        return self.read_texts(column)

    def format_values(self, column: int) -> list[str]:
        """Return `read_texts(column).values`, with datetimes in the format of `to_csv`."""
        values, codes = self.read_texts(column)
        series = self._columns[column]
        if series.dtype.kind not in "Mm":
            return values
        first_rows = np.unique(codes, return_index=True)[1]
        return list(series.iloc[first_rows].astype(str).fillna(""))

    def get_category_order(self, column: int) -> tuple[str, ...]:
        return get_category_order(self._columns[column])

    def get_cell(self, column: int, row: int) -> str:
        """Return one cell as text, without encoding the entire column."""
        cell = self._columns[column].iloc[row]
        return "" if pd.isna(cell) is True else normalize_name(cell)

    def raise_list_error(self, column: int) -> NoReturn:
        raise ValueError(
            f"{self.describe_column(column)} of {self.origin} contains lists. Use one column per "
            "number, save the arrays in an .npz file as x_train and y_train, or add the column to "
            "`ignore`"
        )

    def sample_values(self, column: int) -> Counter[str]:
        """Return the counts of the non-empty values, from a sample if many are distinct."""
        if column in self._samples:
            return self._samples[column]
        values, codes = self.read_texts(column)
        codes = codes[codes != values.index("")] if "" in values else codes
        if len(values) > _SAMPLE_ROWS:
            codes = codes[np.random.RandomState(0).randint(len(codes), size=_SAMPLE_ROWS)]
        counts = np.bincount(codes)
        pairs = ((values[code], int(counts[code])) for code in np.flatnonzero(counts))
        sample = Counter({cell: count for cell, count in pairs if not cells.is_empty(cell)})
        return self._samples.setdefault(column, sample)

    def contains_numbers(self, column: int) -> bool:
        """Return whether `column` is mostly numeric, and its non-numeric cells look like typos."""
        if self.is_numeric(column):
            return True
        if self.is_categorical(column):
            return False
        sample = self.sample_values(column)
        text_counts = {
            cell: count for cell, count in sample.items() if not cells.is_number_like(cell)
        }
        if 2 * sum(text_counts.values()) >= sample.total():
            return False
        if text_counts and len(sample) <= _MAX_LEVELS and min(text_counts.values()) > 1:
            # Levels such as 0, 1, 2 and "3+" are categories.
            return not all(cell[0].isdigit() for cell in text_counts)
        code_counts = [count for cell, count in sample.items() if cells.is_alphanumeric_code(cell)]
        return (
            len(code_counts) < _MIN_CODE_COUNT
            or sum(code_counts) < _MIN_CODE_FRACTION * sample.total()
        )

    def contains_durations(self, column: int) -> bool:
        """Return whether the cells are timedeltas, or text in pandas' timedelta format."""
        if self.is_numeric(column) or self.is_categorical(column):
            return False
        if self._is_timedelta(column):
            return True
        sample = self.sample_values(column)
        durations = [cell for cell in sample if dates.is_duration(cell)]
        # Without an hh:mm:ss part, "1 day" and "2 days" in a column with "1 week" are categories.
        if any(":" in cell for cell in durations):
            return 2 * sum(dates.parse_seconds(cell) is not None for cell in sample) > len(sample)
        return 0 < len(durations) == len(sample)

    def read_seconds(self, column: int) -> NDArray[np.float64]:
        """Return a column of durations in seconds, with NaN for an empty cell."""
        if self._is_timedelta(column):
            durations = pd.to_timedelta(self._columns[column].to_numpy())
            return np.asarray(durations.total_seconds(), np.float64)
        texts = self.read_texts(column)
        seconds = [dates.parse_seconds(cell) for cell in texts.values]
        if None in seconds:
            cell = texts.values[seconds.index(None)]
            problem = f"expected a duration such as '2 days 03:00:00', got {cell!r}"
            self.raise_cell_error(column, texts.find_first_row(cell), problem)
        return np.array(seconds, np.float64)[texts.codes]

    def _is_timedelta(self, column: int) -> bool:
        series = self._columns[column]
        return bool(series.dtype.kind == "m" or infer_dtype(series) == "timedelta")

    def read_numbers(
        self, column: int, hint: str = "", magnitude: float = 0.0, is_legacy: bool = False
    ) -> NDArray[Any]:
        """Return the column as integers or floats, with NaN for an empty cell.

        `hint` is appended to the error for a non-numeric cell. `magnitude` is the column's typical
        absolute value in training, or 0 if unknown; a CSV table uses it to decide whether the point
        in `93.400` may group digits. With `is_legacy`, it raises only where release 0.2.0 did.
        """
        series = self._columns[column]
        values: NDArray[Any]
        if not self.is_numeric(column):
            values = self._parse_numbers(column, hint)
        elif isinstance(series.dtype, np.dtype):
            values = series.to_numpy()
        else:
            values = series.to_numpy(np.float64, na_value=np.nan)
        if values.dtype.kind == "f" and (
            float(max(np.fmax.reduce(values), -np.fmin.reduce(values))) > _MAX_MAGNITUDE
        ):
            row = int((np.abs(values, dtype=np.float64) > _MAX_MAGNITUDE).argmax())
            self.raise_cell_error(
                column,
                row,
                f"{values[row]:g} is too large; the maximum magnitude is {_MAX_MAGNITUDE:g}",
            )
        return values

    def _parse_numbers(self, column: int, hint: str) -> NDArray[np.float64]:
        """Parse each distinct value of a column that pandas could not convert to numbers."""
        texts = self.read_texts(column)
        values = [cells.normalize_cell(cell) for cell in texts.values]
        comma_numbers = [cell for cell in values if cells.COMMA_NUMBER.fullmatch(cell)]
        has_ambiguous_comma = any(map(cells.AMBIGUOUS_COMMA_NUMBER.fullmatch, comma_numbers))
        has_decimal_commas = self._decimal_mark == "," or (
            not all(map(cells.AMBIGUOUS_COMMA_NUMBER.fullmatch, comma_numbers))
            and not (has_ambiguous_comma and any("." in cell for cell in values))
        )
        # pandas parses a long file in chunks, and has already converted the valid chunks to floats.
        parsed_floats = {
            normalize_name(cell) for cell in pd.unique(self._columns[column]) if type(cell) is float
        }
        numbers = np.full(len(values), np.nan)
        for index, cell in enumerate(values):
            if cell not in parsed_floats and has_decimal_commas:
                cell = cell.translate({ord(","): ".", ord("."): ","})
            if NUMBER.fullmatch(cell):
                numbers[index] = float(cell)
            elif cell in cells.BOOLEAN_DIGITS:
                numbers[index] = float(cells.BOOLEAN_DIGITS[cell])
            elif not cells.is_empty(cell):
                problem = f"{texts.values[index]!r} is not a plain number"
                if cells.is_number_like(texts.values[index]):
                    problem += (
                        ": write numbers with a consistent decimal mark and no digit grouping"
                    )
                self.raise_cell_error(
                    column, texts.find_first_row(texts.values[index]), problem + hint
                )
        return np.asarray(numbers[texts.codes])


def factorize_texts(column: Any) -> TextColumn:
    """Return an array or a Series as a `TextColumn` of normalized strings."""
    codes, unique_values = pd.factorize(column)
    # `tolist` would convert float32 to float64, and format 0.1 as 0.10000000149011612.
    is_float32 = unique_values.dtype == np.float32
    spellings = [
        normalize_name(value.decode(errors="backslashreplace") if type(value) is bytes else value)
        for value in (np.asarray(unique_values) if is_float32 else unique_values.tolist())
    ]
    if codes.min() < 0:  # code -1 denotes a missing value, and indexes the appended ""
        spellings.append("")
    return TextColumn.from_spellings(spellings, codes)


def get_category_order(column: Any) -> tuple[str, ...]:
    """Return the categories of an ordered pandas Categorical, or () for any other column."""
    dtype = getattr(column, "dtype", None)
    if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered and len(dtype.categories):
        return tuple(factorize_texts(dtype.categories).values)
    return ()
