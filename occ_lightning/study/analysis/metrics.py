"""The metrics that a study can compare, each computed as one value for every held-out row.

The mean of the values is the metric. For a metric that is not a sample mean, the values follow its
influence function (the delta method), so the same confidence interval applies to all metrics.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from occ_lightning.study.run_result import FloatArray, IntArray, Predictions

MetricName = Literal["error", "ce", "mse", "balanced_accuracy", "macro_f1", "mae", "kappa"]


def _compute_errors(targets: IntArray, predictions: Predictions) -> FloatArray:
    return np.asarray(predictions.classes != targets, np.float64)


def _compute_class_weights(targets: IntArray) -> FloatArray:
    counts = np.bincount(targets)
    return np.asarray(len(targets) / np.count_nonzero(counts) / counts[targets])


# Balanced accuracy and macro F1 are centered on the overall score. Centering on each class's score
# would assign zero variance to a class with one row.
def _compute_balanced_accuracy(targets: IntArray, predictions: Predictions) -> FloatArray:
    weights, is_correct = _compute_class_weights(targets), predictions.classes == targets
    score = (weights * is_correct).mean()
    return np.asarray(score + weights * (is_correct - score))


def _compute_macro_f1(targets: IntArray, predictions: Predictions) -> FloatArray:
    labels = np.stack([targets, predictions.classes]) + 1  # 0 is an unknown prediction
    counts = np.bincount(labels.ravel())
    weights = len(targets) / np.count_nonzero(counts[1:]) / counts[labels] * (labels > 0)
    true_positives = 2 * weights[0] * (predictions.classes == targets)
    return np.asarray(true_positives.mean() * (1 - weights.sum(0)) + true_positives)


def _compute_absolute_errors(targets: IntArray, predictions: Predictions) -> FloatArray:
    return np.where(predictions.classes < 0, np.nan, np.abs(predictions.classes - targets))


def _compute_kappa(targets: IntArray, predictions: Predictions) -> FloatArray:
    squared_errors = _compute_absolute_errors(targets, predictions) ** 2
    classes = predictions.classes
    # Each row's contribution to the squared distance between independent targets and predictions.
    chance_errors = (targets - classes.mean()) ** 2 + (classes - targets.mean()) ** 2
    chance_errors += classes.var() + targets.var()
    expected_error = chance_errors.mean() / 2 or np.nan
    ratio = squared_errors.mean() / expected_error
    return np.asarray(
        1 - squared_errors / expected_error + ratio * (chance_errors / expected_error - 2)
    )


class Metric(NamedTuple):
    """A metric and its display format.

    Attributes:
        title: The display name.
        compute_row_values: Maps the targets and the predictions to a value for each row.
        default_margin: The default `margin`, in display units.
        scale: The factor to display units: 100 for a fraction that is shown in percent.
        sign: 1 if lower is better, and -1 if higher is better.
        is_ordinal: Whether the metric requires ordered classes.
        is_class_weighted: Whether rows are weighted by their inverse class frequency.
    """

    title: str
    compute_row_values: Callable[[IntArray, Predictions], FloatArray]
    default_margin: float
    scale: int = 1
    sign: int = 1
    is_ordinal: bool = False
    is_class_weighted: bool = False

    def get_step_size(self, targets: IntArray) -> float:
        """Return the largest change in a row's value that one misclassification can cause."""
        return float(_compute_class_weights(targets).max()) if self.is_class_weighted else 1.0


METRICS = {
    "error": Metric("error", _compute_errors, 0.2, 100),
    "ce": Metric("cross-entropy", lambda _, predictions: predictions.ce, 0.01),
    "mse": Metric("MSE", lambda _, predictions: predictions.mse, 0.005),
    "balanced_accuracy": Metric(
        "balanced accuracy", _compute_balanced_accuracy, 0.2, 100, -1, is_class_weighted=True
    ),
    "macro_f1": Metric("macro F1", _compute_macro_f1, 0.2, 100, -1, is_class_weighted=True),
    "mae": Metric("mean absolute error", _compute_absolute_errors, 0.02, is_ordinal=True),
    "kappa": Metric("quadratic kappa", _compute_kappa, 0.01, sign=-1, is_ordinal=True),
}
