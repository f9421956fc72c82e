"""Tests of Parquet directories and of the limit on a table's decoded size."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from occ_lightning import ClassificationDataModule, CodeClassifier, training

FRAME = pd.DataFrame(
    {
        "value": np.random.default_rng(0).normal(size=200),
        "year": np.repeat([2020, 2021], 100),
        "label": np.tile(np.repeat(["007", "010"], 50), 2),
    }
)
REPEATED_INDICES = np.arange(10**6, dtype=np.int32) % 2


def write_shards(directory, shards):
    for name, frame in shards.items():
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        frame.to_parquet(Path(directory, name), index=False)


@pytest.mark.parametrize("directory", ["table", "table.parquet"])
@pytest.mark.parametrize("partition_columns", [None, ["year"], ["year", "label"]])
def test_directory_matches_single_file(directory, partition_columns):
    FRAME.to_parquet("single.parquet")
    if partition_columns:
        FRAME.to_parquet(directory, partition_cols=partition_columns)
    else:
        write_shards(directory, {"part-0.parquet": FRAME[:70], "part-1.parquet": FRAME[70:]})
    Path(directory, "_SUCCESS").touch()
    actual, expected = map(ClassificationDataModule, (directory, "single.parquet"))
    assert actual.spec.class_names == expected.spec.class_names == ("007", "010")
    assert actual.spec.preprocessor.numbers == expected.spec.preprocessor.numbers
    assert actual.create_record().fingerprints == expected.create_record().fingerprints


def test_predict_accepts_parquet_directory():
    FRAME.to_parquet("table", partition_cols=["year"])
    FRAME.to_csv("table.csv", index=False)
    model = CodeClassifier(hidden=[8])
    training.fit(model, ClassificationDataModule("table"), max_steps=2, test=False)
    training.predict(model, "table", "actual.csv")
    training.predict(model, "table.csv", "expected.csv")
    pd.testing.assert_frame_equal(pd.read_csv("actual.csv"), pd.read_csv("expected.csv"))


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ({"train.parquet": FRAME[:100], "test.parquet": FRAME[100:]}, "separate splits"),
        ({"train/0.parquet": FRAME[:100], "val/0.parquet": FRAME[100:]}, "separate splits"),
        ({"a.parquet": FRAME, "b.parquet": FRAME.drop(columns="year")}, "the columns year"),
    ],
)
def test_split_names_or_mismatched_schemas_are_rejected(shards, message):
    write_shards("table", shards)
    with pytest.raises(ValueError, match=message):
        ClassificationDataModule("table").create_record()


@pytest.mark.parametrize("nesting", ["flat", "list", "struct"])
def test_dictionary_that_decodes_to_20_gigabytes_is_rejected(nesting):
    cells = pa.DictionaryArray.from_arrays(REPEATED_INDICES, ["x" * 20_000, "y" * 20_000])
    if nesting == "list":
        cells = pa.ListArray.from_arrays(np.arange(len(cells) + 1, dtype=np.int32), cells)
    elif nesting == "struct":
        cells = pa.StructArray.from_arrays([cells], ["field"])
    table = pa.table({"text": cells, "label": REPEATED_INDICES})
    parquet.write_table(table, "oversized.parquet", store_schema=False, compression="zstd")
    assert Path("oversized.parquet").stat().st_size < 100_000
    with pytest.raises(ValueError, match="decodes to more than the limit of 8 GiB"):
        ClassificationDataModule("oversized.parquet").create_record()


@pytest.mark.parametrize(
    ("cell_type", "options"),
    [
        (pa.string(), {}),
        (pa.string(), {"use_dictionary": False}),
        (pa.string(), {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}}),
        (pa.binary(1000), {}),
    ],
    ids=["dictionary", "plain", "shared_prefix", "fixed_length"],
)
def test_size_limit_counts_every_encoding_and_shard(monkeypatch, cell_type, options):
    table = pa.Table.from_pandas(FRAME).append_column(
        "text", pa.array(["x" * 1000] * 200, cell_type)
    )
    Path("table").mkdir()
    for index in range(3):
        parquet.write_table(table, f"table/{index}.parquet", compression="zstd", **options)
    monkeypatch.setattr("occ_lightning.tables.parquet.MAX_BYTES", 500_000)
    assert ClassificationDataModule("table/0.parquet").spec.num_rows == 200
    with pytest.raises(ValueError, match="decodes to more than the limit"):
        ClassificationDataModule("table").create_record()
