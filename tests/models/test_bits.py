"""With `bits` set, the model that is tested, saved or exported has rounded codewords."""

import numpy as np
import pytest
import torch
from helpers.trainers import create_trainer, ignore_lightning_warnings
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch.testing import assert_close

from occ_lightning import ClassificationDataModule, CodeClassifier, training
from occ_lightning.models.rounding import round_codewords

pytestmark = ignore_lightning_warnings


@pytest.fixture
def datamodule():
    rng = np.random.RandomState(0)
    labels = np.arange(400) % 20
    inputs = rng.randn(20, 6)[labels] + 0.3 * rng.randn(400, 6)
    return ClassificationDataModule.from_datasets((inputs, labels), test_size=60, batch_size=64)


def create_model():
    torch.manual_seed(0)
    return CodeClassifier("learnt", num_outputs=4, bits=9, hidden=[16], dropout=0)


@pytest.mark.parametrize("use_weight_averaging", [False, True])
def test_stock_checkpoint_equals_rounded_model(datamodule, use_weight_averaging):
    model = create_model()
    callbacks = [WeightAveraging()] if use_weight_averaging else []
    trainer = create_trainer(*callbacks, max_epochs=2)
    trainer.fit(model, datamodule)
    expected = trainer.test(model, datamodule, verbose=False)

    loaded = CodeClassifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert loaded.codebook.num_outputs == 9
    assert loaded.codebook == model.codebook
    assert_close(create_trainer().test(loaded, datamodule, verbose=False), expected)
    if not use_weight_averaging:
        assert trainer.test(model, datamodule, ckpt_path="best", verbose=False) == expected


def test_rounded_checkpoint_resumes_with_real_valued_codewords(datamodule):
    trainer = create_trainer(ModelCheckpoint(".", "{epoch}", save_top_k=-1), max_epochs=2)
    expected = create_model()
    trainer.fit(expected, datamodule)

    trainer = create_trainer(ModelCheckpoint(".", "resumed"), max_epochs=2)
    actual = create_model()
    trainer.fit(actual, datamodule, ckpt_path="epoch=0.ckpt")
    assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_run_checkpoints_are_rounded_except_best_before_rounding(datamodule):
    run_directory = training.fit(create_model(), datamodule, max_epochs=2).folder
    for stem, output_count in ("best", 9), ("last", 9), ("best_before_rounding", 4):
        model = CodeClassifier.load_from_checkpoint(run_directory / f"{stem}.ckpt")
        training.evaluate(model, datamodule)
        assert model.head.num_outputs == output_count


def test_bits_override_on_load_rounds_for_evaluation_and_blocks_export(datamodule):
    run = training.fit(CodeClassifier("learnt", num_outputs=4), datamodule, max_steps=2)
    model = CodeClassifier.load_from_checkpoint(run.folder / "best.ckpt", bits=9)
    expected = CodeClassifier.load_from_checkpoint(run.folder / "best.ckpt", bits=9)
    with pytest.raises(ValueError, match="`bits` is 9, but the codewords are not rounded"):
        training.export(model, "model.pt2")
    round_codewords(expected, datamodule)
    assert training.evaluate(model, datamodule) == training.evaluate(expected, datamodule)
