"""Parsing and comparison of dates and durations stored as text."""

import re
from collections.abc import Sequence

from occ_lightning import names
from occ_lightning.tables import cells

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
# Day and month in either order, then the year, then an optional time.
_LOCAL_DATE = re.compile(
    rf"(?P<date>(?P<first>\d\d?)[./-] ?(?P<second>\d\d?)([./-] ?\d{{4}}|/\d\d)"
    rf"|(\d\d?[ .-]+{_MONTH}|{_MONTH} \d\d?),?[ -](\d{{4}}|\d\d))([ ,]+\d\d?:.*|\.)?",
    re.IGNORECASE,
)
_MIDNIGHT = re.compile(r",? \+?0?0:00(:00(\.0+)?)?$")
_LEADING_ZERO = re.compile(r"(?<![\d:])0(?=\d(?!\d))")
_SERIAL_DATE = re.compile(r"\d{5,}(\.\d+)?")
# The formats of pandas and `timedelta`: "2 days", "-1 days +23:00:00", "1 day, 2:03:04.5".
_DURATION = re.compile(
    r"(?=.)(?:(-?\d{1,9}) days?,? ?\+?)?(?:(\d{1,9}):(\d\d):(\d\d(?:\.\d+)?))?", re.IGNORECASE
)


def get_date_key(cell: str) -> str:
    """Return a key shared by equal dates or durations in one format, or other text unchanged."""
    if iso_date := names.normalize_iso_date(cell):
        return iso_date
    if _LOCAL_DATE.fullmatch(cell) or is_duration(cell):
        return _LEADING_ZERO.sub("", _MIDNIGHT.sub("", cell))
    return cell


def is_duration(cell: str) -> bool:
    """Return whether `cell` is a duration with a day count. `08:30:00` may be a time of day."""
    return "day" in cell and bool(_DURATION.fullmatch(cell))


def parse_seconds(cell: str) -> float | None:
    """Return a duration in seconds, NaN for an empty cell, or None for any other text."""
    if match := _DURATION.fullmatch(cell):
        days, hours, minutes, seconds = match.groups("0")
        return 60 * (60 * (24 * int(days) + int(hours)) + int(minutes)) + float(seconds)
    return float("nan") if cell == "NaT" or cells.is_empty(cell) else None


def find_format_conflict(
    values: Sequence[str], trained_values: Sequence[str]
) -> tuple[str, str] | None:
    """Return a date whose format differs from the reference dates, and an error description.

    The reference is `trained_values`, or `values` if there are none. `01/02/2020` is never
    converted, since it may be either of two days.
    """
    reference_values = [
        cell for cell in trained_values or values if cell not in cells.MISSING_TEXT_MARKERS
    ]
    sample = reference_values[:200]
    examples = [cell for cell in sample if _get_format(cell)]
    if 2 * len(examples) <= len(sample):
        return None
    example = max(examples, key=lambda cell: _get_day_index(cell) is not None)
    expected_format, day_index = _get_format(example), _get_day_index(example)
    are_serial = all(
        cell in cells.MISSING_TEXT_MARKERS or _SERIAL_DATE.fullmatch(cell) for cell in values
    )
    for cell in values:
        if (
            _get_format(cell) not in (None, expected_format)
            or (day_index is not None and _get_day_index(cell) not in (None, day_index))
            or (are_serial and cell not in cells.MISSING_TEXT_MARKERS)
        ):
            source = "the training data" if trained_values else "the column"
            return cell, (
                f"{cell!r} is not in the date format of {example!r} in {source}; write all dates "
                "in one format, either all with a time zone or all without"
            )
    return None


def _get_format(cell: str) -> str | None:
    if iso_date := names.normalize_iso_date(cell):
        return "ISO with time zone" if "+" in iso_date else "ISO"
    if match := _LOCAL_DATE.fullmatch(cell):
        return re.sub(r"\d\d?", "0", re.sub("[a-z]+", "month", match["date"].lower()))
    return None


def _get_day_index(cell: str) -> int | None:
    """Return 0 for a day-first date, 1 for a month-first date, or None if no field exceeds 12."""
    if (match := _LOCAL_DATE.fullmatch(cell)) and match["first"]:
        return 0 if int(match["first"]) > 12 else 1 if int(match["second"]) > 12 else None
    return None
