"""Opening the frozen study directories of each storage format."""

import json
import shutil

import pandas as pd
import pytest
from helpers.studies import (
    DATA,
    FIXTURE_DIRECTORY,
    TABLE,
    assert_same_scores,
    get_run_mtimes,
    run_comparison,
)
from pandas.testing import assert_frame_equal

from occ_lightning import study
from occ_lightning.cli import main
from occ_lightning.study.run_result import CROSS_FITTED


def test_format_1_study_opens_read_only(tmp_path):
    directory = shutil.copytree(FIXTURE_DIRECTORY / "format_1", tmp_path / "study")
    mtimes = get_run_mtimes(directory)
    with pytest.raises(ValueError, match="does not record a data source"):
        study.compare(out=directory)
    runs = study.compare(DATA, out=directory, progress=False)
    stored = [json.loads(path.read_text())["measures"] for path in directory.glob("runs/*.json")]
    for name in "test_error", "test_ce", "val_error":
        assert sorted(runs[name]) == pytest.approx(sorted(run[name] for run in stored))
    assert_same_scores(run_comparison(directory, seeds=2), runs)
    assert main(["compare", f"--out={directory}", "--metric=macro_f1"]) == 0
    assert "The recommendation uses the test rows" in (directory / "report.html").read_text()
    with pytest.raises(ValueError, match=r"missing 2 runs .* would not match"):
        run_comparison(directory, seeds=3)
    with pytest.raises(ValueError, match="no probabilities"):
        run_comparison(directory, metric="ce")
    assert get_run_mtimes(directory) == mtimes


@pytest.mark.parametrize("fixture_name", ["format_2", "format_3"])
def test_frozen_study_reproduces_stored_summary(tmp_path, fixture_name):
    fixture = FIXTURE_DIRECTORY / fixture_name
    directory = shutil.copytree(fixture, tmp_path / "study")
    expected = pd.read_csv(fixture / "summary.csv")
    mtimes = get_run_mtimes(directory)
    study.compare(TABLE, out=directory, progress=False)
    assert get_run_mtimes(directory) == mtimes
    assert_frame_equal(
        pd.read_csv(directory / "summary.csv")[expected.columns], expected, atol=1e-5
    )


def test_single_split_of_release_0_2_0_opens_and_accepts_new_runs(tmp_path):
    fixture = FIXTURE_DIRECTORY / "format_2_single_split"
    directory = shutil.copytree(fixture, tmp_path / "study")
    expected = pd.read_csv(fixture / "summary.csv")
    study.compare(TABLE, out=directory, progress=False)
    assert_frame_equal(
        pd.read_csv(directory / "summary.csv")[expected.columns], expected, atol=1e-5
    )
    findings = study.Study(TABLE, out=directory, seeds=3, threads=1).run(progress=False)
    assert [CROSS_FITTED in run.row_values for run in findings.baseline] == [False, False, True]
    assert findings.recommendation_split == "test"
    assert "The recommendation uses the test rows" in (directory / "report.html").read_text()
