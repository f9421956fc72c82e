"""End-to-end tests of studies on a small table."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import joblib
import pandas as pd
import pytest
import torch
from helpers.digit_directories import load_sample_digits
from helpers.photos import write_class_directories
from helpers.studies import (
    DATA,
    EPOCH_COUNT,
    MODEL,
    TABLE,
    assert_same_scores,
    get_run_mtimes,
    run_comparison,
)
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import LambdaCallback, StochasticWeightAveraging
from pandas.testing import assert_frame_equal

from occ_lightning import ClassificationDataModule, CodeClassifier, study, training
from occ_lightning.cli import main

FLAGS = [
    *(f"--data.{name}={value}" for name, value in DATA.items()),
    *(f"--model.{name}={value}" for name, value in MODEL.items()),
    *("--codebooks", "one_hot", "binary", f"--trainer.max_epochs={EPOCH_COUNT}", "--threads=1"),
]


class CompletedStudy(NamedTuple):
    directory: Path
    runs: pd.DataFrame


@pytest.fixture(scope="module")
def reference_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    return CompletedStudy(directory, run_comparison(directory))


def test_run_matches_fit_and_output_tables(reference_study, tmp_path):
    directory, runs = reference_study
    seed_everything(2)
    model, data = CodeClassifier("binary", **MODEL), ClassificationDataModule(**DATA)
    options = {"max_epochs": EPOCH_COUNT, "default_root_dir": tmp_path, "accelerator": "cpu"}
    measures = training.fit(model, data, **options).measures
    last_run = runs.iloc[-1]
    assert (last_run.codebook, last_run.seed, last_run.num_outputs) == ("binary", 2, 2)
    for name in "test_error", "test_ce", "test_mse", "val_error":
        assert last_run[name] == pytest.approx(measures[name], rel=1e-4)
    saved_runs = pd.read_csv(directory / "runs.csv", keep_default_na=False)
    assert_frame_equal(saved_runs, runs, check_dtype=False)
    summary = pd.read_csv(directory / "summary.csv")
    errors = summary["test_error"]  # "difference" is computed independently, from per-row values
    assert summary["difference"][1] == pytest.approx(errors[1] - errors[0], abs=1e-6)


def test_config_file_accepts_scalar_for_list_option(tmp_path, capsys):
    (config := tmp_path / "study.yaml").write_text("losses: mse\nlrs: 0.02\nseeds: 1")
    arguments = ["compare", f"--config={config}", *FLAGS, f"--out={tmp_path / 'out'}"]
    assert main(arguments) == 0
    runs = pd.read_csv(tmp_path / "out" / "runs.csv")
    assert runs[["loss", "lr"]].to_numpy().tolist() == [["mse", 0.02]] * 2
    assert main([*arguments, "--model.loss=ce"]) == 2
    assert "no effect" in capsys.readouterr().err
    assert main([*arguments, "--codebooks=binary"]) == 2
    assert "pass it once" in capsys.readouterr().err


def test_recommended_config_works_with_fit_and_predict(reference_study, tmp_path):
    config = reference_study.directory / "recommended.yaml"
    assert main(["fit", f"--config={config}", f"--trainer.default_root_dir={tmp_path}"]) == 0
    files = [f"--ckpt_path={tmp_path}/version_0/best.ckpt", f"--output={tmp_path}/labels.csv"]
    assert main(["predict", f"--config={config}", f"--input={TABLE}", *files]) == 0


@pytest.mark.slow
def test_killed_parallel_study_resumes_with_same_scores(reference_study, tmp_path, capsys):
    arguments = ["compare", *FLAGS, "--trainer.accelerator=cpu", f"--out={tmp_path}", "--seeds=3"]
    command = [sys.executable, "-m", "occ_lightning", *arguments, "--jobs=2", "--seeds=300"]
    with subprocess.Popen(command, start_new_session=True) as process:
        while len(get_run_mtimes(tmp_path)) < 3 and process.poll() is None:
            time.sleep(0.01)
        assert main(arguments) == 1
        assert "another study is running" in capsys.readouterr().err
        os.killpg(process.pid, signal.SIGKILL)
    mtimes = get_run_mtimes(tmp_path)
    assert main(arguments) == 0
    assert "baseline" in capsys.readouterr().out
    assert mtimes.items() <= get_run_mtimes(tmp_path).items()
    assert_same_scores(run_comparison(tmp_path), reference_study.runs)


def test_existing_study_accepts_new_seeds_and_rejects_changed_settings(reference_study, tmp_path):
    directory = shutil.copytree(reference_study.directory, tmp_path / "study")
    mtimes = get_run_mtimes(directory)
    assert len(run_comparison(directory, seeds=4)) == 8
    assert mtimes.items() < get_run_mtimes(directory).items()
    options = {"seeds": 1, "model": {"lr": 0.01}, "trainer": {"precision": "32-true"}}
    assert len(run_comparison(directory, **options)) == 2
    for change, message in [
        ({"model": {"weight_decay": 0}}, "model.weight_decay 0.3, not 0.0"),
        ({"trainer": {"max_epochs": 1}}, "trainer.max_epochs 3, not 1"),
        ({"trainer": {"gradient_clip_val": 1}}, "trainer.gradient_clip_val None, not 1"),
        ({"folds": 2}, "run.folds 1, not 2"),
        ({"data": DATA | {"split_seed": 1}, "model": {"lr": 1}}, "different test rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            run_comparison(directory, **change)


def test_edited_codebook_file_does_not_reuse_runs(tmp_path):
    path = Path(shutil.copy(TABLE.with_name("codebook.csv"), tmp_path / "=custom.csv"))
    run_comparison(output_directory := tmp_path / "study", codebooks=[path], seeds=1)
    path.write_text(path.read_text().translate(str.maketrans("01", "10")))
    (first_copy,) = output_directory.glob("codebook_*.csv")
    run_comparison(output_directory, codebooks=[path], seeds=1)
    assert len(get_run_mtimes(output_directory)) == 2
    assert "\n'=custom," in (output_directory / "runs.csv").read_text()
    assert first_copy.exists()
    assert first_copy.name not in (output_directory / "recommended.yaml").read_text()


def test_codebook_files_with_same_name_get_distinct_labels(tmp_path):
    first = TABLE.with_name("codebook.csv")
    (second := tmp_path / first.name).write_text(first.read_text().translate({48: 49, 49: 48}))
    plan = study.Study(ClassificationDataModule(**DATA), [first, second], baseline=str(second))
    labels = [configuration.code.label for configuration in plan.grid]
    assert labels == ["codebook", f"{tmp_path.name}/codebook"]
    assert plan.baseline is plan.grid[1]


@pytest.mark.slow
def test_dask_backend_matches_local_scores(reference_study, tmp_path):
    from distributed import Client

    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
    with Client(host="127.0.0.1", **options) as client, joblib.parallel_config(backend="dask"):
        runs = run_comparison(tmp_path)
        assert all(
            client.run(lambda: "occ_lightning.study.execution.trial" in sys.modules).values()
        )
    assert_same_scores(runs, reference_study.runs)


def test_non_streaming_backend_matches_local_scores(reference_study, tmp_path):
    class NonStreamingBackend(joblib.parallel.ThreadingBackend):
        """Returns results only after all tasks finish, as Ray's back end does."""

        supports_return_generator = False

    with joblib.parallel_config(backend=NonStreamingBackend(), n_jobs=2):
        assert_same_scores(run_comparison(tmp_path), reference_study.runs)


