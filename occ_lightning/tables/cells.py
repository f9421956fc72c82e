"""Patterns and predicates that classify a single cell."""

import re
from functools import lru_cache

from occ_lightning.names import NUMBER, normalize_case

# Markers that denote a missing value in any column.
MISSING_TEXT_MARKERS = frozenset(
    ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "null", "NULL"]
)
# "None", "?" and "-" denote a missing number, but are valid categories in a text column.
MISSING_NUMBER_MARKERS = (*sorted(MISSING_TEXT_MARKERS), "None", "?", "-")
_NORMALIZED_MARKERS = frozenset(map(normalize_case, MISSING_NUMBER_MARKERS))
BOOLEAN_DIGITS = {"true": "1", "false": "0"}

COMMA_NUMBER = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
# In 1,234 and 1.234, the punctuation may be a thousands separator or a decimal mark.
AMBIGUOUS_COMMA_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
AMBIGUOUS_POINT_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
DATE = re.compile(r"(\d{4}|\d\d?)([./-]) ?\d\d?\2 ?(\d{4}|\d\d?)([ T,]+\d.*|\.)?")
NUMBER_LIST = re.compile(
    rf"[\[({{]\s*{NUMBER.pattern}([,;\s]+({NUMBER.pattern}|\.\.\.))+\s*[\])}}]"
)
# A formatted number, with optional digit grouping, currency symbol or accounting notation.
_NUMBER_LIKE = re.compile(r"[-+(]?[$€£¥]? ?-?\d+([.,' ]\d{2,3})*([.,]\d*)? ?[$€£¥%]?[-)]?")
# A letter before a digit, as in "PC 17599". A quantity with a unit, such as "5 kg", is excluded.
_ALPHANUMERIC_CODE = re.compile(r"[^\W\d_].*\d")


def normalize_cell(cell: str) -> str:
    return normalize_case(cell).replace("\N{MINUS SIGN}", "-")


def is_missing_text(cell: str) -> bool:
    return cell in MISSING_TEXT_MARKERS


@lru_cache(maxsize=1024)
def is_empty(cell: str) -> bool:
    """Return whether `cell` denotes a missing value in a numeric column."""
    return normalize_cell(cell) in _NORMALIZED_MARKERS


@lru_cache(maxsize=1024)
def is_number_like(cell: str) -> bool:
    cell = normalize_cell(cell)
    patterns = NUMBER, COMMA_NUMBER, _NUMBER_LIKE
    return (
        len(cell) < 400
        and any(pattern.fullmatch(cell) for pattern in patterns)
        and not DATE.fullmatch(cell)
    )


def has_decimal_point(cell: str) -> bool:
    """Return True for `0.125` and `93.4`, but False for `93.400`, which may be grouped digits."""
    has_point = "." in cell and NUMBER.fullmatch(cell)
    return bool(has_point) and not AMBIGUOUS_POINT_NUMBER.fullmatch(cell)


def is_alphanumeric_code(cell: str) -> bool:
    return not is_number_like(cell) and bool(_ALPHANUMERIC_CODE.search(cell[:100]))
