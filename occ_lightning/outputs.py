"""The overwrite policy for output files.

A command may replace its own unmodified output. A Kaggle submission is indistinguishable from a
user's file of labels, and neither CSV nor that format permits a marker, so each output's digest is
recorded in the cache directory.
"""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from occ_lightning.files import get_cache_directory


def validate_output_path(
    name: str,
    path: Path,
    command: str,
    *,
    overwrite: bool,
    inputs: Iterable[object] = (),
    header_pattern: bytes | None = None,
) -> None:
    """Raise `ValueError` unless `command` can write `path` without data loss.

    Args:
        name: The argument that holds `path`, for error messages.
        path: The file to write.
        command: The writing command, as passed to `record_output`.
        overwrite: Whether any file other than an input may be replaced.
        inputs: The files and directories that the command or its model has read. Values that are
            not paths are ignored.
        header_pattern: A regular expression that matches the first 4 KiB of this command's outputs
            only. It is used if no digest is recorded for `path`.
    """
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise ValueError(f"`{name}` must be a file in an existing directory, got {path}")
    if not path.exists():
        return
    is_previous_output = _is_previous_output(path, command, header_pattern)
    input_paths = (Path(value) for value in inputs if isinstance(value, str | os.PathLike))
    for input_path in filter(Path.exists, input_paths):
        is_inside_input = input_path.resolve() in path.resolve().parents
        if path.samefile(input_path) or (is_inside_input and not is_previous_output):
            raise ValueError(
                f"`{name}` {path} is an input and cannot be overwritten; choose another path"
            )
    if not (overwrite or is_previous_output or path.stat().st_size == 0):
        raise ValueError(
            f"`{name}` {path} exists and is not an unmodified output of occ {command}; "
            "choose another path, or set `overwrite`"
        )


def record_output(path: Path, command: str) -> None:
    digest_path = _get_digest_path(path, command)
    with suppress(OSError):  # Without a recorded digest, the next write requires `overwrite`.
        digest_path.parent.mkdir(parents=True, exist_ok=True)
        digest_path.write_bytes(_compute_digest(path))


def _is_previous_output(path: Path, command: str, header_pattern: bytes | None) -> bool:
    with suppress(OSError):
        return _get_digest_path(path, command).read_bytes() == _compute_digest(path)
    with path.open("rb") as file:
        return bool(header_pattern and re.match(header_pattern, file.read(1 << 12)))


def _get_digest_path(path: Path, command: str) -> Path:
    name = hashlib.sha256(os.fsencode(f"{command} {path.resolve()}")).hexdigest()[:32]
    return get_cache_directory() / "outputs" / name


def _compute_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
