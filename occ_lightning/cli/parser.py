"""The subcommand table, the base argument parser, and the mapping from argument names to flags."""

import argparse
import re
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

from occ_lightning import __version__


class Subcommand(NamedTuple):
    """A subcommand. `module`, in this package, defines `run(name, description, arguments)`."""

    module: str
    description: str


SUBCOMMANDS = {
    "fit": Subcommand("train", "Train a classifier, then test its best epoch."),
    "validate": Subcommand("train", "Evaluate a checkpoint on its validation data."),
    "test": Subcommand("train", "Evaluate a checkpoint on test data."),
    "predict": Subcommand("train", "Write a checkpoint's predictions for images or a table."),
    "export": Subcommand("train", "Write a checkpoint as one ONNX or .pt2 file, for deployment."),
    "compare": Subcommand("compare", "Compare codes and losses on a data set, statistically."),
    "codes": Subcommand("codes", "List, show, fit or save the codes for a number of classes."),
    "bench": Subcommand("bench", "Benchmark the kernel against eager and compiled PyTorch."),
    "info": Subcommand("info", "Report which kernels are built and in use."),
}

# The flags of the running subcommand. Its parser sets them before it parses.
active_flags: ContextVar[Sequence[str]] = ContextVar("active_flags", default=())


class UsageError(ValueError):
    """An invalid command line. `main` returns exit status 2 for it."""


class Parser(argparse.ArgumentParser):
    """An argument parser that raises a one-line `UsageError` instead of printing the usage."""

    def parse_args(self, *args: Any, **kwargs: Any) -> Any:
        active_flags.set(get_flags(self))
        return super().parse_args(*args, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def create_root_parser() -> Parser:
    parser = Parser(
        prog="occ",
        description="Train classifiers whose outputs are codewords.",
        epilog="occ COMMAND --help lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, subcommand in SUBCOMMANDS.items():
        commands.add_parser(name, help=subcommand.description)
    return parser


def get_flags(parser: argparse.ArgumentParser) -> list[str]:
    """Return the long flags of `parser`, without jsonargparse's `--list+` variants."""
    flags = (flag for action in parser._actions for flag in action.option_strings)
    return [flag for flag in flags if re.fullmatch(r"--[\w.-]+", flag)]


def replace_names_with_flags(message: str) -> str:
    """Replace each backticked argument name in `message` with the running subcommand's flag.

    Both `test_source` and `data.test_source` become `--data.test_source`. A top-level flag takes
    precedence over a grouped one, and a name that matches no flag is left unchanged.
    """
    flags = {flag.removeprefix("--").replace("-", "_"): flag for flag in active_flags.get()}
    ungrouped_flags = {name.rpartition(".")[2]: flag for name, flag in flags.items()}
    replacements = ungrouped_flags | flags
    return re.sub(r"`([\w.]+)`", lambda match: replacements.get(match[1], match[0]), message)
