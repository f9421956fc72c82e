"""Writing of CSV files, with protection against spreadsheet formula injection."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from occ_lightning import names
from occ_lightning.files import write_atomically

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
# Any text after "=", or a function call, DDE command or sheet reference after "-", "+" or "@".
_EXECUTABLE_FORMULA = re.compile(r"\s*(=.|[-+@].*[(|!])", re.DOTALL)


def escape_formula(value: object) -> str:
    """Return `value` as text, prefixed with an apostrophe if it starts like a formula."""
    text = str(value)
    return f"'{text}" if _requires_escape(text) else text


def validate_no_formula(value: object) -> str:
    """Return `value` as unescaped text, and raise if a spreadsheet could execute it."""
    if _EXECUTABLE_FORMULA.match(text := str(value)):
        raise ValueError(
            f"a spreadsheet could run {text!r} as a formula, and this output format cannot escape "
            "it; rename the value, or set `format` to table"
        )
    return text


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `escape_formula` added, if any."""
    return cell[1:] if cell.startswith("'") and _requires_escape(cell[1:]) else cell


def _requires_escape(text: str) -> bool:
    return text.lstrip("'").startswith(_FORMULA_PREFIXES) and not names.are_numbers([text])


@contextmanager
def open_csv_writer(path: Path) -> Iterator[Any]:
    """Yield a writer that replaces `path` atomically. Escape user text with `escape_formula`."""
    with write_atomically(path) as file:
        text = io.TextIOWrapper(file, "utf-8", errors="backslashreplace", newline="")
        yield csv.writer(text)
        text.detach()


def write_rows(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with open_csv_writer(path) as writer:
        writer.writerows(rows)
