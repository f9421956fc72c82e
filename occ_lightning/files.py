"""Local and fsspec paths, and atomic file writes."""

import io
import os
import re
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from upath import UPath

type AnyPath = Path | UPath

_PARTIAL_FILE_GLOB = f".*.{'[0-9a-f]' * 8}.partial"


def parse_path(location: str | os.PathLike[str] | AnyPath) -> AnyPath:
    """Return a `UPath` for a remote URL, and otherwise a `Path` with `~` expanded."""
    if not isinstance(location, str | os.PathLike):
        return location
    text = re.sub("^(file|local)://", "", os.fspath(location))
    if not re.match(r"[\w+:]{2,}://", text):
        return Path(text).expanduser()

    from upath import UPath  # Imported lazily, since it loads fsspec.

    return UPath(text)


def parse_local_path(name: str, location: str | os.PathLike[str]) -> Path:
    """Parse `location`, the value of the argument `name`, and raise if it is a remote URL."""
    if not isinstance(path := parse_path(location), Path):
        raise ValueError(f"`{name}` must be a local path, got the URL {location}")
    return path


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "occ_lightning"


@contextmanager
def write_atomically(path: AnyPath) -> Iterator[BinaryIO]:
    """Yield a temporary file that is renamed to `path` on success.

    A crash at any point leaves either the old file or the new one. A remote file is buffered and
    uploaded in one call, which is atomic on an object store.
    """
    if not isinstance(path, Path):
        yield (buffer := io.BytesIO())
        path.fs.pipe_file(path.path, buffer.getvalue())
        return
    path = path.resolve()  # Replace a symlink's target, not the symlink.
    partial_path = path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:8]}.partial")
    remove_partial_files(path.parent)
    with add_path_to_errors(path, partial_path), ExitStack() as stack:
        with suppress(OSError):  # Some network file systems do not support locks.
            stack.enter_context(_lock_directory(path.parent, exclusive=False))
        stack.callback(partial_path.unlink, missing_ok=True)
        with partial_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)


def write_text(path: AnyPath, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def remove_partial_files(directory: Path) -> None:
    """Remove the temporary files of killed writers, unless a writer holds `directory`'s lock."""
    with suppress(OSError), _lock_directory(directory, exclusive=True):
        for partial_path in directory.glob(_PARTIAL_FILE_GLOB):
            partial_path.unlink()


@contextmanager
def add_path_to_errors(path: AnyPath, temporary_path: Path | None = None) -> Iterator[None]:
    """Report `path` in an `OSError` that names `temporary_path` or no file, such as ENOSPC."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(temporary_path)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextmanager
def _lock_directory(directory: Path, exclusive: bool) -> Iterator[None]:
    """Lock `directory` in shared mode, or in non-blocking exclusive mode if `exclusive`.

    The OS releases the lock on process exit.
    """
    if sys.platform == "win32":  # Windows cannot delete an open file, so no lock is needed.
        yield
        return
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
        try:
            yield
        finally:
            # Unlock explicitly, since a forked worker may hold a duplicate of `descriptor`.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)
