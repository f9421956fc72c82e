"""Validates arguments and optional packages, and normalizes options to plain values."""

import csv
import inspect
import math
import numbers
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum
from importlib.util import find_spec
from typing import Any


def validate_choice(name: str, value: Any, choices: Collection[str]) -> str:
    value = value.value if isinstance(value, Enum) else value
    if not isinstance(value, str) or value not in choices:
        raise create_choice_error(name, value, choices)
    return str(value)


def create_choice_error(name: str, value: object, choices: Collection[str]) -> ValueError:
    return ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def validate_integer(name: str, value: Any, minimum: int, maximum: float = math.inf) -> int:
    return int(_validate_range(name, value, numbers.Integral, minimum, maximum))


def validate_seed(value: Any, name: str = "seed") -> int:
    return validate_integer(name, value, 0, 2**32 - 1)


def validate_real(name: str, value: Any, minimum: float, maximum: float = math.inf) -> float:
    return float(_validate_range(name, value, numbers.Real, minimum, maximum))


def validate_boolean(_name: str, value: Any) -> bool:
    return bool(value)


def validate_count_or_fraction(name: str, value: Any) -> int | float:
    """Return an integral `value`, even 40.0, as an int count, or else a fraction from 0 to 1."""
    is_count = validate_real(name, value, 0).is_integer()
    return int(value) if is_count else validate_real(name, value, 0, 1)


def split_list(text: str) -> list[str]:
    """Parse `a,b` or `[a,b]`. An item that contains a comma must be in double quotes."""
    text = text.strip()
    text = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    items = [item.strip() for item in next(csv.reader([text], skipinitialspace=True))]
    return [item[1:-1] if len(item) > 2 and item[0] == item[-1] == "'" else item for item in items]


def validate_unique_list(name: str, values: Any, convert: Callable[[Any], Any]) -> list[Any]:
    """Convert an iterable, a comma-separated string or one item to a list of unique items."""
    if isinstance(values, str):
        values = split_list(values)
    items = [convert(item) for item in (values if isinstance(values, Iterable) else [values])]
    if len(set(items)) < len(items):
        raise ValueError(f"{name} names {Counter(items).most_common(1)[0][0]!r} more than once")
    return items


def filter_init_arguments(cls: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `values` that `cls` accepts, directly or through `**kwargs`."""
    names: set[str] = set()
    for base in (base for base in cls.__mro__ if "__init__" in vars(base)):
        parameters = inspect.signature(vars(base)["__init__"]).parameters
        names |= parameters.keys()
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            break
    return {name: value for name, value in values.items() if name in names}


def apply_optional(convert: Callable[[Any], Any], value: Any) -> Any:
    return None if value is None else convert(value)


def _validate_range(
    name: str, value: Any, number_type: type, minimum: float, maximum: float
) -> Any:
    number: Any = value.value if isinstance(value, Enum) else value
    type_name = "an integer" if number_type is numbers.Integral else "a number"
    limits = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
    message = f"{name} must be {type_name} {limits}, not {number!r}"
    if isinstance(number, bool) or not issubclass(type(number), number_type):
        raise TypeError(message)
    if not (math.isfinite(number) and minimum <= number <= maximum):
        raise ValueError(message)
    return number


def require_packages(feature: str, *packages: str) -> None:
    """Raise `ModuleNotFoundError` with the install command if any of `packages` is missing."""
    if missing := " ".join(package for package in packages if find_spec(package) is None):
        raise ModuleNotFoundError(f"{feature} requires {missing}; run: pip install {missing}")
