"""Binary masks give the same predictions as image files and as arrays."""

import numpy as np
import pytest
import torch
from PIL import Image

from occ_lightning import ClassificationDataModule, CodeClassifier, training

MASKS = np.random.RandomState(0).rand(30, 7, 6) < 0.5


@pytest.fixture
def model(tmp_path):
    for index, mask in enumerate(MASKS):
        (directory := tmp_path / "masks" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(mask.astype(np.uint8)).save(directory / f"{index}.png")
    model = CodeClassifier(channels=[2])
    training.fit(model, ClassificationDataModule(tmp_path / "masks"), max_steps=2, test=False)
    return model


def test_model_trained_on_mask_files_accepts_mask_arrays(model):
    expected = model.log_probs([Image.fromarray(mask) for mask in MASKS.astype(np.uint8)])
    for dtype in bool, np.uint8, np.float32:
        torch.testing.assert_close(model.log_probs(MASKS.astype(dtype)), expected)


def test_model_trained_on_binary_masks_rejects_masks_of_255(model):
    masks = MASKS.astype(np.uint8) * 255
    for inputs in masks, torch.from_numpy(masks[:, None]), Image.fromarray(masks[0]):
        with pytest.raises(
            ValueError, match="values up to 255, but the training images contained only"
        ):
            model.predict(inputs)
