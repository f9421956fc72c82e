"""Dispatches a source to its reader. Add new formats to `SOURCE_READERS` or `INPUT_READERS`."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from occ_lightning.data.raw import RawDataset, ReadOptions, UnlabeledInputs
from occ_lightning.data.readers import idx, image_directory, numpy, table
from occ_lightning.data.readers.download import EMNIST_SPLITS, download_dataset
from occ_lightning.files import get_cache_directory
from occ_lightning.tables import TABLE_SUFFIXES, is_parquet_directory

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "mnist_sample"
IN_MEMORY_SOURCE = "Python"  # the value of `source` for data passed to `from_datasets`


@dataclass(frozen=True)
class Reader[Result]:
    description: str
    accepts_path: Callable[[Path], object]
    read_path: Callable[[Path, ReadOptions], Result]


def _read_mnist_sample(options: ReadOptions) -> RawDataset:
    note = "This is the bundled sample of MNIST; set `source` to mnist to download the full set."
    return replace(idx.read_idx_directory(SAMPLE_DIRECTORY), note=note)


def _read_torchvision_dataset(name: str, split: str | None, options: ReadOptions) -> RawDataset:
    data_dir = Path(options.config.data_dir or get_cache_directory())
    directory, class_names = download_dataset(name, data_dir, split)
    return idx.read_idx_directory(directory, f"emnist-{split}-" if split else "", class_names)


def _find_table_file(path: Path) -> Path | None:
    """Return a directory's only table, or a file `path` that is not an image or IDX, or None."""
    if not path.is_dir():
        return None if image_directory.contains_images(path) or idx.is_idx_file(path) else path
    tables = [file for file in path.glob("[!.]*") if file.name.lower().endswith(TABLE_SUFFIXES)]
    return tables[0] if len(tables) == 1 else None


NAMED_SOURCES: dict[str, Callable[[ReadOptions], RawDataset]] = {
    "mnist_sample": _read_mnist_sample,
    "mnist": partial(_read_torchvision_dataset, "MNIST", None),
    "fashion_mnist": partial(_read_torchvision_dataset, "FashionMNIST", None),
    "kmnist": partial(_read_torchvision_dataset, "KMNIST", None),
    **{
        f"emnist_{split}": partial(_read_torchvision_dataset, "EMNIST", split)
        for split in EMNIST_SPLITS
    },
}

SOURCE_READERS = (
    Reader(
        "a directory of IDX files",
        idx.find_idx_files,
        lambda path, _: idx.read_idx_directory(path),
    ),
    Reader("a Parquet directory", is_parquet_directory, table.read_table),
    Reader(
        "a directory with a subdirectory of images for each class",
        image_directory.contains_subdirectories,
        image_directory.read_image_directory,
    ),
    Reader("an .npz file", numpy.is_numpy_file, numpy.read_npz),
    Reader(
        "a CSV or Parquet table",
        _find_table_file,
        lambda path, options: table.read_table(_find_table_file(path) or path, options),
    ),
)

INPUT_READERS = (
    Reader("a Parquet directory", is_parquet_directory, table.read_table_inputs),
    Reader(
        "an image or a directory of images",
        image_directory.contains_images,
        image_directory.read_images,
    ),
    Reader("an .npy or .npz file", numpy.is_numpy_file, numpy.read_numpy_inputs),
    Reader("an IDX file", idx.is_idx_file, lambda path, _: idx.read_idx_images(path)),
    Reader("a CSV or Parquet table", Path.is_file, table.read_table_inputs),
)


def resolve_source(source: str | os.PathLike[str]) -> str:
    """Return the canonical name if `source` is a named dataset, or else its absolute path."""
    if isinstance(source, str):
        if source in NAMED_SOURCES or source == IN_MEMORY_SOURCE:
            return source
        name = source.lower().replace("-", "_").replace("fashionmnist", "fashion_mnist")
        if name in NAMED_SOURCES and not Path(source).exists():
            return name
    return str(Path(source).expanduser().absolute())


def read_source(source: str, options: ReadOptions) -> RawDataset:
    if source == IN_MEMORY_SOURCE:
        raise ValueError(
            "the checkpoint's data came from Python objects, which it does not store; pass the "
            "data module to training.evaluate, or set `test_source`"
        )
    if source in NAMED_SOURCES:
        return NAMED_SOURCES[source](options)
    return _read_path(Path(source), options, SOURCE_READERS, *NAMED_SOURCES)


def read_inputs(path: Path, options: ReadOptions) -> UnlabeledInputs:
    return _read_path(path, options, INPUT_READERS)


def _read_path[Result](
    path: Path, options: ReadOptions, readers: tuple[Reader[Result], ...], *source_names: str
) -> Result:
    expected = "; ".join(reader.description for reader in readers)
    expected += f"; or one of {', '.join(source_names)}" if source_names else ""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; expected {expected}")
    for reader in readers:
        if reader.accepts_path(path):
            return reader.read_path(path, options)
    raise ValueError(f"found no data in {path}; expected {expected}")
