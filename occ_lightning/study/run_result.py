"""The stored result of one run."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CROSS_FITTED = "val_cross_fitted"
IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float64]


class Predictions(NamedTuple):
    """Each row's predicted class and losses. An unknown class is -1, and an unknown loss NaN."""

    classes: IntArray
    ce: FloatArray
    mse: FloatArray


@dataclass
class RunResult:
    """The content of a run file. The field names are its JSON keys.

    A split is "val", "test" or "test_by_<monitor>". The last is the test rows at the epoch that
    the monitor selects, and is stored only if that differs from the best epoch.

    Attributes:
        status: "ok", "diverged" or "failed".
        message: The error of a failed run.
        seconds: The duration of training and validation.
        threads: The run's thread count.
        measures: The best "epoch"; in format 1, also that epoch's mean metrics.
        curve: The epoch and the metrics of each validation.
        predictions: Each row's predicted class, by split.
        picked_errors: The test error, by the monitor that selects the epoch.
        row_values: By split, each row's calibrated "ce" and "mse", and with few classes its
            "median" class. It is empty in format 1. Without cross-validation it also has the split
            `CROSS_FITTED`, including its "classes": release 0.2.0 ignores unknown splits in
            `row_values`, but counts those in `predictions`.
    """

    status: str
    message: str = ""
    seconds: float = math.nan
    threads: int = 0
    measures: dict[str, float] = field(default_factory=dict)
    curve: list[dict[str, float]] = field(default_factory=list)
    predictions: dict[str, list[int]] = field(default_factory=dict)
    picked_errors: dict[str, float] = field(default_factory=dict)
    row_values: dict[str, dict[str, list[float]]] = field(default_factory=dict)

    def get_predictions(self, split: str, row_count: int, is_median: bool = False) -> Predictions:
        if split.startswith("test_by_") and split not in self.predictions:
            split = "test"
        values = self.row_values.get(split, {})
        default_classes = self.predictions.get(split, values.get("classes"))
        classes = values.get("median") if is_median else default_classes
        return Predictions(
            np.array(classes or np.full(row_count, -1), np.int64),
            np.array(values.get("ce") or np.full(row_count, math.nan)),
            np.array(values.get("mse") or np.full(row_count, math.nan)),
        )
