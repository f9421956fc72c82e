"""Tests of parsing a wide CSV file in chunks with a fixed row count."""

import numpy as np
import pandas as pd
import pytest

from occ_lightning import ClassificationDataModule
from occ_lightning.tables import csv_file


def test_chunked_parsing_gives_the_same_rows_and_errors(tmp_path, monkeypatch):
    generator, path = np.random.default_rng(0), tmp_path / "table.csv"
    frame = pd.DataFrame(generator.integers(50, size=(90, 3)), columns=[*"abc"]).astype(object)
    frame["colour"] = [None] * 30 + ["red", "blue"] * 30
    frame["label"] = generator.choice(["oak", "elm"], 90)
    frame.loc[70, "a"], frame.loc[80, "b"] = 0.5, None
    frame.to_csv(path, index=False)
    expected = ClassificationDataModule(path)
    fingerprints = expected.create_record().fingerprints
    monkeypatch.setattr(csv_file, "_WIDE_COLUMN_COUNT", 1)
    monkeypatch.setattr(csv_file, "_WIDE_CHUNK_ROWS", 16)
    actual = ClassificationDataModule(path)
    assert actual.spec == expected.spec
    assert actual.create_record().fingerprints == fingerprints
    frame.loc[75, "c"] = "oops"
    frame.to_csv(path, index=False)
    with pytest.raises(ValueError, match=r"line 77 .* 'oops'"):
        ClassificationDataModule(path).create_record()
    frame[:0].to_csv(path, index=False)
    with pytest.raises(ValueError, match="no rows of data"):
        ClassificationDataModule(path).create_record()


def test_wide_table_bypasses_pandas_low_memory_chunks(tmp_path):
    """With `low_memory`, pandas would convert the first 128 rows to floats before it read `?`."""
    rows = [[f"c{index}" for index in range(4100)], *[["1.5"] * 4100] * 130, ["?"] * 4100]
    (path := tmp_path / "wide.csv").write_text("\n".join(map(",".join, rows)))
    frame = csv_file._read_csv(path, range(4100), skiprows=1)
    assert set(frame[0]) == {"1.5", "?"}
