"""Frozen checkpoints from release 0.1.0, with that release's metrics and predictions.

Never regenerate the fixtures: every later version must load them. See docs/checkpoints.md.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.digit_directories import load_sample_digits
from helpers.photos import render_photo, write_class_directories
from lightning.pytorch import Trainer

from occ_lightning import ClassificationDataModule, Codebook, CodeClassifier, training
from occ_lightning.training.trainer import suppress_lightning_messages

MNIST_CHECKPOINT_PATH = Path(__file__).parents[1] / "training" / "format_1.ckpt"
FIXTURE_DIRECTORY = Path(__file__).parents[1] / "training" / "format_1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
FRAME = pd.read_csv(FIXTURE_DIRECTORY / "table.csv")


@pytest.fixture(params=EXPECTED)
def checkpoint_name(request, tmp_path):
    """The stem of each checkpoint, with its data sources recreated in the working directory."""
    shutil.copy(FIXTURE_DIRECTORY / "table.csv", tmp_path)
    write_class_directories(Path("digits"), *load_sample_digits("train", 300), suffix=".pgm")
    return request.param


def create_datamodule(checkpoint_name):
    if checkpoint_name == "dataframe":
        arrays = FRAME[["height", "Nr"]], FRAME["kind"]
        return ClassificationDataModule.from_datasets(arrays, test_size=20, batch_size=16)
    if checkpoint_name == "table":
        return ClassificationDataModule("table.csv", label="kind", batch_size=16)
    return ClassificationDataModule("digits", batch_size=16)


def load_checkpoint(checkpoint_name, path=None):
    model, datamodule = training.load(path or FIXTURE_DIRECTORY / f"{checkpoint_name}.ckpt")
    if checkpoint_name == "dataframe":  # A checkpoint does not store in-memory data.
        datamodule = create_datamodule(checkpoint_name)
    return model, datamodule


def test_mnist_checkpoint_reproduces_recorded_metrics():
    model, datamodule = training.load(MNIST_CHECKPOINT_PATH)
    assert model.codebook == Codebook.constant_weight(10)
    assert model.temperature == pytest.approx(0.71594, abs=1e-4)
    metrics = training.evaluate(model, datamodule, accelerator="cpu")
    assert metrics["test_accuracy"] == pytest.approx(0.849, abs=1e-3)
    assert metrics["test_ce"] == pytest.approx(0.497185, abs=1e-4)


def test_mnist_checkpoint_resumes():
    model, datamodule = training.load(MNIST_CHECKPOINT_PATH)
    run = training.fit(model, datamodule, ckpt_path=MNIST_CHECKPOINT_PATH, test=False, max_steps=75)
    assert run.trainer.global_step == 75
    assert run.trainer.current_epoch == 2


def test_stock_trainer_restores_weights_and_temperature():
    model = CodeClassifier("constant_weight", channels=[2, 4], head_width=8, head_depth=1)
    datamodule = ClassificationDataModule()
    with suppress_lightning_messages():
        trainer = Trainer(logger=False, accelerator="cpu", enable_progress_bar=False)
        (metrics,) = trainer.test(model, datamodule, MNIST_CHECKPOINT_PATH, verbose=False)
    assert metrics["test_ce"] == pytest.approx(0.497185, abs=1e-4)


def test_checkpoint_reproduces_recorded_metrics(checkpoint_name):
    model, restored_datamodule = load_checkpoint(checkpoint_name)
    expected = EXPECTED[checkpoint_name]["measures"]
    for datamodule in restored_datamodule, create_datamodule(checkpoint_name):
        metrics = training.evaluate(model, datamodule)
        metrics |= training.evaluate(model, datamodule, "validate")
        assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=2e-3)


def test_checkpoint_reproduces_recorded_predictions(checkpoint_name):
    model, _ = load_checkpoint(checkpoint_name)
    if checkpoint_name == "handwriting":
        rng = np.random.RandomState(0)
        inputs = [render_photo(image, rng) for image in load_sample_digits("test", 12)[0]]
    else:
        inputs = FRAME.iloc[:12, ::-1]
    probabilities, classes = model.predict(inputs)
    expected = EXPECTED[checkpoint_name]
    assert [model.spec.class_names[index] for index in classes[:, 0]] == expected["labels"]
    assert probabilities[:, 0].tolist() == pytest.approx(expected["probabilities"], abs=2e-3)


@pytest.mark.parametrize("resume", [True, False])
def test_further_training_preserves_splits_and_preprocessing(checkpoint_name, resume):
    model, original_datamodule = load_checkpoint(checkpoint_name)
    training.evaluate(model, original_datamodule)
    if resume:
        options = {"ckpt_path": FIXTURE_DIRECTORY / f"{checkpoint_name}.ckpt", "max_epochs": 21}
    else:
        options = {"max_epochs": 1}
    run = training.fit(model, create_datamodule(checkpoint_name), **options)
    assert torch.load(run.folder / "last.ckpt")["occ_lightning"]["format_version"] == 3

    model, datamodule = load_checkpoint(checkpoint_name, run.folder / "best.ckpt")
    assert training.evaluate(model, datamodule).items() <= run.measures.items()
    for split in "train_rows", "val_rows", "test_rows":
        expected = getattr(original_datamodule, split).inputs
        assert torch.equal(getattr(datamodule, split).inputs, expected)


def test_new_model_resplits_restored_datamodule(checkpoint_name):
    model, datamodule = load_checkpoint(checkpoint_name)
    training.evaluate(model, datamodule)
    training.fit(CodeClassifier(), datamodule, max_steps=1)
    expected = create_datamodule(checkpoint_name).create_record().fingerprints
    assert datamodule.create_record().fingerprints == expected


@pytest.mark.parametrize("checkpoint_name", ["handwriting"], indirect=True)
def test_refit_with_other_split_seed_requires_original_source(checkpoint_name):
    model, original_datamodule = load_checkpoint(checkpoint_name)
    train_indices = set(original_datamodule.train_rows.indices.tolist())
    datamodule = ClassificationDataModule("digits", split_seed=3)
    model.prepare_fit(datamodule)
    assert train_indices.isdisjoint(datamodule.test_rows.indices.tolist())

    next(Path("digits").glob("3/*")).unlink()
    with pytest.raises(ValueError, match="earlier training rows are unknown"):
        training.fit(load_checkpoint(checkpoint_name)[0], ClassificationDataModule("digits"))
