"""Console output of the training subcommands: notes, data summaries and metrics."""

import textwrap
from collections.abc import Mapping

from lightning.pytorch.utilities import rank_zero_only

from occ_lightning.cli.parser import replace_names_with_flags
from occ_lightning.data import ClassificationDataModule
from occ_lightning.files import AnyPath
from occ_lightning.models.metrics import MAX_LOGGED_RECALLS

# In print order. A metric with an empty description is omitted from the legend.
_METRIC_DESCRIPTIONS = {
    "loss": "the training loss, with its smoothing and class weights",
    "ce": "the cross-entropy of the class probabilities (in a test, after temperature scaling)",
    "mse": "their Brier score",
    "mae": "the mean absolute error, in steps between classes",
    "kappa": "Cohen's kappa with quadratic weights",
    "macro_f1": "",
    "balanced_accuracy": "",
    "accuracy_seen": "",
    "accuracy_unseen": "the accuracy on classes with no training rows",
    "mean_reciprocal_rank": "the mean of 1 / the target's rank by probability",
    "top5_accuracy": "",
    "error": "",
    "accuracy": "",
}
_LOWEST_RECALL_COUNT = 10


@rank_zero_only
def print_message(message: str) -> None:
    """Print `message` on rank 0, with its backticked argument names replaced by flags."""
    print(replace_names_with_flags(message), flush=True)


def print_data_summary(summary: str) -> None:
    print_message("Data:  " + summary.replace("\n", "\n       "))


def print_metrics(checkpoint: AnyPath | None, metrics: Mapping[str, float]) -> None:
    """Print custom metrics, then built-in metrics and their legend. Recalls are omitted."""
    print_message(f"Metrics of {checkpoint}:")
    builtin_metrics = {
        f"{split}_{name}": name for split in ("val", "test") for name in _METRIC_DESCRIPTIONS
    }
    custom_keys = [key for key in metrics if key not in builtin_metrics and "_recall/" not in key]
    keys = [key for key in (*custom_keys, *builtin_metrics) if key in metrics]
    _print_values({key: metrics[key] for key in keys})
    printed_names = {builtin_metrics.get(key) for key in keys}
    legend = [
        f"{name} is {description}"
        for name, description in _METRIC_DESCRIPTIONS.items()
        if description and name in printed_names
    ]
    if legend:
        print_message(textwrap.fill(f"Here {'; '.join(legend)}.", 100))


def print_majority_baseline(
    data: ClassificationDataModule, split: str, metrics: Mapping[str, float]
) -> None:
    """Print the accuracy on `split` next to that of a majority-class predictor."""
    if (error := metrics.get(f"{split}_error")) is None:
        return
    majority_class = int(data.train_rows.targets.bincount().argmax())
    baseline_accuracy = (getattr(data, f"{split}_rows").targets == majority_class).double().mean()
    print_message(
        f"{'Test' if split == 'test' else 'Validation'} accuracy is {1 - error:.2%}. "
        f"Always predicting the majority class, {data.spec.class_names[majority_class]}, "
        f"gets {baseline_accuracy:.2%}."
    )


def print_recall(recall: Mapping[str, float]) -> None:
    """Print each class's recall. With over `MAX_LOGGED_RECALLS` classes, print only the lowest."""
    labels = list(recall)
    if len(labels) > MAX_LOGGED_RECALLS:
        labels = sorted(labels, key=recall.__getitem__)[:_LOWEST_RECALL_COUNT]
        print_message(f"The {len(labels)} lowest recalls of {len(recall):,} classes:")
    elif labels:
        print_message("Recall of each class:")
    _print_values({label: recall[label] for label in labels})


def _print_values(values: Mapping[str, float]) -> None:
    for name, value in values.items():
        print_message(f"  {name:<{max(map(len, values))}} {value:.6f}")
