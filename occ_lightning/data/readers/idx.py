"""Reads IDX files, the format of MNIST, Fashion-MNIST, KMNIST and EMNIST."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Sequence
from io import BufferedIOBase
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from occ_lightning.data.labels import Labels
from occ_lightning.data.preprocessing.arrays import ArrayInputs
from occ_lightning.data.raw import RawDataset, RawSplit, UnlabeledInputs
from occ_lightning.data.spec import ImagePreprocessor
from occ_lightning.tables import TABLE_SUFFIXES

MAX_BYTES = 8 << 30  # the largest EMNIST file is 0.5 GiB
_FILE_NAME_PATTERN = re.compile(
    r"(?:.*[-_])?(?P<split>train|t10k|test)[-_](?P<content>images|labels)"
    r"[-_.]idx[13][-_]ubyte(?:\.gz)?",
    re.IGNORECASE,
)


def is_idx_file(path: Path) -> bool:
    name = path.name.lower()
    return bool(re.search(r"idx\d|ubyte|\.idx(\.gz)?$", name)) and not name.endswith(TABLE_SUFFIXES)


def read_idx_directory(
    directory: Path, prefix: str = "", class_names: Sequence[str] = ()
) -> RawDataset:
    """Read the training and test splits in `directory`. Either split may be absent.

    Only files whose names start with `prefix` are read. `class_names[i]` names the label `i`.
    """
    files = find_idx_files(directory, prefix)
    return RawDataset(
        _read_split(files, "train", class_names), _read_split(files, "test", class_names)
    )


def read_idx_images(path: Path) -> UnlabeledInputs:
    images, style = read_idx(path, 3), None
    if path.name.lower().startswith("emnist"):  # EMNIST images are column-major
        images, style = np.ascontiguousarray(images.transpose(0, 2, 1)), "emnist"
    preprocessor = ImagePreprocessor(handwriting=style)
    inputs = ArrayInputs(torch.from_numpy(images).unsqueeze(1), str(path), preprocessor)
    return UnlabeledInputs(inputs, range(1, len(images) + 1))


def read_idx(path: Path, ndim: int) -> NDArray[np.uint8]:
    """Read a uint8 IDX file with `ndim` dimensions. A .gz file is decompressed."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            return _parse_idx(file, ndim)
    except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _parse_idx(file: BufferedIOBase, ndim: int) -> NDArray[np.uint8]:
    magic = bytes([0, 0, 8, ndim])  # 8 is the type code of uint8
    header = file.read(4 + 4 * ndim)
    if not header.startswith(magic) or len(header) < 4 + 4 * ndim:
        raise ValueError(
            f"expected the header of a {ndim}-dimensional uint8 IDX file, got {header!r}"
        )
    shape = struct.unpack(f">{ndim}I", header[4:])
    byte_count = math.prod(shape)
    if not 0 < byte_count <= MAX_BYTES:
        raise ValueError(
            f"the header declares shape {shape}, but the data size must be from 1 byte "
            f"to {MAX_BYTES >> 30} GiB"
        )
    # Read in chunks, so that an oversized header cannot cause a large allocation.
    content = bytearray()
    while len(content) <= byte_count and (chunk := file.read(1 << 20)):
        content += chunk
    if len(content) != byte_count:
        problem = "truncated" if len(content) < byte_count else "too long"
        raise ValueError(f"the file is {problem}: the header declares {byte_count:,} bytes of data")
    return np.frombuffer(content, np.uint8).reshape(shape)


def find_idx_files(directory: Path, prefix: str = "") -> dict[tuple[str, str], Path]:
    """Return the IDX files in `directory`, by keys such as ("train", "images")."""
    files: dict[tuple[str, str], Path] = {}
    for path in sorted(directory.glob(f"{prefix}*")):
        match = _FILE_NAME_PATTERN.fullmatch(path.name)
        if not match or path.name.startswith(".") or not path.is_file():
            continue
        split = "train" if match["split"].lower() == "train" else "test"
        first_path = files.setdefault((split, match["content"].lower()), path)
        # torchvision keeps each .gz file next to its extracted copy, which sorts first.
        if path.name not in (first_path.name, f"{first_path.name}.gz"):
            raise ValueError(
                f"{directory} contains both {first_path.name} and {path.name}; "
                "use one directory per dataset"
            )
    return files


def _read_split(
    files: dict[tuple[str, str], Path], split: str, class_names: Sequence[str]
) -> RawSplit | None:
    images_path, labels_path = files.get((split, "images")), files.get((split, "labels"))
    if images_path is None and labels_path is None:
        return None
    if images_path is None or labels_path is None:
        missing = "labels" if images_path else "images"
        raise FileNotFoundError(
            f"{images_path or labels_path} has no {missing} file in the same directory"
        )
    images, labels = read_idx_images(images_path).inputs, read_idx(labels_path, 1)
    if len(images) != len(labels):
        raise ValueError(
            f"{images_path} contains {len(images):,} images, "
            f"but {labels_path.name} contains {len(labels):,} labels"
        )
    values, codes = np.unique(labels, return_inverse=True)
    label_names = [class_names[value] if class_names else str(value) for value in values.tolist()]
    return RawSplit(
        images, Labels(label_names, codes, str(labels_path), is_ordered=True, is_categorical=True)
    )
