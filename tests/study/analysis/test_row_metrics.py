"""The study metrics and `ClassMetrics`, compared with scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from occ_lightning.data import DataSpec
from occ_lightning.models.metrics import ClassMetrics
from occ_lightning.names import create_index_names
from occ_lightning.study.analysis.metrics import METRICS
from occ_lightning.study.run_result import Predictions

pytestmark = pytest.mark.filterwarnings(
    "ignore:y_pred contains classes", "ignore:The number of unique"
)
REFERENCE_METRICS = {
    "balanced_accuracy": sk.balanced_accuracy_score,
    "macro_f1": lambda *labels: sk.f1_score(*labels, average="macro"),
    "mae": sk.mean_absolute_error,
    "kappa": lambda *labels: sk.cohen_kappa_score(*labels, weights="quadratic"),
}


def sample_labels(rng, row_count, class_count):
    """Return imbalanced targets and noisy predictions."""
    targets = (rng.random(row_count) ** 2 * class_count).astype(int)
    offsets = rng.choice([0, 0, 0, 1, -1, 2], row_count)
    return targets, (targets + offsets).clip(0, class_count - 1)


def compute_row_values(name, targets, predictions):
    return METRICS[name].compute_row_values(targets, Predictions(predictions, None, None))


@pytest.mark.parametrize("name", REFERENCE_METRICS)
def test_row_values_match_metric_mean_and_standard_error(name):
    rng = np.random.default_rng(0)
    labels = sample_labels(rng, 400, 6)
    assert compute_row_values(name, *labels).mean() == pytest.approx(
        REFERENCE_METRICS[name](*labels)
    )
    values = np.stack([compute_row_values(name, *sample_labels(rng, 400, 6)) for _ in range(1000)])
    assert 0.9 < values.std(1).mean() / 400**0.5 / values.mean(1).std() < 1.2


@pytest.mark.parametrize("class_count", [6, 3000])
def test_class_metrics_match_sklearn_for_any_class_count(class_count):
    targets, predictions = sample_labels(np.random.default_rng(0), 2000, class_count)
    metric = ClassMetrics(DataSpec((1,), create_index_names(class_count)))
    for batch_indices in np.array_split(np.arange(2000), 7):
        metric.update(
            torch.tensor(predictions[batch_indices]),
            torch.tensor(targets[batch_indices]),
            torch.zeros(len(batch_indices), dtype=torch.int64),
        )
    metric.update(torch.tensor([1]), torch.tensor([-100]), torch.tensor([0]))
    values = metric.compute()
    for name in REFERENCE_METRICS if class_count == 6 else ("balanced_accuracy", "macro_f1"):
        assert values[name] == pytest.approx(
            REFERENCE_METRICS[name](targets, predictions), rel=1e-5
        )
    recalls = sk.recall_score(targets, predictions, labels=np.unique(targets), average=None)
    assert list(metric.recall.values()) == pytest.approx(list(recalls))
    assert ("recall/0" in values) == (class_count == 6)
