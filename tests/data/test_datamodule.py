import numpy as np
import pytest
import torch
from helpers.digit_directories import load_sample_digits, write_digits, write_idx_split

from occ_lightning.data import ClassificationDataModule


def test_default_source_is_the_bundled_sample():
    data = ClassificationDataModule()
    assert "9,000 training, 1,000 validation and 2,000 test rows" in data.describe()
    assert "bundled sample" in data.describe()
    inputs, targets = next(iter(data.train_dataloader()))
    assert inputs.shape == (128, 1, 28, 28)
    assert inputs.dtype == torch.uint8
    assert targets.shape == (128,)


def test_labels_sort_numerically_and_test_labels_match_by_name(tmp_path):
    images = load_sample_digits("train", 30)[0]
    write_idx_split(tmp_path, "train", images, np.array([10, 2, 1] * 10, np.uint8))
    write_idx_split(tmp_path, "t10k", load_sample_digits("test", 2)[0], np.array([10, 2], np.uint8))
    data = ClassificationDataModule(tmp_path)
    assert data.spec.class_names == ("1", "2", "10")
    assert data.test_rows.targets.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("create_source", "options", "message"),
    [
        (lambda directory: directory / "absent", {}, "absent does not exist"),
        (lambda directory: directory, {}, "found no data in"),
        (lambda directory: write_digits(directory, train_count=0), {}, "has no training split"),
        (lambda directory: write_digits(directory, labels=[3]), {}, "at least 2 classes"),
        (write_digits, {"val_size": 395}, "cannot hold out 395 of 400"),
        (write_digits, {"val_size": 0.0}, "`val_size` must be above 0"),
        (write_digits, {"batch_size": 0}, "batch_size must be an integer of at least 2, not 0"),
        (
            lambda directory: write_digits(write_digits(directory), test_count=0, labels=range(9)),
            {},
            "has the label 9, which is missing from the training data",
        ),
    ],
)
def test_invalid_data_is_rejected(tmp_path, create_source, options, message):
    with pytest.raises((ValueError, OSError), match=message):
        ClassificationDataModule(create_source(tmp_path), **options).describe()
