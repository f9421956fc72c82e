"""Creation of run directories, and lookup of the checkpoints in them."""

import os
import re
from pathlib import Path

from occ_lightning.codes import Codebook
from occ_lightning.data import DataSpec
from occ_lightning.files import AnyPath, parse_path, remove_partial_files

DEFAULT_ROOT = "runs"
BEST_FILENAME, LAST_FILENAME = "best.ckpt", "last.ckpt"
UNROUNDED_FILENAME = "best_before_rounding.ckpt"


def create_run_directory(root: AnyPath) -> AnyPath:
    """Create `root/version_N` for the next N. Concurrent local fits get distinct directories."""
    root.mkdir(parents=True, exist_ok=True)
    existing = _list_run_directories(root)
    for directory in existing.values():
        if isinstance(directory, Path):
            remove_partial_files(directory)
    directory = root / f"version_{max(existing, default=-1) + 1}"
    try:
        directory.mkdir()
    except FileExistsError:  # a concurrent fit created `directory` first
        return create_run_directory(root)
    return directory


def find_checkpoint(
    location: str | os.PathLike[str] | AnyPath, root: AnyPath, default_stem: str = "best"
) -> tuple[AnyPath, str]:
    """Resolve `location` to a checkpoint file.

    Args:
        location: A file; a run directory; a directory of runs; or "best" or "last", for that
            checkpoint of the newest run under `root` that has one.
        root: The directory of runs in which "best" and "last" are searched.
        default_stem: The checkpoint that a directory resolves to: "best" or "last".

    Returns:
        The path, and a note for the user that is empty unless a newer run was skipped.
    """
    if location not in ("best", "last"):
        path = parse_path(location)
        if _list_run_directories(path):
            return find_checkpoint(default_stem, path)
        return path / f"{default_stem}.ckpt" if path.is_dir() else path, ""
    filename = f"{location}.ckpt"
    directories = [path for _, path in sorted(_list_run_directories(root).items(), reverse=True)]
    for directory in directories:
        if (path := directory / filename).is_file():
            note = f"The newest run, {directories[0]}, has no {filename}, so this uses {path}."
            return path, "" if directory == directories[0] else note
    raise FileNotFoundError(
        f"`ckpt_path` resolves to no file: no run in {root.absolute()} has a {filename}; "
        "run occ fit first"
    )


def _list_run_directories(root: AnyPath) -> dict[int, AnyPath]:
    entries = root.iterdir() if root.is_dir() else ()
    matches = (re.fullmatch(r"version_(\d+)", path.name) for path in entries)
    return {int(match[1]): root / match[0] for match in matches if match}


def save_codebook(codebook: Codebook, spec: DataSpec, path: Path) -> str:
    """Write `codebook` to `path` with the class names of `spec`, and return the absolute path."""
    Codebook(codebook.matrix, spec.class_names, codebook.output_names).to_csv(path)
    return str(path.absolute())
