"""The `occ` command line: argument parsing and console output for each subcommand.

A subcommand's module, and therefore torch, is imported only when that subcommand runs.
"""

import importlib
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from occ_lightning.cli.parser import (
    SUBCOMMANDS,
    UsageError,
    create_root_parser,
    replace_names_with_flags,
)

if TYPE_CHECKING:
    from occ_lightning.cli.train import CodeCLI

__all__ = ["CodeCLI", "main"]

if not TYPE_CHECKING:  # A visible `__getattr__` would make type checkers accept any attribute.

    def __getattr__(name: str) -> Any:
        if name != "CodeCLI":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.train").CodeCLI


def main(argv: Sequence[str] | None = None) -> int:
    """Run `occ` with `argv` (default: `sys.argv[1:]`) and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        name = create_root_parser().parse_args(arguments[:1]).command
        module, description = SUBCOMMANDS[name]
        importlib.import_module(f"{__name__}.{module}").run(name, description, arguments[1:])
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. Redirect stdout so that the final flush
        # succeeds.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, TypeError, IndexError, OSError, ImportError) as error:
        if os.environ.get("OCC_TRACEBACK"):
            raise
        print("occ: error:", *replace_names_with_flags(str(error)).split(), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    return 0
