"""Repeated reading of an optionally compressed text file."""

import csv
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from fsspec.implementations.local import LocalFileSystem

MAX_BYTES = 8 << 30
MAX_DECOMPRESSED_BYTES = 2 << 30
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")
# The magic bytes of formats that are not text, with a description for the error message.
_UNSUPPORTED_SIGNATURES = {
    b"PK\x03\x04": "an Excel workbook, a PyTorch file or another ZIP archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x89HDF": "an HDF5 file",
    b"ARROW1": "a Feather file",
    b"SQLite format": "an SQLite database",
    b"%PDF": "a PDF document",
    b"MATLAB": "a MATLAB file",
    b"\x80": "a pickle",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"7z\xbc\xaf": "a 7-Zip archive",
    b"\x1f\x8b": "compressed with gzip, but its name does not end in .gz",
    b"PAR1\x15": "a Parquet file, but its name does not end in .parquet",
    b"\x93NUMPY": "a NumPy array, but its name does not end in .npy",
}


class TextFile:
    def __init__(self, path: Path) -> None:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(
                f"{path} has {path.stat().st_size:,} bytes, which is larger than the limit of "
                f"{MAX_BYTES >> 30} GiB for a table"
            )
        self.path = path
        self._decompressed_bytes = (
            _decompress_file(path) if path.suffix.lower() in COMPRESSED_SUFFIXES else None
        )
        with self._open_binary() as file:
            magic_bytes = file.read(16)
        for signature, description in _UNSUPPORTED_SIGNATURES.items():
            if magic_bytes.startswith(signature):
                raise ValueError(
                    f"cannot read {path}: it is {description}. Save it as CSV, Parquet or .npz"
                )

    @contextmanager
    def open_text(self) -> Iterator[TextIO]:
        try:
            with io.TextIOWrapper(self._open_binary(), "utf-8-sig") as file:
                yield file
        except UnicodeDecodeError as error:
            raise ValueError(f"{self.path} is not UTF-8 text; save it as CSV UTF-8") from error
        except csv.Error as error:
            raise ValueError(f"{self.path} is not a CSV table: {error}") from error

    def count_trailing_blank_lines(self) -> int:
        """Return the number of blank lines within the last 64 bytes."""
        with self._open_binary() as file:
            file.seek(max(0, file.seek(0, io.SEEK_END) - 64))
            tail = file.read()
        return max(0, len(tail[len(tail.rstrip(b"\r\n")) :].splitlines()) - 1)

    def contains_pattern(self, pattern: re.Pattern[bytes]) -> bool:
        """Return whether `pattern` matches within any line."""
        with self._open_binary() as file:
            chunks = iter(lambda: file.read(1 << 20) + file.readline(), b"")
            return any(map(pattern.search, chunks))

    def get_pandas_source(self) -> Path | io.BytesIO:
        """Return the path if possible, so that pandas can read a large file on several threads."""
        return (
            self.path.absolute()
            if self._decompressed_bytes is None
            else io.BytesIO(self._decompressed_bytes)
        )

    def _open_binary(self) -> io.BufferedReader | io.BytesIO:
        return (
            self.path.open("rb")
            if self._decompressed_bytes is None
            else io.BytesIO(self._decompressed_bytes)
        )


def _decompress_file(path: Path) -> bytes:
    content = io.BytesIO()
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                members = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
            if len(members) != 1:
                raise ValueError(
                    f"Expected one file in {path}, got {len(members)} entries; extract the archive "
                    "and pass the path of the table"
                )
        with LocalFileSystem().open(str(path), compression="infer") as file:
            while chunk := file.read(1 << 24):
                if content.tell() + len(chunk) > MAX_DECOMPRESSED_BYTES:
                    raise ValueError(
                        f"{path} decompresses to more than the limit of "
                        f"{MAX_DECOMPRESSED_BYTES >> 30} GiB for a compressed table; decompress it "
                        "first"
                    )
                content.write(chunk)
    except (
        OSError,
        EOFError,
        RuntimeError,
        zlib.error,
        lzma.LZMAError,
        zipfile.BadZipFile,
    ) as error:
        raise ValueError(f"cannot decompress {path}: {error}") from error
    return content.getvalue()
