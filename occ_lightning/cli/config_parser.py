"""LightningCLI's argument parser, with one-line errors and suggestions for misspelled options."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any, NoReturn

import yaml
from lightning.pytorch.cli import LightningArgumentParser

from occ_lightning.cli.parser import UsageError

_MIN_SIMILARITY = 0.7
_CHOICE_ERROR = re.compile(r'key "(\S+)":.*Literal\[(.*?)\].*Got value: ([^\n]*)', re.DOTALL)
_UNION_ERROR = re.compile(r'key "(\S+)":.*Union subtypes.*Given value: (.*)', re.DOTALL)


class ConfigParser(LightningArgumentParser):
    """Raises `UsageError` instead of exiting, and rejects duplicate keys in config files.

    Attributes:
        instantiators: The `instantiators` argument of `instantiate`, which LightningCLI omits.
        option_names: The candidates to suggest for an unknown option.
    """

    instantiators: Any = None
    option_names: Sequence[str] = ()

    def instantiate_classes(self, config: Any, *args: Any, **kwargs: Any) -> Any:
        return self.instantiate(config, instantiators=self.instantiators)

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().parse_path(path, *args, **kwargs)
        except UsageError as error:
            message = str(error).replace(' in "<unicode string>",', " at")
            raise UsageError(f"in {path}: {message}") from error

    def parse_string(self, content: str, *args: Any, **kwargs: Any) -> Any:
        config = super().parse_string(content, *args, **kwargs)
        line_numbers: dict[str, int] = {}
        for key, line_number in _iterate_keys(yaml.compose(content, yaml.SafeLoader)):
            if key in line_numbers:  # YAML would silently discard the first value.
                raise UsageError(
                    f"duplicate key {key} on lines {line_numbers[key]} and {line_number}; "
                    "merge the two entries"
                )
            line_numbers[key] = line_number
        return config

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        # Shorten jsonargparse's type errors, which list every type that was tried.
        if match := _CHOICE_ERROR.search(message):
            choices = match[2].replace("'", "")
            message = f"--{match[1]} must be one of {choices}, not {match[3]!r}"
        elif match := _UNION_ERROR.search(message):
            message = f"--{match[1]} cannot be {match[2]}"
        message = message.replace("<class 'collections.abc.Sequence'>", "list, such as [16,32]")
        unknown = re.search(r"(?:unrecognized arguments: (--)|[oO]ption ')([\w.-]+)", message)
        if unknown and (suggestion := self._find_similar_option(unknown[2])):
            message += f"; did you mean {unknown[1] or ''}{suggestion}?"
        command = self.prog.replace(" [options]", "")
        raise UsageError(f"{message} (see {command} --help)") from ex

    def _find_similar_option(self, name: str) -> str | None:
        """Return the option most similar to `name`, ignoring group prefixes, which may be wrong."""

        def compute_similarity(option: str) -> float:
            return SequenceMatcher(None, name.split(".")[-1], option.split(".")[-1]).ratio()

        closest = max(self.option_names, key=compute_similarity, default="")
        is_similar = compute_similarity(closest) >= _MIN_SIMILARITY
        return closest if is_similar and closest != name else None


def _iterate_keys(node: yaml.Node, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Yield the dotted name and the 1-based line number of each mapping key under `node`."""
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        yield f"{prefix}{key.value}", key.start_mark.line + 1
        yield from _iterate_keys(value, f"{prefix}{key.value}.")
