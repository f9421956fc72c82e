"""Run directories and checkpoints on an fsspec file system."""

import uuid

import fsspec
import numpy as np
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from occ_lightning import ClassificationDataModule, CodeClassifier, training
from occ_lightning.cli import main
from occ_lightning.study import Study


@pytest.fixture
def url(tmp_path):
    """An in-memory directory. The teardown checks that the test wrote no local file."""
    np.savez("rows.npz", x_train=np.random.RandomState(0).randn(80, 4), y_train=np.arange(80) % 4)
    url = f"memory://{uuid.uuid4().hex}"
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)
    assert [path.name for path in tmp_path.iterdir()] == ["rows.npz"]


def list_files(url):
    return sorted(path.split("/", 2)[2] for path in fsspec.filesystem("memory").find(url))


def test_run_directory_at_url_is_written_and_loaded(url):
    model = CodeClassifier("learnt", num_outputs=2, bits=4)
    options = {"default_root_dir": url, "callbacks": ModelCheckpoint(f"{url}/stock", "end")}
    run = training.fit(model, ClassificationDataModule("rows.npz"), max_epochs=1, **options)
    names = "best.ckpt", "best_before_rounding.ckpt", "hparams.yaml", "last.ckpt", "metrics.csv"
    assert list_files(url) == ["stock/end.ckpt", *(f"version_0/{name}" for name in names)]
    assert str(run.folder) == f"{url}/version_0"
    for location in run.folder, run.folder / "best.ckpt", url, f"{url}/stock/end.ckpt":
        assert training.evaluate(*training.load(location)).items() <= run.measures.items()


def test_cli_fits_resumes_and_tests_at_url(url, capsys):
    root_flag = f"--trainer.default_root_dir={url}/runs"
    assert main(["fit", root_flag, "--data.source=rows.npz", "--trainer.max_epochs=1"]) == 0
    assert main(["fit", root_flag, "--ckpt_path=last", "--trainer.max_epochs=2"]) == 0
    assert "in metrics.csv it is epoch" in capsys.readouterr().out
    assert "runs/version_1/config.yaml" in list_files(url)
    assert main(["test", root_flag, "--ckpt_path=best"]) == 0
    assert f"Metrics of {url}/runs/version_1/best.ckpt" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("logger", "expected"),
    [
        ("false", "by val_ce.\n"),
        ("{class_path: CSVLogger, init_args: {save_dir: logs}}", "logs/version_0/metrics.csv it"),
    ],
)
def test_fit_summary_mentions_metrics_file_only_if_logged(capsys, logger, expected):
    np.savez("rows.npz", x_train=np.eye(20), y_train=np.arange(20) % 2)
    flags = ["--data.source=rows.npz", "--trainer.max_epochs=1", f"--trainer.logger={logger}"]
    assert main(["fit", *flags]) == 0
    assert expected in capsys.readouterr().out


def test_study_rejects_url_as_output_directory():
    with pytest.raises(ValueError, match="`out` must be a local path, got the URL memory://study"):
        Study(out="memory://study")
