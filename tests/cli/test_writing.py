"""The overwrite policy, the output formats and the list syntax of the command line."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from occ_lightning import ClassificationDataModule, CodeClassifier, training
from occ_lightning.cli.lists import normalize_list_arguments

RNG = np.random.RandomState(0)
FRAME = pd.DataFrame(RNG.randn(100, 3).round(3), columns=list("abc"))
LABELS = np.where(FRAME.a > 0, "+", "-x")
BENCH_ARGUMENTS = ["bench", "--rows=8", "--no-compile", "--seconds=0"]
USER_FILES = {
    "notes.txt": b"Call the lab\n",
    "answers.csv": b"id,label\n1,+\n2,-x\n",
    "submission.csv": b"Id,label\r\n1,+\r\n",
    "checked.csv": b"id,label,probability\n1,+,0.9\n2,-x,checked by hand\n",
    "model.bin": b"\0\1\2",
    "titled.csv": b"Results\n\nid,label,probability\n1,+,0.5\n",
    "results.json": b'{"machine": "mine"}',
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("table")
    FRAME.assign(label=LABELS).to_csv(directory / "train.csv", index=False)
    data = ClassificationDataModule(directory / "train.csv", batch_size=16)
    run = training.fit(CodeClassifier(), data, max_epochs=3, default_root_dir=directory / "runs")
    return run.folder / "best.ckpt"


@pytest.fixture
def occ(occ, checkpoint):
    """The shared `occ` fixture, with a default checkpoint and input for `occ predict`."""
    FRAME.to_csv("new.csv", index=False)

    def run_command(command, *arguments, fails=False):
        defaults = [f"--ckpt_path={checkpoint}", "--input=new.csv"] if command == "predict" else []
        return occ(command, *defaults, *arguments, fails=fails)

    return run_command


def read_predictions():
    return pd.read_csv("predictions.csv", dtype=str, keep_default_na=False)


@pytest.mark.parametrize("name", USER_FILES)
def test_user_file_is_replaced_only_with_overwrite(occ, name):
    Path(name).write_bytes(USER_FILES[name])
    for format in "table", "kaggle":
        assert "--overwrite" in occ("predict", f"--output={name}", f"--format={format}", fails=True)
    assert "--overwrite" in occ(*BENCH_ARGUMENTS, f"--json={name}", fails=True)
    assert Path(name).read_bytes() == USER_FILES[name]
    occ("predict", f"--output={name}", "--overwrite")
    assert len(pd.read_csv(name)) == 100


def test_previous_output_is_replaced_unless_modified(occ):
    for format in "kaggle", "probabilities", "kaggle", "table", "table":
        occ("predict", f"--format={format}")
    assert "--overwrite" in occ(*BENCH_ARGUMENTS, "--json=predictions.csv", fails=True)
    with Path("predictions.csv").open("a") as file:
        file.write("101,+,1\n")
    assert "--overwrite" in occ("predict", fails=True)

    occ(*BENCH_ARGUMENTS)
    occ(*BENCH_ARGUMENTS)
    Path("bench.png").write_bytes(b"\x89PNG of my own")
    assert "--overwrite" in occ(*BENCH_ARGUMENTS, fails=True)
    occ(*BENCH_ARGUMENTS, "--overwrite")


def test_input_is_never_overwritten(occ, checkpoint):
    Path("link.csv").symlink_to("new.csv")
    os.link("new.csv", "hard.csv")
    Path("custom.yaml").write_text("top_k: 1")
    for name in (
        "new.csv",
        "link.csv",
        "hard.csv",
        "custom.yaml",
        checkpoint,
        checkpoint.parents[2] / "train.csv",
    ):
        assert "is an input" in occ(
            "predict", "--config=custom.yaml", f"--output={name}", "--overwrite", fails=True
        )
    occ("codes", "4", "--codebook=binary", "--save=c.csv")
    assert "is an input" in occ(
        "codes", "--codebook=c.csv", "--save=c.csv", "--overwrite", fails=True
    )


def test_kaggle_format_writes_exact_values_and_rejects_formulas(occ):
    FRAME.assign(id=["-v1", "@me", *range(98)]).to_csv("new.csv", index=False)
    occ("predict", "--format=kaggle")
    assert read_predictions().id[:2].tolist() == ["-v1", "@me"]
    assert set(read_predictions().label) == {"+", "-x"}
    for formula in "=A1", "+SUM(1)", "-2+3|cmd", "@f(x)":
        FRAME.assign(id=[*range(99), formula]).to_csv("new.csv", index=False)
        assert repr(formula) in occ("predict", "--format=kaggle", fails=True)
        assert read_predictions().id[0] == "-v1"
    occ("predict")
    assert read_predictions().id[99] == "'@f(x)"


def test_probabilities_format_has_one_column_per_class(occ, checkpoint):
    occ("predict", "--format=probabilities")
    written = pd.read_csv("predictions.csv", index_col="id")
    expected = CodeClassifier.load_from_checkpoint(checkpoint).log_probs(FRAME).exp().detach()
    assert list(written) == ["'+", "'-x"]
    assert np.allclose(written, expected, rtol=0.0001)
    assert "--top_k must be 1" in occ("predict", "--format=probabilities", "--top_k=2", fails=True)


def test_empty_row_keeps_its_id_and_is_counted(occ):
    occ("predict")
    expected, lines = read_predictions(), Path("new.csv").read_text().splitlines()
    lines[3] = ",,"
    Path("new.csv").write_text("\n".join([*lines[:50], "", *lines[50:], ",,", ",,"]))
    assert "No label for 1 row whose features are all empty" in occ("predict")
    expected.loc[2, ["label", "probability"]] = ""
    assert read_predictions().equals(expected)
    FRAME.assign(id=range(100), a=None, b=None, c=None).to_csv("new.csv", index=False)
    assert "No label for 100 rows" in occ("predict")
    assert set(read_predictions().label) == {""}
    FRAME.assign(b=None).to_csv("new.csv", index=False)
    assert "Empty in all 100 rows: b" in occ("predict")


def test_best_reports_a_skipped_newer_run(occ, checkpoint):
    root = f"--trainer.default_root_dir={checkpoint.parents[1]}"
    assert str(checkpoint) in occ("predict", "--ckpt_path=best", root)
    (checkpoint.parents[1] / "version_1").mkdir()
    for command in "predict", "test":
        assert f"version_1, has no best.ckpt, so this uses {checkpoint}" in occ(
            command, "--ckpt_path=best", root
        )


@pytest.mark.parametrize(
    "text", ["a,b", "[a,b]", "[a, b]", "a b", "a, b", '["a","b"]', "['a', 'b']"]
)
def test_list_syntaxes_are_equivalent(text):
    for arguments in ["--x", *text.split()], f"--x={text}".split():
        assert normalize_list_arguments([*arguments, "--y"], ["--x"], as_json=False) == [
            "--x",
            "a",
            "b",
            "--y",
        ]


def test_every_subcommand_accepts_the_list_syntax(occ):
    FRAME.assign(label=["007", "yes"] * 50).to_csv("t.csv", index=False)
    flags = [
        "--data.ignore",
        "a",
        "--data.ignore=-2",
        "--model.hidden",
        "8,4",
        "--data.classes",
        "yes",
        "007",
    ]
    flags += ["--data.source=t.csv", "--trainer.max_steps=1"]
    assert "1 features, 2 classes (yes, 007)" in occ("fit", *flags)
    assert "Configurations: 2" in occ(
        "compare", *flags, "--codebooks", "one_hot,binary", "--seeds=1"
    )
    assert occ("codes", "--classes", "a", "b") == occ("codes", "--classes", "a,b", "2")
    assert occ(*BENCH_ARGUMENTS, "--classes=[3,4]").count("one_hot") >= 2


@pytest.mark.slow
def test_peak_memory_is_independent_of_row_count(tmp_path):
    x, y = RNG.randn(50_100, 4).astype(np.float32), np.arange(50_100) % 50_000
    data = ClassificationDataModule.from_datasets((x[:-100], y[:-100]), (x[-100:], y[-100:]))
    model = CodeClassifier(hidden=[8], head_depth=0)
    run = training.fit(model, data, max_steps=1, default_root_dir=tmp_path)

    def measure_peak_megabytes(row_count):
        np.save(tmp_path / "new.npy", x[:row_count])
        command = [sys.executable, "-m", "occ_lightning", "predict", "--input=new.npy", "--top_k=3"]
        process = subprocess.Popen([*command, f"--ckpt_path={run.folder}/best.ckpt"], cwd=tmp_path)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return usage.ru_maxrss / 1024

    assert measure_peak_megabytes(20_000) < measure_peak_megabytes(1_000) + 100
