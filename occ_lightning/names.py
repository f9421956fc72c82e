"""Normalization, matching, sorting and formatting of class, column and file names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_CACHE_SIZE = 1 << 14  # a column's categories are compared at several stages of loading
_ISO_DATE = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[ Tt](\d\d?:.*))?")


def normalize_name(name: object) -> str:
    """Return `name` as NFC-normalized text without surrounding whitespace."""
    return unicodedata.normalize("NFC", str(name)).strip()


@lru_cache(maxsize=_CACHE_SIZE)
def normalize_case(name: str) -> str:
    """Return a key that is equal for names that differ only in case, width or whitespace."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


@lru_cache(maxsize=_CACHE_SIZE)
def normalize_iso_date(text: str) -> str | None:
    """Return the canonical form of a year-first date or datetime, or None for other text."""
    if not (match := _ISO_DATE.fullmatch(text)):
        return None
    year, month, day, time = match.groups("0:00")
    hour, minutes = time.upper().replace(" UTC", "Z").split(":", 1)
    try:
        value = datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2} {hour:0>2}:{minutes}")
        return str(value.astimezone(UTC) if value.tzinfo else value)
    except ValueError, OverflowError:
        return None


def canonicalize_label(label: str) -> Decimal | str:
    """Return a key that is equal for "1" and "1.0", for "Cat" and "cat", and for equal dates.

    Single characters keep their case, so "A" and "a" differ.
    """
    if NUMBER.fullmatch(label):
        return Decimal(label)
    return normalize_iso_date(label) or (normalize_case(label) if len(label) > 1 else label)


def are_numbers(labels: Iterable[str]) -> bool:
    return all(NUMBER.fullmatch(label) for label in labels)


def get_natural_sort_key(name: str) -> tuple[list[str | tuple[int, str]], str]:
    """Return a sort key that orders "2.png" before "10.png"."""
    tokens = re.split(r"0*([0-9]+)", name)
    return [(len(token), token) if i % 2 else token for i, token in enumerate(tokens)], name


def sort_labels(labels: Sequence[str]) -> list[str]:
    if are_numbers(labels):
        return sorted(labels, key=Decimal)
    return sorted(labels, key=get_natural_sort_key if re.search("[0-9]", "".join(labels)) else None)


def find_label_indices(labels: Sequence[str], candidates: Sequence[str]) -> list[int | None]:
    """Return each label's index in `candidates`, or None if it has no match.

    Without an exact match, use the only candidate with the same `canonicalize_label` key.
    """
    exact_indices = {name: index for index, name in enumerate(candidates)}
    if all(label in exact_indices for label in labels):
        return [exact_indices[label] for label in labels]
    keys = [canonicalize_label(name) for name in candidates]
    counts = Counter(keys)
    canonical_indices = {key: index for index, key in enumerate(keys) if counts[key] == 1}
    return [
        exact_indices[label]
        if label in exact_indices
        else canonical_indices.get(canonicalize_label(label))
        for label in labels
    ]


def match_class_names(
    expected: Sequence[str], actual: Sequence[str], expected_source: str, actual_source: str
) -> list[int]:
    """Return the index in `actual` of each class in `expected`, and raise if the sets differ.

    The error message refers to the two as `expected_source` and `actual_source`.
    """
    indices = find_label_indices(expected, actual)
    missing = [name for name, index in zip(expected, indices, strict=True) if index is None]
    unexpected = [actual[index] for index in sorted(set(range(len(actual))) - set(indices))]
    if missing or unexpected:
        raise ValueError(
            f"{actual_source} and {expected_source} must have the same classes. "
            f"Only in {expected_source}: {format_list(missing) or 'none'}. "
            f"Only in {actual_source}: {format_list(unexpected) or 'none'}"
        )
    return [index for index in indices if index is not None]


def create_index_names(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(names: Sequence[str], maximum: int = 12) -> str:
    return ", ".join(names[:maximum]) + (", ..." if len(names) > maximum else "")