@pytest.mark.parametrize("crashes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_failed_run_is_reported_and_retried(tmp_path, monkeypatch, crashes):
    marker = tmp_path / "broken"

    class FailOnBinaryCode(Callback):
        def on_train_start(self, trainer, model):
            if marker.exists() and model.codebook.name == "binary":
                if crashes and os.environ["PL_GLOBAL_SEED"] == "0":
                    os._exit(1)
                raise OSError("the disk is full")

    directory = tmp_path / "study"
    options = {"trainer": {"callbacks": [FailOnBinaryCode()]}, "seeds": 2}
    marker.touch()
    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)  # allows two workers on any machine
    runs = run_comparison(directory, jobs=1 + crashes, **options)
    assert runs["status"].tolist() == ["ok", "ok", "failed", "failed"]
    assert ("process crashed" in runs["message"][2]) == crashes
    assert "disk is full" in runs["message"][3]
    assert "incomplete, 2 failed" in (directory / "report.html").read_text()
    marker.unlink()
    assert (run_comparison(directory, **options)["status"] == "ok").all()


def test_tuning_rejects_diverging_lr_and_skips_test_rows(tmp_path):
    runs = run_comparison(tmp_path, codebooks="binary", seeds=1, lrs=[1e30, 0.03, 1e-6])
    assert runs["lr"].tolist() == [0.03]
    tuning_runs = [json.loads(path.read_text()) for path in tmp_path.glob("runs/*tuning.json")]
    assert sorted(run["status"] for run in tuning_runs) == ["diverged", "ok", "ok"]
    assert not any(
        "test" in name for run in tuning_runs for name in run["measures"] | run["predictions"]
    )


def test_tuning_failure_and_late_divergence_are_reported(tmp_path):
    class InjectFailures(Callback):
        def on_train_epoch_start(self, trainer, model):
            if model.codebook.name == "binary" and model.hparams.lr == 0.03:
                raise MemoryError("allocation failed")
            if trainer.current_epoch == 2:
                model.head.linear.bias.data.fill_(torch.nan)

    runs = run_comparison(
        tmp_path, seeds=1, lrs=[0.03, 1e-6], trainer={"callbacks": InjectFailures()}
    )
    assert runs["status"].tolist() == ["diverged", "failed"]
    assert runs["message"][1] == "tuning at lr 0.03: MemoryError: allocation failed"


