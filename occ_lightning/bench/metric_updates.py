"""Benchmark comparisons for the metric tasks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import MeanMetric, MeanSquaredError, MetricCollection
from torchmetrics.classification import MulticlassAccuracy

from occ_lightning import metrics
from occ_lightning.bench.batch import Batch, create_batch
from occ_lightning.bench.cells import Cell
from occ_lightning.bench.comparison import Comparison, get_tolerance

# A timed call returns a getter of the metric values, so that `compute` is excluded from the timing.
_ValueGetter = Callable[[], list[Any]]


def create_comparison(cell: Cell, device: torch.device) -> Comparison:
    batch = create_batch(cell, device)
    expected_values = _create_torchmetrics_call(cell, batch, validate_args=True)()()
    tolerance = get_tolerance(batch.input.dtype)

    def is_correct(get_values: _ValueGetter) -> bool:
        return all(
            math.isclose(actual, expected, rel_tol=tolerance, abs_tol=tolerance)
            for actual, expected in zip(get_values(), expected_values, strict=True)
        )

    # The baseline disables argument validation. The default, which validates and is slower, is
    # timed only as a reference.
    return Comparison(
        ours=_create_fused_call(cell, batch),
        eager={"torchmetrics": _create_torchmetrics_call(cell, batch, validate_args=False)},
        compiled=None,
        references={
            "copy": partial(torch.empty_like(batch.input).copy_, batch.input),
            "torchmetrics with checks": _create_torchmetrics_call(cell, batch, validate_args=True),
        },
        is_correct=is_correct,
    )


def _create_fused_call(cell: Cell, batch: Batch) -> Callable[[], _ValueGetter]:
    input, target, codebook = batch.input, batch.target, batch.codebook
    if cell.task == "metric_call":
        accuracy = metrics.CodewordAccuracy(codebook).to(input.device)
        return lambda: _create_value_getter(accuracy(input, target))

    metric_types = metrics.CrossEntropy, metrics.SoftmaxMSE, metrics.ClassificationError
    collection = MetricCollection([metric_type(codebook) for metric_type in metric_types])
    collection.to(input.device)

    def update_metrics() -> _ValueGetter:
        collection.update(input, target)
        return lambda: [collection.compute()[metric_type.__name__] for metric_type in metric_types]

    return update_metrics


def _create_torchmetrics_call(
    cell: Cell, batch: Batch, validate_args: bool
) -> Callable[[], _ValueGetter]:
    input, target, device = batch.input, batch.target, batch.input.device
    matrix = None if cell.code == "one_hot" else batch.codebook.matrix.to(device)
    accuracy = MulticlassAccuracy(cell.classes, average="micro", validate_args=validate_args)
    accuracy.to(device)
    cross_entropy = MeanMetric(nan_strategy="warn" if validate_args else "disable").to(device)
    mse = MeanSquaredError().to(device)

    def compute_scores() -> Tensor:
        return input if matrix is None else input.to(matrix) @ matrix.T

    def compute_values() -> list[Any]:
        return [cross_entropy.compute(), mse.compute() * cell.classes, 1 - accuracy.compute()]

    def update_metrics() -> _ValueGetter:
        scores = compute_scores()
        log_probs = scores.log_softmax(1)
        cross_entropy.update(F.nll_loss(log_probs, target), len(target))
        mse.update(log_probs.exp(), torch.zeros_like(scores).scatter_(1, target[:, None], 1.0))
        accuracy.update(scores, target)
        return compute_values

    if cell.task == "metric_call":
        return lambda: _create_value_getter(accuracy(compute_scores(), target))
    return update_metrics


def _create_value_getter(value: Tensor) -> _ValueGetter:
    return lambda: [value]
