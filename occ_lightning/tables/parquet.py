"""Reading of a Parquet file or directory, with a limit on its decoded size."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import compute, dataset, parquet

from occ_lightning.names import format_list
from occ_lightning.tables.table import Table
from occ_lightning.tables.text_file import MAX_BYTES

_CELL_BYTES = 8
_MAX_BATCH_BYTES = 1 << 30


def read_parquet(path: Path) -> Table:
    try:
        arrow_dataset = _open_directory(path) if path.is_dir() else None
        file_paths = arrow_dataset.files if arrow_dataset else [str(path)]
        total_bytes = 0
        for file_path in file_paths:
            for byte_count in _iter_decoded_sizes(file_path):
                if (total_bytes := total_bytes + byte_count) > MAX_BYTES:
                    raise ValueError(
                        f"{path} decodes to more than the limit of {MAX_BYTES >> 30} GiB for a "
                        f"table, at {_CELL_BYTES} bytes for each cell plus its text"
                    )
        if arrow_dataset:
            arrow_table = arrow_dataset.to_table()
        else:
            with parquet.ParquetFile(path) as file:
                arrow_table = file.read(use_pandas_metadata=True)
        frame: pd.DataFrame = arrow_table.to_pandas(integer_object_nulls=True)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"cannot read the Parquet file {path}: {error}") from error
    index_names = [name for name in frame.index.names if name is not None and name not in frame]
    return Table(frame.reset_index(index_names) if index_names else frame, str(path))


def _open_directory(directory: Path) -> dataset.FileSystemDataset:
    """Open a dataset whose `key=value` subdirectories become text columns, as in a CSV file."""
    inferred_dataset = dataset.dataset(directory, partitioning="hive")
    if not inferred_dataset.files:
        raise ValueError(f"{directory} contains no Parquet file")
    first_fragment, *other_fragments = fragments = list(inferred_dataset.get_fragments())
    expected_names = set(first_fragment.physical_schema.names)
    # pyarrow would silently drop a column that only some files have, or fill it with nulls.
    for fragment in other_fragments:
        if different_names := expected_names ^ set(fragment.physical_schema.names):
            raise ValueError(
                f"{first_fragment.path} and {fragment.path} have different schemas: only one has "
                f"the columns {format_list(sorted(different_names))}"
            )
    partition_types = {
        key: pa.string()
        for fragment in fragments
        for key in dataset.get_partition_keys(fragment.partition_expression)
        if key not in expected_names
    }
    schemas = [fragment.physical_schema for fragment in fragments]
    schema = pa.unify_schemas([*schemas, pa.schema(partition_types)], promote_options="permissive")
    partitioning = dataset.partitioning(pa.schema(partition_types), flavor="hive")
    return dataset.dataset(directory, schema, partitioning=partitioning)


def _iter_decoded_sizes(path: str) -> Iterator[int]:
    """Yield byte counts that sum to the decoded size, starting with the metadata's counts."""
    metadata = parquet.read_metadata(path)
    chunks = [
        (group_index, metadata.schema.column(index), metadata.row_group(group_index).column(index))
        for group_index in range(metadata.num_row_groups)
        for index in range(metadata.num_columns)
    ]
    for _, column, chunk in chunks:
        fixed_bytes = chunk.num_values * max(_CELL_BYTES, column.length)
        is_text = column.physical_type == "BYTE_ARRAY"
        yield fixed_bytes + chunk.total_uncompressed_size if is_text else fixed_bytes
    # Dictionary and delta encoding store a string or a prefix once for any number of rows.
    for group_index, column, chunk in chunks:
        if column.physical_type != "BYTE_ARRAY":
            continue
        max_value_bytes = max(1, chunk.total_uncompressed_size)
        if "DELTA_BYTE_ARRAY" in chunk.encodings and column.max_repetition_level:
            yield chunk.num_values * max_value_bytes  # a row of lists cannot be read in batches
        elif "DELTA_BYTE_ARRAY" in chunk.encodings:
            batch_size = max(1, _MAX_BATCH_BYTES // max_value_bytes)
            with parquet.ParquetFile(path, metadata=metadata) as file:
                for batch in file.iter_batches(batch_size, [group_index], [column.path]):
                    yield batch.nbytes
        elif any("DICTIONARY" in encoding for encoding in chunk.encodings):
            with parquet.ParquetFile(
                path, metadata=metadata, read_dictionary=[column.path]
            ) as file:
                for arrays in file.read_row_group(group_index, [column.path]).columns:
                    yield from map(_count_decoded_string_bytes, arrays.chunks)


def _count_decoded_string_bytes(array: pa.Array) -> int:
    if pa.types.is_dictionary(array.type):
        lengths = compute.binary_length(array.dictionary).take(array.indices)
        return int(compute.sum(lengths, min_count=0).as_py())
    if pa.types.is_struct(array.type):
        return sum(map(_count_decoded_string_bytes, array.flatten()))
    return _count_decoded_string_bytes(array.values) if pa.types.is_nested(array.type) else 0
