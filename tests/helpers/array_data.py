"""Creates seeded array data, and untrained models that match it."""

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from occ_lightning import ClassificationDataModule, CodeClassifier

SMALL_MODEL_OPTIONS = {"hidden": [16], "head_depth": 0}


def create_dataset(x, y):
    """Return a Dataset that is read item by item; a bare TensorDataset is read as arrays."""
    return Subset(TensorDataset(torch.from_numpy(x), torch.from_numpy(y)), range(len(x)))


def create_data(x, y, container="array", **options):
    train = create_dataset(x, y) if container == "dataset" else (x, y)
    return ClassificationDataModule.from_datasets(train, **options)


def build_model(data, **model_options):
    """Return a model with random weights and the preprocessor of `data`."""
    torch.manual_seed(0)
    model = CodeClassifier(**model_options)
    model.prepare_fit(data)
    model.is_trained = True
    return model.eval()


def create_counts(maximum, shape=(24,), row_count=120, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.integers(maximum + 1, size=(row_count, *shape))
    return x, generator.integers(3, size=row_count)
