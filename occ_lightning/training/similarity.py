"""Class similarities from a trained model's features or predictions. Test data is never read."""

from collections.abc import Callable
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from occ_lightning.codes import validate_assignment_size
from occ_lightning.data import ClassificationDataModule, EncodedDataset, create_evaluation_loader
from occ_lightning.models import CodeClassifier
from occ_lightning.validation import validate_choice

SimilarityMeasure = Literal["means", "confusion"]


def class_means(model: CodeClassifier, data: ClassificationDataModule) -> Tensor:
    """Return each class's mean features on the training rows, centered and L2-normalized.

    Args:
        model: A trained model, with any code.
        data: The data module that `model` was trained on.

    Returns:
        A (classes, features) tensor, for `Codebook.from_features`.

    Example:
        >>> from occ_lightning import ClassificationDataModule, CodeClassifier, training
        >>> model, data = CodeClassifier("binary"), ClassificationDataModule(val_size=100)
        >>> run = training.fit(model, data, max_steps=1, test=False, enable_progress_bar=False)
        >>> training.class_means(model, data).shape
        torch.Size([10, 128])
    """
    _restore_splits(model, data)
    sums = _sum_by_class(model, data.train_rows, model.features, model.head.linear.in_features)
    means = sums / data.train_rows.targets.bincount(minlength=len(sums)).clamp(min=1)[:, None]
    return F.normalize(means - means.mean(0))


def class_similarity(
    model: CodeClassifier, data: ClassificationDataModule, measure: SimilarityMeasure = "means"
) -> Tensor:
    """Return the similarity of each pair of classes under `model`.

    Args:
        model: A trained model, with any code.
        data: The data module that `model` was trained on.
        measure: "means" for the cosine similarities of `class_means`, or "confusion" for the
            predicted probabilities summed over each class's validation rows.

    Returns:
        A (classes, classes) tensor, for `Codebook.assigned`.

    Example:
        >>> from occ_lightning import ClassificationDataModule, CodeClassifier, training
        >>> model, data = CodeClassifier("binary"), ClassificationDataModule(val_size=100)
        >>> run = training.fit(model, data, max_steps=1, test=False, enable_progress_bar=False)
        >>> training.class_similarity(model, data, "confusion").shape
        torch.Size([10, 10])
    """
    validate_assignment_size(model.codebook.num_classes)
    if validate_choice("measure", measure, get_args(SimilarityMeasure)) == "means":
        means = class_means(model, data)
        return means @ means.T
    _restore_splits(model, data)
    return _sum_by_class(
        model,
        data.val_rows,
        lambda inputs: model.log_probs(inputs).exp(),
        model.codebook.num_classes,
    )


def _restore_splits(model: CodeClassifier, data: ClassificationDataModule) -> None:
    model.require_trained(allow_unrounded=True)
    model.restore_splits(data, "validate")


@torch.no_grad()
def _sum_by_class(
    model: CodeClassifier,
    dataset: EncodedDataset,
    transform: Callable[[Tensor], Tensor],
    width: int,
) -> Tensor:
    sums = torch.zeros(model.codebook.num_classes, width, dtype=torch.float64)
    for inputs, targets in create_evaluation_loader(dataset):
        sums.index_add_(0, targets, transform(inputs.to(model.device)).cpu().double())
    return sums
