"""The list syntax that all subcommands accept: `a,b`, `[a,b]` or `a b`."""

import json
from collections.abc import Collection, Sequence

from occ_lightning.validation import split_list


def normalize_list_arguments(
    arguments: Sequence[str],
    flags: Collection[str],
    cumulative_flags: Collection[str] = (),
    as_json: bool = True,
) -> list[str]:
    """Return `arguments` with the values of each of `flags` in the parser's list syntax.

    Args:
        arguments: The command-line arguments.
        flags: The flags that take a list.
        cumulative_flags: The flags for which a repetition extends the list instead of replacing it.
        as_json: Whether to emit one JSON array, whose quotes stop YAML converting `007` and `yes`,
            or one argument per item, for `nargs="+"`.
    """
    normalized, remaining = [], list(arguments)
    previous_items: dict[str, list[str]] = {}
    while remaining:
        argument = remaining.pop(0)
        flag, separator, value = argument.partition("=")
        if flag not in flags:
            normalized.append(argument)
            continue
        values = [value] if separator else []
        while remaining and not _is_flag(remaining[0]) and not _is_complete_list(values):
            values.append(remaining.pop(0))
        if values in ([], ["null"], ["balanced"]) or values[0].startswith("{"):
            # Not a list: no value, None, or the string or mapping form of `class_weight`.
            normalized.append(f"{flag}={' '.join(values)}" if values else flag)
        else:
            has_commas = len(values) == 1 or values[0].startswith("[") or values[0].endswith(",")
            items = split_list(" ".join(values)) if has_commas else values
            if flag in cumulative_flags:
                items = list(dict.fromkeys([*previous_items.get(flag, ()), *items]))
                previous_items[flag] = items
            normalized += (
                [f"{flag}={json.dumps(items, ensure_ascii=False)}"] if as_json else [flag, *items]
            )
    return normalized


def _is_flag(argument: str) -> bool:
    return argument.startswith("--") or argument in ("-h", "-c")


def _is_complete_list(values: list[str]) -> bool:
    """Return whether `values` form a closed list, so that the next argument is positional."""
    text = " ".join(values)
    if text.startswith(("[", "{")):
        return text.endswith(("]", "}"))
    return bool(values) and "," in values[0] and not text.endswith(",")
