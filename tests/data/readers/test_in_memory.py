"""Reading arrays, DataFrames and Datasets with `from_datasets`."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.digit_directories import load_sample_digits
from PIL import Image
from torch.utils.data import Subset, TensorDataset

from occ_lightning import ClassificationDataModule


def test_arrays_and_datasets_produce_equal_rows():
    x, y = load_sample_digits("train", 50)
    dataset = TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    pil_pairs = [(Image.fromarray(image), str(label)) for image, label in zip(x, y, strict=True)]
    expected = ClassificationDataModule.from_datasets((x, y)).train_rows[torch.arange(45)]
    for train in dataset, Subset(dataset, range(50)), pil_pairs, (x[..., None], y.tolist()):
        data = ClassificationDataModule.from_datasets(train, test=load_sample_digits("test", 50))
        assert "45 training, 5 validation and 50 test rows" in data.describe()
        torch.testing.assert_close(data.train_rows[torch.arange(45)], expected)


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ([(np.zeros((9, 2)), [0, 1])], r"9 inputs, but labels of shape \(2,\)"),
        ([(np.full((2, 2), np.nan), [0, 1])], "NaN"),
        ([(np.zeros((2, 2)), [0, np.nan])], "missing label"),
        (
            [(np.full((2, 2, 2), 255), [0, 1]), (np.zeros((1, 2, 2), np.uint8), [0])],
            "val contains uint8",
        ),
        (
            [(pd.DataFrame(np.eye(2), columns=list(names)), [0, 1]) for names in ("ab", "ac")],
            "columns b",
        ),
        ([np.zeros((9, 2))], r"\(x, y\) arrays or a Dataset"),
        ([(np.zeros((2, 2)), [0, 1]), (np.zeros((1, 3)), [0])], r"val has inputs of shape \(3,\)"),
    ],
)
def test_invalid_arrays_are_rejected(splits, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ClassificationDataModule.from_datasets(*splits).describe()
