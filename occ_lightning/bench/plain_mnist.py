"""A conventional PyTorch MNIST training script, the end-to-end baseline for `occ fit`.

As a program, it takes a data source and prints the test accuracy of each epoch as JSON.
"""

import json
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

TARGET_ACCURACY = 0.99
_MAX_EPOCHS = 14


class _InMemoryMnist(datasets.MNIST):  # type: ignore[misc]
    """torchvision's MNIST dataset, with its per-image transforms, over preloaded tensors."""

    def __init__(self, dataset: Any) -> None:
        self.data = dataset.inputs[:, 0]
        self.targets = dataset.targets
        self.transform = transforms.Compose(
            [transforms.ToTensor(), transforms.Normalize(0.13, 0.31)]
        )
        self.target_transform = None


def train_network(train_set: Any, test_set: Any, max_epochs: int = _MAX_EPOCHS) -> list[float]:
    """Train a CNN and return the test accuracy of each epoch.

    Training stops at `TARGET_ACCURACY` on `test_set`, which favors this baseline's time.
    """
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(1, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(64 * 12 * 12, 128),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(128, 10),
    )
    optimizer = torch.optim.Adadelta(network.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    accuracies: list[float] = []
    while len(accuracies) < max_epochs and max(accuracies, default=0) < TARGET_ACCURACY:
        network.train()
        for images, labels in DataLoader(_InMemoryMnist(train_set), 64, shuffle=True):
            optimizer.zero_grad()
            F.cross_entropy(network(images), labels).backward()
            optimizer.step()
        scheduler.step()
        network.eval()
        correct_count = 0
        with torch.no_grad():
            for images, labels in DataLoader(_InMemoryMnist(test_set), 1000):
                correct_count += int((network(images).argmax(1) == labels).sum())
        accuracies.append(correct_count / len(test_set))
    return accuracies


if __name__ == "__main__":
    from occ_lightning.data import DataSpec
    from occ_lightning.data.config import DataConfig
    from occ_lightning.data.raw import ReadOptions
    from occ_lightning.data.readers.registry import read_source

    source = read_source(sys.argv[1], ReadOptions(DataConfig()))
    spec = DataSpec((1, 28, 28), tuple("0123456789"))
    assert source.train
    assert source.test
    print(json.dumps(train_network(source.train.encode_rows(spec), source.test.encode_rows(spec))))
