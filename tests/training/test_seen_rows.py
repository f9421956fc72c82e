"""Rows used in an earlier fit of the same weights never enter a held-out split."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.trainers import create_trainer, ignore_lightning_warnings
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, TensorDataset

from occ_lightning import ClassificationDataModule, CodeClassifier, training
from occ_lightning.data.splitting.leakage import Exposure

pytestmark = ignore_lightning_warnings
RNG = np.random.RandomState(0)
FRAME = pd.DataFrame(RNG.randn(500, 6)).add_prefix("x").assign(label=RNG.randint(3, size=500))


def create_csv_datamodule(frame, **data_options):
    frame.to_csv("rows.csv", index=False)
    return ClassificationDataModule("rows.csv", **data_options)


def fit_table(model, frame, **data_options):
    """Return the reloaded model, and the `frame.index` values of the train, val and test splits."""
    datamodule = create_csv_datamodule(frame, **data_options)
    run = training.fit(model, datamodule, max_steps=1, test=False, enable_progress_bar=False)
    splits = datamodule.train_rows, datamodule.val_rows, datamodule.test_rows
    index_sets = [set(frame.index[split.indices.numpy()]) for split in splits]
    return CodeClassifier.load_from_checkpoint(run.folder / "best.ckpt"), *index_sets


def test_successive_fits_never_hold_out_seen_row():
    model = CodeClassifier()
    trained_indices, validated_indices = set(), set()
    for frame, options in [
        (FRAME[:300], {}),
        (FRAME[:300], {"split_seed": 1}),
        (FRAME[:310], {}),
        (FRAME[400:], {}),
        (FRAME[:400].sample(frac=1, random_state=0).iloc[:, ::-1], {}),
        (FRAME.round(4), {"split_seed": 2}),
    ]:
        model, train_indices, val_indices, test_indices = fit_table(model, frame, **options)
        assert val_indices.isdisjoint(trained_indices)
        assert test_indices.isdisjoint(trained_indices | validated_indices)
        assert len(val_indices) == len(frame) // 10
        assert len(test_indices) == len(frame) // 10
        trained_indices |= train_indices
        validated_indices |= val_indices


def test_seen_rows_stores_each_row_once():
    model, *_ = fit_table(CodeClassifier(), FRAME[:490])
    model, train_indices, *_ = fit_table(model, FRAME)
    hash_count = sum(
        len(row_set.hashes)
        for row_set in model.seen_rows.row_sets
        if row_set.exposure == Exposure.TRAINED
    )
    assert hash_count == len(train_indices)


def test_refit_raises_without_enough_unseen_rows():
    model, train_indices, *_ = fit_table(CodeClassifier(), FRAME)
    with pytest.raises(ValueError, match=r"cannot hold out 250 test rows: only 50 .* unseen"):
        fit_table(model, FRAME, test_size=0.5)
    FRAME.loc[list(train_indices)].round(5).to_csv("seen.csv", index=False)
    for options in {}, {"split_seed": 1}:
        with pytest.raises(ValueError, match="largely a copy"):
            fit_table(model, FRAME, test_source="seen.csv", **options)


def test_refit_on_duplicate_inputs_excludes_trained_occurrences():
    frame = (FRAME[["x3", "x4", "x5"]] > 0).assign(label=FRAME["label"]).astype(int)
    model, train_indices, *_ = fit_table(CodeClassifier(), frame[:480])
    _, _, val_indices, test_indices = fit_table(model, frame, split_seed=1)
    assert len(val_indices) == 50
    assert len(test_indices) == 50
    assert train_indices.isdisjoint(val_indices | test_indices)


def test_refit_excludes_new_rows_of_trained_group():
    frame = FRAME.assign(patient=np.arange(500) % 50)
    model, train_indices, *_ = fit_table(CodeClassifier(), frame[:250], group="patient")
    new_frame = frame[250:].astype({"patient": float})
    _, _, val_indices, test_indices = fit_table(model, new_frame, group="patient", split_seed=1)
    trained_groups = {index % 50 for index in train_indices}
    held_out_groups = {index % 50 for index in val_indices | test_indices}
    assert trained_groups.isdisjoint(held_out_groups)


def test_refit_on_images_excludes_training_rows():
    images = RNG.randint(256, size=(210, 5, 7), dtype=np.uint8)
    labels = np.arange(210) % 2
    model = CodeClassifier(channels=[2])

    datamodule = ClassificationDataModule.from_datasets((images[:200], labels[:200]))
    create_trainer(max_steps=1).fit(model, datamodule)
    train_indices = set(datamodule.train_rows.indices.tolist())

    datamodule = ClassificationDataModule.from_datasets((images, labels))
    create_trainer(max_steps=1).fit(model, datamodule)
    assert train_indices.isdisjoint(datamodule.val_rows.indices.tolist())


@pytest.mark.parametrize("transfer_method", ["state_dict", "partial_state_dict", "backbone"])
def test_seen_rows_transfer_with_weights(transfer_method):
    source_model, train_indices, *_ = fit_table(CodeClassifier(), FRAME)
    if transfer_method == "backbone":
        target_model = CodeClassifier(backbone=source_model.backbone)
    else:
        state = source_model.state_dict()
        if transfer_method == "partial_state_dict":
            state = {key: value for key, value in state.items() if not key.startswith("head.")}
        target_model = CodeClassifier(num_classes=3, input_shape=6)
        target_model.load_state_dict(state, strict=False)
    datamodule = create_csv_datamodule(FRAME, split_seed=1)
    target_model.prepare_fit(datamodule)
    assert train_indices.isdisjoint(datamodule.test_rows.indices.tolist())


def test_fit_on_custom_loader_requires_explicit_splits_afterwards():
    inputs, labels = torch.randn(150, 6), torch.arange(150) % 3
    model = CodeClassifier(num_classes=3, input_shape=6)
    loader = DataLoader(TensorDataset(inputs[:100], labels[:100]), 50)
    create_trainer(max_steps=1).fit(model, loader, loader)

    datamodule = ClassificationDataModule.from_datasets((inputs, labels), test_size=20)
    with pytest.raises(ValueError, match="may have seen 20 of the 20 test rows"):
        training.evaluate(model, datamodule)
    with pytest.raises(ValueError, match="earlier training rows are unknown"):
        training.fit(model, datamodule)

    datamodule = ClassificationDataModule.from_datasets(
        (inputs[:100], labels[:100]),
        (inputs[100:120], labels[100:120]),
        (inputs[120:], labels[120:]),
    )
    assert "test_accuracy" in training.fit(model, datamodule, max_steps=1).measures


def test_fit_on_datamodule_loaders_records_seen_rows():
    model = CodeClassifier(num_classes=3, input_shape=6)
    datamodule = create_csv_datamodule(FRAME)
    model.build(datamodule.spec)
    trainer = create_trainer(max_steps=1)
    trainer.fit(model, datamodule.train_dataloader(), datamodule.val_dataloader())
    assert "test_accuracy" in training.evaluate(model, datamodule)
    with pytest.raises(ValueError, match=r"have seen \d+ of the 50 test rows"):
        training.evaluate(model, create_csv_datamodule(FRAME, split_seed=1))


@pytest.mark.slow
def test_ddp_spawn_returns_seen_rows_to_main_process(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    model = CodeClassifier()
    datamodule = create_csv_datamodule(FRAME)
    options = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
    Trainer(strategy="ddp_spawn", devices=2, max_epochs=1, **options).fit(model, datamodule)
    assert model.data_record.fingerprints == datamodule.create_record().fingerprints
    assert "test_accuracy" in training.evaluate(model, datamodule)
    with pytest.raises(ValueError, match="split has changed"):
        training.evaluate(model, create_csv_datamodule(FRAME, split_seed=1))
    with pytest.raises(ValueError, match="largely a copy"):
        training.evaluate(model, create_csv_datamodule(FRAME, test_source="rows.csv"))