def test_default_directory_depends_on_callback_code_and_state():
    def get_study_path(hook, lr=0.1):
        callbacks = [StochasticWeightAveraging(lr), LambdaCallback(on_fit_end=hook)]
        return study.Study(ClassificationDataModule(**DATA), trainer={"callbacks": callbacks}).path

    def create_closure(value):
        return lambda *_: value

    def generate_hooks():
        large_tensor = torch.zeros(5000)
        yield from (lambda *_: 1, lambda *_: 2, lambda *_, x=1: x, lambda *_, x=2: x)
        yield from map(
            create_closure, (1, 2, large_tensor, large_tensor.index_fill(0, torch.tensor(2500), 1))
        )
        yield from map(create_closure, ({0: print}, {1: print}))
        yield from (partial(print, 1), partial(print, 2))

    paths = [get_study_path(hook) for hook in generate_hooks()]
    assert paths == [get_study_path(hook) for hook in generate_hooks()]
    assert len(set(paths)) == len(paths)
    assert get_study_path(create_closure(1), 0.2) not in paths


def test_changed_preprocessing_does_not_reuse_runs(tmp_path):
    images, labels = load_sample_digits("train", 40, (2, 3))
    directory = write_class_directories(tmp_path / "images", images, labels)

    class RandomlyInvertedDataset(list):
        def __init__(self, probability):
            super().__init__(zip(images, labels, strict=True))
            self.probability = probability

        def __getitem__(self, row):
            image, label = super().__getitem__(row)
            return 255 - image if torch.rand(()) < self.probability else image, label

    def generate_data_modules():
        for options in {"image_size": 4}, {"image_size": 32}, {}, {"handwriting": False}:
            yield ClassificationDataModule(directory, distortion=0, **options)
        for probability in 0, 0.1, 0.2, 1:
            yield ClassificationDataModule.from_datasets(
                RandomlyInvertedDataset(probability), test_size=4
            )

    paths = [study.Study(data).path for data in generate_data_modules()]
    assert paths == [study.Study(data).path for data in generate_data_modules()]
    assert len(set(paths)) == 8
    run_comparison(
        tmp_path / "out", {"source": directory, "image_size": 4}, seeds=1, model={"hidden": None}
    )
    with pytest.raises(ValueError, match="was created with"):
        run_comparison(
            tmp_path / "out", {"source": directory, "image_size": 32}, model={"hidden": None}
        )


def test_each_monitor_selects_its_epoch_independently(tmp_path):
    """The first epoch has uniform probabilities. The second is accurate but overconfident."""

    class ScaleHeadWeights(Callback):
        def on_validation_start(self, trainer, model):
            for weights in model.head.linear.parameters():
                weights.data *= 1000 if trainer.current_epoch else 0

    trainer = {"callbacks": ScaleHeadWeights(), "max_epochs": 2}
    run = run_comparison(
        tmp_path, codebooks="one_hot", seeds=1, trainer=trainer, monitor="error"
    ).iloc[0]
    assert run.best_epoch == 2
    assert run.test_error_by_ce > run.test_error


def test_report_escapes_class_names(tmp_path):
    class_name = "<script>alert(1)</script>$\\x$"
    path = tmp_path / "table.csv"
    path.write_text(TABLE.read_text().replace("calm", class_name))
    run_comparison(tmp_path / "study", DATA | {"source": path}, seeds=1)
    html = (tmp_path / "study" / "report.html").read_text()
    assert "&lt;script&gt;" in html
    assert "<script" not in html
    assert "http" + "://" not in html
    assert "One seed gives no interval and no verdict" in html


def test_study_reopens_with_saved_options_after_defaults_change(tmp_path, monkeypatch):
    codebook_path = Path(shutil.copy(TABLE.with_name("codebook.csv"), tmp_path / "custom.csv"))
    output_directory = tmp_path / "study"
    options = {"losses": "mse", "metric": "ce", "margin": 0.3, "baseline": "custom", "seeds": 2}
    runs = run_comparison(output_directory, codebooks=["one_hot", codebook_path], **options)
    summary = (output_directory / "summary.csv").read_text()
    mtimes = get_run_mtimes(output_directory)
    codebook_path.unlink()
    monkeypatch.setattr("occ_lightning.models.config.is_large_table", lambda spec: True)
    assert main(["compare", f"--out={output_directory}"]) == 0
    assert (output_directory / "summary.csv").read_text() == summary
    assert get_run_mtimes(output_directory) == mtimes
    saved_baseline = study.Study(out=output_directory, losses=["mse", "ce"]).baseline
    assert saved_baseline.names == ("custom", "mse", "softmax")
    default_baseline = study.Study(out=output_directory, model={"loss": "ce"}).baseline
    assert default_baseline.names[:2] == ("one_hot", "ce")
    extended_runs = study.compare(out=output_directory, seeds=3, threads=1, progress=False)
    assert_same_scores(extended_runs[extended_runs["seed"] < 2].reset_index(drop=True), runs)
    labels = json.loads((output_directory / "labels.json").read_text())
    assert labels["test"]["targets"] == ClassificationDataModule(**DATA).test_rows.targets.tolist()


