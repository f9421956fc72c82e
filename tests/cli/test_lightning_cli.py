"""Stock LightningCLI and CodeCLI, with classes and optimizers specified in a config."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers.printed import parse_metrics
from helpers.trainers import ignore_lightning_warnings
from helpers.user_code import Scaled
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.cli import LightningCLI

from occ_lightning import ClassificationDataModule, CodeClassifier
from occ_lightning.cli import CodeCLI

pytestmark = ignore_lightning_warnings
BACKBONE = {"class_path": "helpers.user_code.Backbone", "init_args": {"width": 24}}
STOCK_RUN_DIRECTORY = Path("lightning_logs/version_0")


@pytest.fixture
def flags(tmp_path):
    """Flags for a short fit on a table of 5 features and 3 imbalanced classes."""
    rng = np.random.RandomState(0)
    labels = rng.choice(3, 400, p=[0.6, 0.3, 0.1])
    frame = pd.DataFrame(rng.randn(400, 5) + 4 * np.eye(5)[labels] + 50).add_prefix("x")
    frame["label"] = np.array(["ash", "elm", "oak"])[labels]
    frame.to_csv(tmp_path / "table.csv", index=False)
    return [
        f"--data.source={tmp_path / 'table.csv'}",
        "--data.batch_size=32",
        "--trainer.max_epochs=3",
        "--trainer.enable_progress_bar=false",
        "--trainer.accelerator=cpu",
    ]


def run_stock_cli(*arguments, **options):
    return LightningCLI(
        CodeClassifier,
        ClassificationDataModule,
        seed_everything_default=0,
        args=list(arguments),
        **options,
    )


@pytest.mark.parametrize("extra_flags", [["--optimizer=AdamW"], [f"--model.backbone={BACKBONE}"]])
def test_stock_cli_trains_and_both_clis_accept_its_config(flags, occ, extra_flags):
    assert (
        run_stock_cli("fit", *flags, *extra_flags).trainer.callback_metrics["val_accuracy"] > 0.85
    )
    checkpoint_flags = (
        f"--config={STOCK_RUN_DIRECTORY}/config.yaml",
        f"--ckpt_path={next(STOCK_RUN_DIRECTORY.glob('*/*.ckpt'))}",
    )
    test_metrics = run_stock_cli("test", *checkpoint_flags).trainer.callback_metrics
    assert parse_metrics(occ("test", *checkpoint_flags))["test_ce"] == pytest.approx(
        float(test_metrics["test_ce"]), abs=1e-5
    )
    assert (
        run_stock_cli("fit", *checkpoint_flags, "--trainer.max_epochs=4").trainer.global_step == 40
    )
    assert parse_metrics(occ("fit", checkpoint_flags[0]))["test_accuracy"] > 0.85
    run_stock_cli("predict", *checkpoint_flags)


@pytest.mark.parametrize(
    "model",
    [
        {"backbone": BACKBONE},
        {"class_path": "helpers.user_code.Scaled", "init_args": {"scale": 2, "codebook": "binary"}},
    ],
)
def test_class_is_loaded_from_config_and_never_from_checkpoint(flags, occ, model):
    Path("custom.yaml").write_text(yaml.safe_dump({"model": model}))
    fit_metrics = parse_metrics(occ("fit", "--config=custom.yaml", "--model.head_width=16", *flags))
    assert "config.yaml as --config" in occ("test", "--ckpt_path=best", fails=True)
    config = "--config=runs/version_0/config.yaml"
    assert parse_metrics(occ("test", config, "--ckpt_path=best")).items() <= fit_metrics.items()
    assert parse_metrics(occ("fit", config)) == fit_metrics
    occ("fit", config, "--ckpt_path=last", "--trainer.max_epochs=4")


def test_stock_subclass_mode_restores_the_subclass(flags):
    run_stock_cli(
        "fit",
        "--model=helpers.user_code.Scaled",
        "--model.scale=2",
        *flags,
        subclass_mode_model=True,
    )
    checkpoint_flags = (
        f"--config={STOCK_RUN_DIRECTORY}/config.yaml",
        f"--ckpt_path={next(STOCK_RUN_DIRECTORY.glob('*/*.ckpt'))}",
    )
    assert (
        run_stock_cli("test", *checkpoint_flags, subclass_mode_model=True).model.hparams.scale == 2
    )


def test_custom_optimizer_and_scheduler_train_and_resume(flags, occ):
    optimizer_flags = [
        "--optimizer=SGD",
        "--optimizer.lr=0.1",
        "--lr_scheduler=StepLR",
        "--lr_scheduler.step_size=2",
    ]
    assert parse_metrics(occ("fit", *flags, *optimizer_flags))["test_accuracy"] > 0.85
    resume_arguments = "fit", "--ckpt_path=runs/version_0/last.ckpt", "--trainer.max_epochs=4"
    assert "trained with SGD and StepLR" in occ(
        *resume_arguments, "--trainer.enable_progress_bar=false", fails=True
    )
    occ("fit", "--config=runs/version_0/config.yaml", *resume_arguments[1:])
    (state,) = torch.load(max(Path("runs").glob("*/last.ckpt")))["optimizer_states"]
    assert state["param_groups"][0]["lr"] == pytest.approx(0.001)
    assert "requires --optimizer" in occ("fit", *flags, *optimizer_flags[2:], fails=True)
    assert "no effect" in occ("fit", *flags, *optimizer_flags, "--model.lr=1", fails=True)


@pytest.mark.parametrize("monitor", ["error", "ce", "mse"])
def test_monitor_selects_the_printed_epoch(flags, monitor, capsys):
    scores = {"error": [3, 1, 2], "ce": [2, 3, 1], "mse": [1, 2, 3], "accuracy": [0, 0, 0]}

    class FixedMetricsClassifier(CodeClassifier):
        def on_validation_epoch_end(self):
            self.log_dict(
                {f"val_{name}": values[self.current_epoch] for name, values in scores.items()}
            )

    CodeCLI(FixedMetricsClassifier, args=["fit", *flags, f"--monitor={monitor}"])
    best_epoch = scores[monitor].index(1)
    assert torch.load("runs/version_0/best.ckpt")["epoch"] == best_epoch
    assert f"Kept epoch {best_epoch + 1}, by val_{monitor}" in capsys.readouterr().out


@pytest.mark.parametrize("weights", ["balanced", "1,2,3", "{ash: 1, elm: 2, oak: 3}"])
def test_cli_subclass_sets_defaults(flags, weights):
    class CustomCLI(CodeCLI):
        def add_arguments_to_parser(self, parser):
            parser.add_lightning_class_args(EarlyStopping, "stop")
            parser.set_defaults({"model.scale": 4, "stop.monitor": "val_ce"})

    cli = CustomCLI(Scaled, args=["fit", *flags, f"--model.class_weight={weights}"])
    assert cli.trainer.early_stopping_callback.monitor == "val_ce"
    assert isinstance(cli, LightningCLI)
    assert cli.trainer.current_epoch == 3
    assert cli.model.hparams.scale == 4
    assert cli.model.criterion.weight.argmax() == 2


@pytest.mark.slow
def test_peak_memory_is_independent_of_validation_row_count():
    x, y = np.random.RandomState(0).randn(80_000, 8).astype(np.float32), np.arange(80_000) % 50_000

    def measure_peak_megabytes(row_count):
        np.savez(
            "d.npz",
            x_train=x[:50_000],
            y_train=y[:50_000],
            x_val=x[-row_count:],
            y_val=y[-row_count:],
        )
        command = ["-m", "occ_lightning", "fit", "--data.source=d.npz", "--trainer.max_steps=3"]
        _, status, usage = os.wait4(subprocess.Popen([sys.executable, *command]).pid, 0)
        assert status == 0
        return usage.ru_maxrss / 1024

    assert measure_peak_megabytes(20_000) < measure_peak_megabytes(1_000) + 200
