"""Selection of the reader for a table file."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from occ_lightning.names import format_list
from occ_lightning.tables.csv_file import CsvFile
from occ_lightning.tables.table import Table
from occ_lightning.tables.text_file import COMPRESSED_SUFFIXES

_PARQUET_SUFFIXES = (".parquet", ".pq")
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|val|dev|test)(?:ing|id|idation)?(?![a-z])")
TABLE_SUFFIXES = (
    *_PARQUET_SUFFIXES,
    *(
        suffix + compression
        for suffix in (".csv", ".tsv", ".data")
        for compression in ("", *COMPRESSED_SUFFIXES)
    ),
)


# A table whose column names are known. `read_table` returns its cells, reading them if necessary.
TableFile = CsvFile | Table


def open_table(path: Path, has_header: bool | None, expected_names: Collection[str]) -> TableFile:
    """Open a CSV file, a Parquet file or a Parquet directory.

    If `has_header` is None, detect a CSV header, using `expected_names` as likely column names.
    """
    if not (path.is_dir() or path.suffix.lower() in _PARQUET_SUFFIXES):
        return CsvFile(path, has_header, expected_names)
    from occ_lightning.tables.parquet import read_parquet  # lazy: pyarrow is slow to import

    if path.is_dir():
        _validate_single_split(path)
    return read_parquet(path)


def is_parquet_directory(path: Path) -> bool:
    """Return whether `path` is a directory with a Parquet suffix or with only Parquet files."""
    if not path.is_dir():
        return False
    are_parquet = (file.suffix.lower() in _PARQUET_SUFFIXES for file in _list_data_files(path))
    return path.suffix.lower() in _PARQUET_SUFFIXES or (
        next(are_parquet, False) and all(are_parquet)
    )


def _list_data_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory`, skipping names that start with `.` or `_` like pyarrow."""
    for parent, subdirectories, file_names in directory.walk():
        subdirectories[:] = [name for name in subdirectories if name[0] not in "._"]
        yield from (parent / name for name in file_names if name[0] not in "._")


def _validate_single_split(directory: Path) -> None:
    """Raise if the file names in `directory` denote several splits, which would leak test rows."""
    path_by_split = {}
    for file in sorted(_list_data_files(directory)):
        relative_path = file.relative_to(directory)
        unkeyed_path = "/".join(part for part in relative_path.parts if "=" not in part)
        path_by_split[tuple(_SPLIT_NAME.findall(unkeyed_path.lower()))] = str(relative_path)
    if len(path_by_split) > 1:
        raise ValueError(
            f"the Parquet files in {directory} may be shards of one table or separate splits "
            f"({format_list(list(path_by_split.values()))}). Pass each split as `source`, "
            "`val_source` or `test_source`, or remove the split names from the file names"
        )