def test_small_data_is_cross_validated_without_splitting_groups(tmp_path):
    frame = pd.read_csv(TABLE).assign(person=lambda rows: rows.index // 4)
    frame.to_csv(path := tmp_path / "table.csv", index=False)
    data = {"source": path, "label": "emotion", "group": "person"}
    folds = study.Study(data).folds
    for split in "val", "test":
        rows = torch.cat([getattr(fold, f"{split}_rows").indices for fold in folds])
        assert len(folds) == 5
        assert sorted(rows.tolist()) == list(range(400))
    for fold in folds:
        splits = fold.train_rows, fold.val_rows, fold.test_rows
        assert sum(len((rows.indices // 4).unique()) for rows in splits) == 100
    assert folds[0].spec.preprocessor != folds[1].spec.preprocessor
    runs = run_comparison(tmp_path / "study", data, folds=2, seeds=1)
    assert "The folds do not show" in (tmp_path / "study" / "report.html").read_text()
    assert runs["fold"].tolist() == [0, 1, 0, 1]
    assert (pd.read_csv(tmp_path / "study" / "summary.csv")["test_error_ci"] > 0).all()


def test_folds_exclude_rows_held_out_by_test_size():
    held_out_indices = set(ClassificationDataModule(**DATA).test_rows.indices.tolist())
    for fold in study.Study(DATA, folds=3).folds:
        fold_indices = torch.cat(
            [x.indices for x in (fold.train_rows, fold.val_rows, fold.test_rows)]
        )
        assert set(fold_indices.tolist()) == set(range(400)) - held_out_indices


def test_median_configuration_matches_fit_with_median_decoder(tmp_path):
    data = DATA | {"classes": sorted(set(pd.read_csv(TABLE)["emotion"]))}
    run_comparison(tmp_path / "study", codebooks="one_hot", seeds=1)  # with unordered classes
    runs = run_comparison(
        tmp_path / "study", data, codebooks=["one_hot", "ordinal"], metric="mae", seeds=1
    )
    assert runs["codebook"].tolist() == ["one_hot"] * 2 + ["ordinal"] * 2
    assert len(get_run_mtimes(tmp_path / "study")) == 2
    seed_everything(0)
    model = CodeClassifier(decoder="median", **MODEL)
    options = {"max_epochs": EPOCH_COUNT, "default_root_dir": tmp_path, "accelerator": "cpu"}
    fit_metrics = training.fit(model, ClassificationDataModule(**data), **options).measures
    assert runs["test_mae"][1] == pytest.approx(fit_metrics["test_mae"]) != runs["test_mae"][0]
    assert runs["test_error"][1] == pytest.approx(fit_metrics["test_error"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"losses": ["hinge"]}, "loss must be one of"),
        ({"codebooks": ["max_distance"]}, "`num_outputs` is None"),
        ({"codebooks": ["ordinal"]}, "requires the order"),
        ({"baseline": "hadamard"}, "matches no configuration"),
        ({"trainer": {"devices": 2}}, "each run has one device"),
        ({"trainer": {"precision": "8"}}, "Precision"),
        ({"model": {"decoder": "hamming"}}, "the study has none"),
        ({"metric": "mae"}, "requires the order"),
        ({"folds": 0}, "folds must be"),
        ({"lrs": [0.1], "model": {"lr": 0.2}}, "not both"),
        ({"seeds": 0}, "seeds must be"),
        ({}, "has no study.json"),
    ],
)
def test_invalid_option_raises_before_writing_files(options, message, tmp_path):
    (tmp_path / "runs.csv").write_text("user data")
    with pytest.raises(ValueError, match=message):
        run_comparison(tmp_path, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"]


def test_compare_passes_positional_and_keyword_arguments_to_study():
    with pytest.raises(ValueError, match="seeds must be an integer"):
        study.compare(None, "binary", "ce", "softmax", 0)
    with pytest.raises(ValueError, match="alpha must be a number"):
        study.compare(alpha=2)
    with pytest.raises(TypeError, match="unexpected keyword argument 'seed'"):
        study.compare(seed=1)
