"""A new fit on trained weights reuses their preprocessor and their record of seen rows."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.trainers import create_trainer, ignore_lightning_warnings
from PIL import Image
from torch import nn
from torch.testing import assert_close

from occ_lightning import ClassificationDataModule, CodeClassifier

pytestmark = ignore_lightning_warnings


def fit_model(model, datamodule):
    create_trainer(max_steps=1, enable_checkpointing=False).fit(model, datamodule)
    return model


def create_table(seed, shift=0.0):
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(generator.normal(shift, size=(300, 3)), columns=["aa", "bb", "cc"])
    return frame.assign(label=generator.integers(3, size=300))


def create_datamodule(frame, split_seed=0, **options):
    return ClassificationDataModule.from_datasets(
        frame, test_size=0.1, split_seed=split_seed, **options
    )


def count_leaked_rows(source_data, target_data):
    is_leaked = torch.isin(target_data.test_rows.indices, source_data.train_rows.indices)
    return int(is_leaked.sum())


def test_refit_preserves_column_order_and_scaling():
    model = fit_model(CodeClassifier(), create_datamodule(create_table(0)))
    expected = model.spec.preprocessor
    shifted_frame = create_table(1, shift=3).iloc[:, ::-1]
    datamodule = create_datamodule(
        shifted_frame.assign(patient=np.arange(300) // 2), group="patient"
    )
    assert fit_model(model, datamodule).spec.preprocessor == expected
    assert datamodule.train_rows.inputs.mean() > 1
    assert "(150 groups)" in datamodule.describe()


def test_refit_with_missing_column_raises():
    model = fit_model(CodeClassifier(), create_datamodule(create_table(0)))
    with pytest.raises(ValueError, match="is missing the columns"):
        fit_model(model, create_datamodule(create_table(1).rename(columns={"aa": "dd"})))


def load_backbone_weights(backbone):
    file = io.BytesIO()
    torch.save(backbone.state_dict(), file)
    model = CodeClassifier(num_classes=3, input_shape=3, hidden=[256], backbone="mlp")
    model.backbone.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_close(model.backbone.state_dict(), backbone.state_dict())
    return model


@pytest.mark.parametrize(
    "create_model",
    [
        load_backbone_weights,
        lambda backbone: CodeClassifier(backbone=nn.Sequential(backbone, nn.Dropout())),
        lambda backbone: CodeClassifier(backbone=backbone[:-1]),
    ],
    ids=["state_dict", "wrapped", "sliced"],
)
def test_seen_rows_transfer_with_backbone(create_model):
    source_data = create_datamodule(create_table(0))
    target_data = create_datamodule(create_table(0), split_seed=1)
    backbone = fit_model(CodeClassifier(), source_data).backbone
    fit_model(create_model(backbone), target_data)
    assert count_leaked_rows(source_data, target_data) == 0


def test_seen_rows_match_with_reordered_uppercase_columns():
    frame = create_table(0)
    source_data = create_datamodule(frame)
    target_data = create_datamodule(frame.rename(columns=str.upper).iloc[:, ::-1], split_seed=1)
    backbone = fit_model(CodeClassifier(), source_data).backbone
    fit_model(CodeClassifier(backbone=backbone), target_data)
    assert count_leaked_rows(source_data, target_data) == 0


def test_duplicate_seen_rows_match_after_merging_classes():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.choice(list("pqr"), (400, 5)), columns=list("abcde"))
    labels = generator.integers(3, size=400)
    source_data = create_datamodule(frame.assign(label=labels))
    target_data = create_datamodule(frame.assign(label=labels // 2), split_seed=1)
    backbone = fit_model(CodeClassifier(), source_data).backbone
    fit_model(CodeClassifier(backbone=backbone), target_data)
    assert count_leaked_rows(source_data, target_data) == 0


def test_seen_image_files_match_at_different_image_size(tmp_path):
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(100, 12, 12, 3))):
        directory = tmp_path / str(index % 2)
        directory.mkdir(exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
    source_data, target_data = (
        ClassificationDataModule(tmp_path, image_size=size, split_seed=size, test_size=0.1)
        for size in (8, 12)
    )
    backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    fit_model(CodeClassifier(backbone=backbone), source_data)
    fit_model(CodeClassifier(backbone=backbone), target_data)
    assert count_leaked_rows(source_data, target_data) == 0
