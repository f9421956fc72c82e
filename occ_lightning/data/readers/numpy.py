"""Reads .npz and .npy files, with unpickling disabled."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from occ_lightning.data.raw import RawDataset, ReadOptions, UnlabeledInputs
from occ_lightning.data.readers.in_memory import read_array_inputs, read_arrays
from occ_lightning.names import format_list

MAX_BYTES = 8 << 30
# Each row or string takes tens of bytes in memory, even if its item size in the file is 0.
MAX_ROWS = MAX_STRINGS = 1 << 27
_SPLIT_BY_SUFFIX = {
    "train": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
}


def is_numpy_file(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy") and path.is_file()


def read_npz(path: Path, options: ReadOptions) -> RawDataset:
    array_pairs = {}
    with _open_arrays(path) as arrays:
        unread_keys = {key.lower(): key for key in arrays}
        for suffix, split in _SPLIT_BY_SUFFIX.items():
            x_key, y_key = unread_keys.get(f"x_{suffix}"), unread_keys.get(f"y_{suffix}")
            if x_key and y_key:
                array_pairs[split] = arrays[x_key], arrays[y_key]
                del unread_keys[x_key.lower()], unread_keys[y_key.lower()]
            elif y_key or (x_key and split != "test"):  # an unlabeled x_test is skipped
                raise ValueError(
                    f"the file has only one of x_{suffix} and y_{suffix}: {x_key or y_key}"
                )
        if not array_pairs:
            raise ValueError(
                "expected an .npz file of x_train and y_train, and optionally x_val, y_val, "
                f"x_test and y_test, got {format_list(list(arrays))}"
            )
    splits = {
        name: read_arrays(x, y, f"the {name} split of {path}", options)
        for name, (x, y) in array_pairs.items()
    }
    return RawDataset(
        train=splits.get("train"),
        test=splits.get("test"),
        val=splits.get("val"),
        note=f"Skipped the arrays {format_list([*unread_keys.values()])}." if unread_keys else "",
        is_undivided=list(splits) == ["train"],
    )


def read_numpy_inputs(path: Path, options: ReadOptions) -> UnlabeledInputs:
    with _open_arrays(path) as arrays:
        keys = [key for key in arrays if len(arrays) == 1 or key.lower() == "x_test"]
        if not keys:
            raise ValueError(f"expected one array, or x_test, got {format_list(list(arrays))}")
        values = arrays[keys[0]]
    inputs = read_array_inputs(values, str(path), options)
    return UnlabeledInputs(
        inputs, range(1, len(inputs) + 1), note="Read x_test." if len(arrays) > 1 else ""
    )


@contextmanager
def _open_arrays(path: Path) -> Iterator[dict[str, NDArray[Any]]]:
    """Yield the arrays in `path` by name. The arrays of an .npz file are loaded lazily."""
    try:
        with path.open("rb") as file:
            # np.load would report any other signature as a pickle.
            if not (signature := file.read(6)).startswith((b"PK", npy.MAGIC_PREFIX)):
                raise ValueError(f"it is not a NumPy file (its first bytes are {signature!r})")
            _validate_size(file, path.stat().st_size)
            file.seek(0)
            content = np.load(file, allow_pickle=False)
            yield {"one unnamed array": content} if isinstance(content, np.ndarray) else content
    except (ValueError, EOFError, MemoryError, TokenError, zlib.error, zipfile.BadZipFile) as error:
        cause = str(error)
        if "allow_pickle" in cause:
            cause = (
                "it contains pickled Python objects, which could execute code. Save numeric or "
                "string arrays, such as np.asarray(labels, dtype=str)"
            )
        raise ValueError(f"cannot read {path}: {cause}") from error


def _validate_size(file: IO[bytes], file_size: int) -> None:
    """Enforce the size limits from the zip directory and the array headers, reading no data."""
    if not zipfile.is_zipfile(file):
        _validate_byte_count(file_size)
        return _validate_header(file, "the array")
    with zipfile.ZipFile(file) as archive:
        _validate_byte_count(sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            with archive.open(member) as content:
                _validate_header(content, member.filename.removesuffix(".npy"))


def _validate_byte_count(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise ValueError(
            f"it contains {byte_count:,} bytes, more than the limit of {MAX_BYTES >> 30} GiB"
        )


def _validate_header(file: IO[bytes], name: str) -> None:
    file.seek(0)
    if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
        return
    file.seek(0)
    read_header = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    shape, _, dtype = read_header(file)
    if dtype.kind in "SUV" and math.prod(shape) > MAX_STRINGS:
        raise ValueError(
            f"{name} has shape {shape} and dtype {dtype}, over the limit of {MAX_STRINGS:,} strings"
        )
    if shape and shape[0] > MAX_ROWS:
        raise ValueError(f"{name} has shape {shape}, over the limit of {MAX_ROWS:,} rows")
