"""Normalization of category spellings in data tables, attributes and group columns."""

import re
from collections.abc import Callable, Sequence
from decimal import Context, Decimal

import numpy as np

from occ_lightning import names
from occ_lightning.tables import cells, dates
from occ_lightning.tables.table import Table, TextColumn

_PLAIN_IDENTIFIER = re.compile(r"[1-9][0-9]*|[A-Za-z][A-Za-z0-9_-]*[0-9]")
_INTEGER_AS_FLOAT = re.compile(r"-?\d+\.0")


def normalize_category_case(cell: str) -> str:
    return names.normalize_case(cell) if len(cell) > 1 else cell


def normalize_category(cell: str) -> str:
    """Return the spelling of `cell` that a preprocessor stores, or "" for a missing value."""
    return "" if cell in cells.MISSING_TEXT_MARKERS else normalize_category_case(cell)


def get_category_key(cell: str) -> str:
    """Return a key that is equal for `Red` and `red.`, for `True` and `1.0`, and for equal dates.

    Single letters keep their case, and codes such as `007` and `7` stay distinct.
    """
    if cell in cells.MISSING_TEXT_MARKERS:
        return ""
    key = _strip_period(cell)
    if len(key) > 1 or key.isdecimal():
        key = names.normalize_case(key)
    if key[:1].isalpha():
        return cells.BOOLEAN_DIGITS.get(key, key)
    return key[:-2] if _INTEGER_AS_FLOAT.fullmatch(key) else dates.get_date_key(key)


def get_identifier_key(cell: str) -> str:
    """Return `get_category_key(cell)`, but compare numbers by value: `007` equals `7`."""
    if _PLAIN_IDENTIFIER.fullmatch(cell):  # fast path with the same result
        return cell.lower()
    key = get_category_key(cell)
    if names.NUMBER.fullmatch(key):
        return f"{Decimal(key).normalize(Context(len(key))):f}"
    return key or cell


def get_number_key(cell: str) -> str:
    """Return `get_identifier_key(cell)`, but also accept a decimal comma and a Unicode minus."""
    return get_identifier_key(cells.normalize_cell(cell).replace(",", "."))


def parse_bit(cell: str) -> int:
    """Return 0 or 1 for a numeric or boolean bit, and -1 for any other value."""
    return {"0": 0, "-0": 0, "1": 1}.get(get_number_key(cell), -1)


def read_categories(
    table: Table,
    column: int,
    trained_categories: Sequence[str] = (),
    get_key: Callable[[str], str] = get_category_key,
) -> TextColumn:
    """Return `column` with one spelling per key.

    The spelling is taken from `trained_categories` if present, and is otherwise the most frequent.
    """
    values, codes = texts = table.read_texts(column)
    if (conflict := dates.find_format_conflict(values, trained_categories)) is not None:
        cell, problem = conflict
        table.raise_cell_error(column, texts.find_first_row(cell), problem)
    keys = [get_key(value) for value in values]
    spellings = {key: name for name in trained_categories if (key := get_key(name))}
    formatted_values = table.format_values(column)
    for index in np.argsort(-np.bincount(codes, minlength=len(values)), kind="stable").tolist():
        value = formatted_values[index]
        # Stored categories are case-folded unless they are one character, so "A." becomes "A".
        spellings.setdefault(keys[index], _strip_period(value) if len(value) == 2 else value)
    return TextColumn.from_spellings([spellings[key] for key in keys], codes)


def find_category_indices(values: list[str], categories: list[str]) -> list[int | None]:
    """Return the index of each value in the stored `categories`, or None if it is absent.

    Without an exact match, "m" matches the category "M", and "1.0" matches "1".
    """
    if not categories:
        return [None] * len(values)
    normalize = normalize_category if "" in categories else normalize_category_case
    indices = names.find_label_indices([normalize(value) for value in values], categories)
    letter_indices = {name.swapcase(): i for i, name in enumerate(categories) if len(name) == 1}
    return [
        letter_indices.get(value) if index is None else index
        for value, index in zip(values, indices, strict=True)
    ]


def _strip_period(cell: str) -> str:
    return cell[:-1] if len(cell) > 1 and cell[-1] == "." and cell[-2] != "." else cell
