"""A resumed fit produces the same batches and weights as an uninterrupted one."""

import pytest
import torch
from helpers.digit_directories import TINY_MODEL_OPTIONS, write_digits
from helpers.trainers import create_trainer, ignore_lightning_warnings
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from occ_lightning import ClassificationDataModule, CodeClassifier, training


class SimulatedCrashError(Exception):
    pass


class CrashInThirdEpoch(Callback):
    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (2, 1):
            raise SimulatedCrashError


def create_dropout_backbone():
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.3), nn.Linear(784, 16))


@pytest.mark.parametrize(
    "options",
    [{"max_epochs": 4}, {"max_steps": 18}, {"max_epochs": 4, "accumulate_grad_batches": 2}],
)
def test_resumed_fit_with_dropout_equals_uninterrupted_fit(tmp_path, options):
    source = write_digits(tmp_path / "digits")

    def start_fit(root_directory, **overrides):
        seed_everything(7)
        model = CodeClassifier("binary", backbone=create_dropout_backbone(), head_width=16)
        datamodule = ClassificationDataModule(source, batch_size=64)
        overrides |= {"default_root_dir": root_directory, "accelerator": "cpu"}
        return training.fit(model, datamodule, **options, **overrides)

    expected_run = start_fit(tmp_path / "uninterrupted")
    with pytest.raises(SimulatedCrashError):
        start_fit(tmp_path / "interrupted", callbacks=[CrashInThirdEpoch()])
    seed_everything(99)
    path = tmp_path / "interrupted/version_0/last.ckpt"
    model, datamodule = training.load(path, {"backbone": create_dropout_backbone()})
    resumed_run = training.fit(
        model, datamodule, ckpt_path=path, default_root_dir=tmp_path, accelerator="cpu"
    )

    assert resumed_run.measures == expected_run.measures
    for filename in ("best.ckpt", "last.ckpt"):
        actual = torch.load(resumed_run.folder / filename)["state_dict"]
        expected = torch.load(expected_run.folder / filename)["state_dict"]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_resume_preserves_best_checkpoint_of_previous_run(tmp_path):
    class ZeroHeadAfterFirstEpoch(Callback):
        def on_validation_start(self, trainer, pl_module):
            if trainer.current_epoch > 0:
                pl_module.head.linear.weight.data.zero_()

    datamodule = ClassificationDataModule(write_digits(tmp_path), batch_size=16)
    options = {"default_root_dir": tmp_path, "callbacks": [ZeroHeadAfterFirstEpoch()]}
    first_run = training.fit(
        CodeClassifier(**TINY_MODEL_OPTIONS), datamodule, max_epochs=2, **options
    )
    path = first_run.folder / "last.ckpt"
    resumed_run = training.fit(*training.load(path), ckpt_path=path, max_epochs=3, **options)
    assert resumed_run.folder != first_run.folder
    assert torch.load(resumed_run.folder / "last.ckpt")["epoch"] == 2
    assert resumed_run.measures == first_run.measures


def test_evaluate_rejects_untrained_model():
    with pytest.raises(ValueError, match="untrained"):
        training.evaluate(CodeClassifier(), ClassificationDataModule())


class BatchRecorder(Callback):
    """Records the epoch, batch index and input checksum of each global step."""

    def __init__(self):
        self.batches = {}

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        checksum = float(batch[0].sum())
        self.batches[trainer.global_step] = trainer.current_epoch, batch_idx, checksum


def create_model_and_datamodule(**data_options):
    """Return a model with dropout, and a data module with 5 batches per epoch."""
    seed_everything(0)
    arrays = torch.randn(60, 3), [0, 1] * 30
    datamodule = ClassificationDataModule.from_datasets(
        arrays, val_size=10, batch_size=10, **data_options
    )
    return CodeClassifier(hidden=[8]), datamodule


@ignore_lightning_warnings
@pytest.mark.filterwarnings("error:You're resuming", "ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize("options", [{"max_epochs": 3}, {"max_steps": 15, "val_check_interval": 2}])
def test_resume_from_any_step_equals_uninterrupted_fit(tmp_path, options):
    def record_fit(*callbacks, ckpt_path=None):
        recorder = BatchRecorder()
        run = training.fit(
            *create_model_and_datamodule(),
            ckpt_path=ckpt_path,
            callbacks=[recorder, *callbacks],
            default_root_dir=tmp_path,
            accelerator="cpu",
            **options,
        )
        return recorder.batches, torch.load(run.folder / "last.ckpt")["state_dict"]

    checkpoint_callback = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    all_batches, expected_state = record_fit(checkpoint_callback)
    for resume_step in 2, 5, 8:
        batches, state = record_fit(ckpt_path=tmp_path / f"step={resume_step}.ckpt")
        assert batches == {step: all_batches[step] for step in all_batches if step >= resume_step}
        torch.testing.assert_close(state, expected_state, rtol=0, atol=0)


@ignore_lightning_warnings
@pytest.mark.parametrize("num_workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_stock_trainer_resumes_epoch_interrupted_by_max_steps(tmp_path, num_workers):
    def run_fit(recorder, max_steps, ckpt_path=None):
        trainer = create_trainer(recorder, max_steps=max_steps, default_root_dir=tmp_path)
        trainer.fit(*create_model_and_datamodule(num_workers=num_workers), ckpt_path=ckpt_path)
        return trainer.checkpoint_callback.best_model_path

    actual, expected = BatchRecorder(), BatchRecorder()
    path = None
    for max_steps in 2, 5, 7, 12:
        path = run_fit(actual, max_steps, path)
    run_fit(expected, 12)
    assert actual.batches == expected.batches
