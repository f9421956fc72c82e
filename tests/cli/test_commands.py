"""`occ fit`, `validate`, `test` and `info`: checkpoints, configs, errors and help."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from helpers.digit_directories import TINY_MODEL_FLAGS, write_digits
from helpers.printed import parse_metrics

from occ_lightning import CodeClassifier
from occ_lightning.cli import main
from occ_lightning.cli.parser import SUBCOMMANDS

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"
DIGIT_LABELS = (1, 2, 3, 5, 7, 8, 9)
FAST_FLAGS = [
    *TINY_MODEL_FLAGS,
    "--trainer.max_epochs=2",
    "--data.batch_size=16",
    "--model.lr=0.03",
    "--data.source=digits",
]


@pytest.fixture(autouse=True)
def digit_directory(tmp_path):
    write_digits(tmp_path / "digits", labels=DIGIT_LABELS)


def test_checkpoint_alone_reproduces_test_and_validation_metrics(occ, tmp_path, monkeypatch):
    output = occ("fit", *FAST_FLAGS, "--model.codebook=binary", "--data.split_seed=5")
    assert "7 classes on 3 outputs" in output
    assert "version_0" in output
    fit_metrics = parse_metrics(output)
    with Path("runs/version_0/metrics.csv").open() as file:
        assert set(next(csv.reader(file))) == {
            "epoch",
            "step",
            "test_macro_f1",
            "test_balanced_accuracy",
        } | {f"test_recall/{digit}" for digit in "1235789"} | {
            f"{split}_{name}"
            for split in ("train", "val", "test")
            for name in ("loss", "ce", "mse", "error", "accuracy")
        }
    assert parse_metrics(occ("test", "--ckpt_path=best")).items() <= fit_metrics.items()

    other_directory = tmp_path / "other_directory"
    other_directory.mkdir()
    shutil.copy("runs/version_0/best.ckpt", other_directory)
    monkeypatch.chdir(other_directory)
    reloaded_metrics = parse_metrics(occ("test", "--ckpt_path=best.ckpt"))
    reloaded_metrics |= parse_metrics(occ("validate", "--ckpt_path=best.ckpt"))
    assert fit_metrics.items() <= reloaded_metrics.items()
    assert CodeClassifier.load_from_checkpoint("best.ckpt").spec.class_names == tuple("1235789")
    assert [path.name for path in other_directory.iterdir()] == ["best.ckpt"]


def test_saved_config_reproduces_the_run_in_a_new_directory(occ):
    Path("custom.yaml").write_text(
        "model: {codebook: {class_path: occ_lightning.Codebook, init_args: {matrix: "
        "[[1, 1, 1], [0, 0, 1], [0, 1, 0], [1, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]}}}"
    )
    first_output = occ("fit", "--config=custom.yaml", *FAST_FLAGS, "--seed_everything=4")
    second_output = occ("fit", "--config=runs/version_0/config.yaml")
    assert "custom" in second_output
    assert "version_1" in second_output
    assert parse_metrics(first_output) == parse_metrics(second_output)
    assert parse_metrics(first_output) != parse_metrics(
        occ("fit", "--config=custom.yaml", *FAST_FLAGS)
    )
    assert "version_2" in occ("test", "--config=custom.yaml", "--ckpt_path=last")


def test_modified_data_is_rejected_and_moved_data_is_accepted(occ):
    fit_metrics = parse_metrics(occ("fit", *FAST_FLAGS))
    shutil.copytree("digits", "moved")
    write_digits(Path("digits"), test_count=0, labels=DIGIT_LABELS, offset=1)
    for command in ("test", "validate", "fit"):
        assert "has changed" in occ(command, "--ckpt_path=last", fails=True)
    test_best = ("test", "--ckpt_path=best")
    assert "has changed" in occ(
        *test_best, "--data.source=moved", "--data.split_seed=1", fails=True
    )
    assert "10 classes" in occ(*test_best, "--data.source=mnist_sample", fails=True)
    assert parse_metrics(occ(*test_best, "--data.source=moved")).items() <= fit_metrics.items()

    write_digits(Path("moved"), train_count=0, test_count=50, labels=(7, 9))
    assert "the test rows of" in occ(*test_best, "--data.source=moved", fails=True)
    shutil.rmtree("digits")
    assert parse_metrics(occ(*test_best, "--data.test_source=moved"))["test_accuracy"] > 0.3
    assert "label 0" in occ(*test_best, "--data.test_source=mnist_sample", fails=True)


def test_resume_rejects_changed_options_and_accepts_more_epochs(occ):
    occ("fit", *FAST_FLAGS)
    for flag, expected in (
        ("--model.lr=0.5", "model.lr is 0.5"),
        ("--model.codebook=binary", "model.codebook"),
        ("--data.batch_size=8", "data.batch_size"),
        ("--seed_everything=1", "--seed_everything is 1"),
    ):
        assert expected in occ("fit", "--ckpt_path=last", flag, fails=True)
    assert not Path("runs/version_1").exists()
    occ("fit", *FAST_FLAGS, "--ckpt_path=last", "--trainer.max_epochs=3")
    assert torch.load("runs/version_1/last.ckpt")["epoch"] == 2


@pytest.mark.parametrize("name", ["one_hot", "binary", "constant_weight", "fast"])
def test_bundled_config_trains(occ, name):
    output = occ(
        "fit", f"--config={CONFIG_DIRECTORY / name}.yaml", *FAST_FLAGS, "--data.val_size=40"
    )
    assert f"Model: {name.replace('fast', 'one_hot')}," in output
    assert parse_metrics(output)["test_accuracy"] > 0.3


def test_fit_skips_test_stage_when_disabled_or_without_test_split(occ):
    assert set(parse_metrics(occ("fit", *FAST_FLAGS, "--test=false"))) == {"val_error", "val_ce"}
    write_digits(Path("untested"), test_count=0)
    assert "test_ce" not in occ("fit", *FAST_FLAGS, "--data.source=untested")
    assert "has no test split" in occ("test", "--ckpt_path=best", fails=True)


@pytest.mark.parametrize(
    "flag",
    [
        "--trainer.max_steps=3",
        "--trainer.check_val_every_n_epoch=5",
        "--trainer.limit_val_batches=0",
        "--trainer.val_check_interval=0.5",
        "--trainer.num_sanity_val_steps=2",
        "--trainer.logger=false",
        "--trainer.callbacks=ModelCheckpoint",
    ],
)
def test_trainer_options_still_produce_a_tested_checkpoint(occ, flag):
    assert "test_accuracy" in parse_metrics(occ("fit", *FAST_FLAGS, flag))
    assert "test_accuracy" in parse_metrics(occ("test", "--ckpt_path=last"))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "COMMAND"),
        (["train"], "'train'"),
        (["fit", "--model.colour=red"], "--model.colour"),
        (["fit", "--epochs=3"], "did you mean --trainer.max_epochs?"),
        (["fit", "--codebook", "binary"], "did you mean --model.codebook?"),
        (["fit", "--model.batch-size=8"], "did you mean --data.batch_size?"),
        (["fit", "--model.lr=fast"], "model.lr"),
        (["fit", "--model.codebook=morse"], "'morse'"),
        (["fit", "--model.num_classes=3"], "num_classes is 3"),
        (["fit", "--config=absent.yaml"], "absent.yaml"),
        (["fit", "--config=digits/train-images-idx3-ubyte"], "--config must be a UTF-8 text file"),
        (["fit", "--data.source=absent"], "absent does not exist"),
        (["fit", "--trainer.max_epochs=0"], "max_epochs"),
        (["fit", "--trainer.accelerator=abacus"], "abacus"),
        (["fit", "--trainer.devices=0"], "devices"),
        (["fit", "--seed_everything=-1"], "-1"),
        (["fit", "--trainer.precision=8"], "--trainer.precision cannot be 8"),
        (["fit", "--trainer.overfit_batches=1"], "overfit_batches"),
        (["fit", "--trainer.accumulate_grad_batches=0"], "accumulate_grad_batches"),
        (["test", "--ckpt_path=digits"], "checkpoint file not found: digits"),
        (["fit", "--ckpt_path=last"], "has a last.ckpt"),
        (["test"], "requires --ckpt_path"),
        (["validate"], "requires --ckpt_path"),
        (["test", "--ckpt_path=last"], "has a last.ckpt"),
        (["test", "--ckpt_path=absent.ckpt"], "absent.ckpt"),
        (["info", "--xml"], "--xml"),
    ],
)
def test_invalid_arguments_print_one_line_and_create_no_run(occ, arguments, expected):
    assert expected in occ(*arguments, fails=True)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("model:\n  lr: 0.1\nmodel:\n  loss: mse\n", "duplicate key model on lines 1 and 3"),
        ("model:\n  lr: 0.1\nmodel.lr: 0.2\n", "duplicate key model.lr on lines 2 and 3"),
        ("model:\n  code_book: binary\n", "did you mean model.codebook?"),
    ],
)
def test_duplicate_or_unknown_config_key_is_rejected(occ, text, expected):
    Path("custom.yaml").write_text(text)
    assert expected in occ("fit", "--config=custom.yaml", *FAST_FLAGS, fails=True)


def test_help_lists_model_and_data_options_before_trainer_options(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--help"])
    text = capsys.readouterr().out
    assert text.index("--model.backbone") < text.index("--data.source") < text.index("--trainer.")
    assert len(text.splitlines()) < 150
    assert "--trainer.min_epochs" not in text


@pytest.mark.parametrize("command", SUBCOMMANDS)
def test_help_has_an_example_and_no_markup(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help-all" if command == "fit" else "--help"])
    text = capsys.readouterr().out
    assert f"occ {command} " in text.partition("example")[2]
    assert not any(markup in text for markup in ("``", ":paramref:", "<class"))
    assert ("--trainer.min_epochs" in text) == (command == "fit")


def test_run_directory_resolves_to_best_for_test_and_last_for_resume(occ):
    occ("fit", *FAST_FLAGS)
    for directory in "runs", "runs/version_0":
        assert "runs/version_0/best.ckpt" in occ("test", f"--ckpt_path={directory}")
    assert "version_0/last.ckpt" in occ(
        "fit", "--ckpt_path=runs/version_0", "--trainer.max_epochs=3"
    )


def test_info_reports_kernels(occ):
    info = json.loads(occ("info", "--json"))
    assert info["cuda_available"] is torch.cuda.is_available()
    assert "cuda_kernel_built" in info
    for device, output_layer in info["output_layer_paths"].items():
        uses_reference = info["cuda_paths"][device]["path"] == "reference"
        assert (output_layer["path"] == "reference") == uses_reference
    assert f"CPU kernel in use: {info['cpu_kernel'] or 'none'}" in occ("info")


def test_fast_dev_run_is_excluded_from_best_lookup(occ):
    assert "fast_dev_run" in occ("fit", *FAST_FLAGS, "--trainer.fast_dev_run=true")
    assert "has a best.ckpt" in occ("test", "--ckpt_path=best", fails=True)


def test_diverged_or_finished_fit_reports_an_error(occ):
    no_progress_bar = "--trainer.enable_progress_bar=false"
    assert "diverged" in occ("fit", *FAST_FLAGS, no_progress_bar, "--model.lr=1e9", fails=True)
    assert "has finished" in occ("fit", "--ckpt_path=last", fails=True)


def test_help_titles_do_not_depend_on_docstrings(capsys, monkeypatch):
    monkeypatch.setattr(CodeClassifier, "__doc__", "Summary line.\n\nLong description.")
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--help"])
    titles = re.findall(r"(?m)^(\S.*):$", capsys.readouterr().out)
    assert titles == [
        "options",
        "model",
        "data",
        "Lightning's Trainer",
        "optimizer",
        "scheduler",
        "checkpoint",
    ]


def test_print_config_includes_defaults(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--model.lr=0.5", "--print_config"])
    config = yaml.safe_load(capsys.readouterr().out)
    assert config["model"]["lr"] == 0.5
    assert config["data"]["source"] == "mnist_sample"
