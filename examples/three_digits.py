"""Compare an attribute code with one-hot on the numbers 000 to 999, composed from MNIST digits.

A class's attributes are its three digits. 20% of the classes have no training rows. The example
uses the bundled MNIST sample, so it runs offline, in about a minute.
"""

import tempfile
from typing import Any

import numpy as np
import pandas as pd
import torch.nn.functional as F
from lightning import seed_everything

from occ_lightning import ClassificationDataModule, Codebook, CodeClassifier, training

EPOCH_COUNT = 15
CLASS_NAMES = [f"{number:03}" for number in range(1000)]


def create_number_dataset(mnist_split: Any, labels: list[str], rng: np.random.RandomState) -> Any:
    """Return `(images, labels)`, where each image concatenates three half-size random digits."""
    digit_images = F.avg_pool2d(mnist_split.inputs[:, 0].float(), 2).byte().numpy()
    indices_by_digit = [np.flatnonzero(mnist_split.targets.numpy() == digit) for digit in range(10)]
    images = []
    for label in labels:
        indices = [rng.choice(indices_by_digit[int(digit)]) for digit in label]
        images.append(np.hstack(list(digit_images[indices])))
    return np.stack(images), labels


def main() -> None:
    mnist = ClassificationDataModule()
    rng = np.random.RandomState(0)
    seen_classes = rng.permutation(CLASS_NAMES)[:800].tolist()
    train_set = create_number_dataset(mnist.train_rows, seen_classes * 8, rng)
    val_set = create_number_dataset(mnist.val_rows, seen_classes, rng)
    test_set = create_number_dataset(mnist.test_rows, CLASS_NAMES * 3, rng)
    attributes = pd.DataFrame(map(list, CLASS_NAMES), CLASS_NAMES, ["hundreds", "tens", "ones"])

    for codebook in Codebook.one_hot(1000, CLASS_NAMES), Codebook.from_attributes(attributes):
        seed_everything(0, verbose=False)
        datamodule = ClassificationDataModule.from_datasets(train_set, val_set, test_set)
        model = CodeClassifier(codebook)
        with tempfile.TemporaryDirectory() as directory:
            run = training.fit(
                model, datamodule, max_epochs=EPOCH_COUNT, default_root_dir=directory
            )
        seen_accuracy = run.measures["test_accuracy_seen"]
        unseen_accuracy = run.measures["test_accuracy_unseen"]
        print(
            f"{codebook.name}, {codebook.num_outputs} outputs: {seen_accuracy:.1%} on classes with "
            f"training rows, {unseen_accuracy:.1%} on the others"
        )


if __name__ == "__main__":
    main()
