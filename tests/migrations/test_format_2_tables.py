"""Compatibility with the tabular checkpoints and studies of release 0.2.0.

That release wrote the files in tests/data/format_2_tables, so they must never be regenerated.
Only their source paths were edited, to be relative.

Each source is now read or split differently, or is rejected:

- typed.parquet has timedeltas, datetimes, an ordered label, rounded copies, and two spellings of
  a category and of each group.
- sheet.tsv has a sorted sequential column, numbers such as 3.400 and a total row. Its codebook,
  attributes.csv, has real values and a class with no rows.
- offset.npz has rows that are equal only as float32.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from occ_lightning import ClassificationDataModule, Codebook, CodeClassifier, training
from occ_lightning.study import Study

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "data" / "format_2_tables"
EXPECTED_RESULTS = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
SOURCES = {"typed": "typed.parquet", "sheet": "sheet.tsv", "offset": "offset.npz"}


@pytest.fixture(autouse=True)
def fixture_directory_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "fixtures"))


def read_frame(name):
    path = SOURCES[name]
    return pd.read_parquet(path) if name == "typed" else pd.read_csv(path, sep="\t")


def load_run(name):
    return training.load(f"{name}.ckpt")


@pytest.mark.parametrize("name", SOURCES)
def test_study_reuses_stored_runs_and_reruns_a_missing_one(name):
    directory = Path(f"{name}_study")
    expected = pd.read_csv(directory / "runs.csv")
    expected_labels = (directory / "labels.json").read_text()
    if name != "offset":  # training on 1.7e9 in float32 is not reproducible across CPUs
        min(directory.glob("runs/*.json")).unlink()
    actual = Study(out=directory, jobs=1).run(progress=False).runs
    assert list(actual.test_ce) == pytest.approx(list(expected.test_ce), rel=1e-3)
    assert json.loads((directory / "labels.json").read_text()) == json.loads(expected_labels)


def test_study_accepts_its_attributes_file_until_the_file_changes():
    with pytest.raises(ValueError, match="is a real value"):
        Codebook.from_file(path := Path("attributes.csv"))
    study = Study("sheet.tsv", codebooks=[path], out="sheet_study", jobs=1)
    assert (Path("sheet_study/codebooks") / study.grid[0].code.digest).is_dir()
    path.write_text(path.read_text().replace("20.5", "0.5"))
    with pytest.raises(ValueError, match="is a real value"):
        Study("sheet.tsv", codebooks=[path], out="sheet_study", jobs=1)


def test_reopened_new_study_uses_current_data_version():
    options = {"model": {"hidden": [4]}, "trainer": {"max_steps": 1}, "seeds": 1, "folds": 1}
    Study("typed.parquet", codebooks="one_hot", out="new", jobs=1, **options).run(progress=False)
    spec = Study(out="new").data.spec
    assert spec.class_names == ("low", "mid", "high")
    assert spec.preprocessor.durations == ["wait"]


@pytest.mark.parametrize("name", EXPECTED_RESULTS)
def test_checkpoint_reproduces_stored_results(name):
    model, data = load_run(name)
    assert training.evaluate(model, data)["test_ce"] == pytest.approx(
        EXPECTED_RESULTS[name]["test_ce"], abs=1e-4
    )
    expected = torch.tensor(EXPECTED_RESULTS[name]["log_probs"])
    torch.testing.assert_close(model.log_probs(read_frame(name))[:8], expected, atol=1e-4, rtol=0)
    training.predict(model, SOURCES[name], "predictions.csv")
    assert len(pd.read_csv("predictions.csv")) == len(read_frame(name))


@pytest.mark.parametrize("name", EXPECTED_RESULTS)
def test_checkpoint_resumes_and_refits_with_stored_columns(name):
    model, data = load_run(name)
    spec, options = model.spec, {"enable_progress_bar": False, "test": False}
    run = training.fit(model, data, ckpt_path=f"{name}.ckpt", max_epochs=2, **options)
    model = CodeClassifier.load_from_checkpoint(run.folder / "last.ckpt")
    assert vars(model.spec) == vars(spec)
    frame = read_frame(name).drop(columns="patient", errors="ignore")
    frame["a" if name == "typed" else "count"] *= -100
    other_data = ClassificationDataModule.from_datasets(frame)
    training.fit(model, other_data, max_epochs=1, **options)
    assert model.spec.input_shape == spec.input_shape
    assert model.spec.class_names == spec.class_names
    assert model.spec.preprocessor.features == spec.preprocessor.features
