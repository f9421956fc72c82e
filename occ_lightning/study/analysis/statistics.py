"""Per-row observations, their confidence intervals and verdicts; see docs/compare.md."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from occ_lightning.data import ClassificationDataModule
from occ_lightning.study.analysis.metrics import Metric
from occ_lightning.study.grid import Configuration
from occ_lightning.study.run_result import FloatArray, IntArray, Predictions, RunResult

# Wilson's factor of 1/2, times 1.5 to keep the exact tails of discrete counts within alpha.
_SKEW_FACTOR = 0.75


@dataclass(frozen=True)
class HeldOutRows:
    """The labels and dependence structure of one split's rows, concatenated over the folds.

    Attributes:
        targets: Each row's class index.
        folds: Each row's fold index.
        groups: Each row's group index, shared by dependent rows such as duplicates or the rows
            of one patient.
        train_row_count: The mean number of training rows of a run.
    """

    targets: IntArray
    folds: IntArray
    groups: IntArray
    train_row_count: float

    @classmethod
    def from_folds(cls, folds: Sequence[ClassificationDataModule], split: str) -> HeldOutRows:
        fold_targets = [getattr(data, f"{split}_rows").targets.numpy() for data in folds]
        groups = np.concatenate([data.splits.get_row_groups(split) for data in folds])
        return cls(
            np.concatenate(fold_targets),
            np.arange(len(folds)).repeat([len(targets) for targets in fold_targets]),
            np.unique(groups, return_inverse=True)[1],
            float(np.mean([len(data.train_rows) for data in folds])),
        )

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def fold_count(self) -> int:
        return int(self.folds[-1]) + 1


@dataclass(frozen=True, eq=False)
class ConfigurationRuns:
    """The group of runs that share a configuration, indexed as `results[seed][fold]`."""

    configuration: Configuration
    lr: float
    parameter_count: int
    results: Sequence[Sequence[RunResult]]

    def __iter__(self) -> Iterator[RunResult]:
        return (run for fold_runs in self.results for run in fold_runs)

    @property
    def is_successful(self) -> bool:
        return all(run.status == "ok" for run in self)

    def count_runs(self, status: str) -> int:
        return sum(run.status == status for run in self)

    def get_predictions(self, seed: int, split: str, held_out: HeldOutRows) -> Predictions:
        """Return the predictions for `seed`, concatenated over the folds."""
        fold_sizes = np.bincount(held_out.folds).tolist()
        fold_predictions = [
            run.get_predictions(split, row_count, self.configuration.is_median)
            for run, row_count in zip(self.results[seed], fold_sizes, strict=True)
        ]
        return Predictions(*map(np.concatenate, zip(*fold_predictions, strict=True)))

    def compute_row_values(self, metric: Metric, split: str, held_out: HeldOutRows) -> FloatArray:
        """Return the values of `metric`, of shape (seeds, rows).

        A diverged run misclassifies every row. If any run failed, all values are NaN.
        """
        seeds = range(len(self.results))
        if self.count_runs("failed"):
            return np.full((len(seeds), len(held_out)), math.nan)
        predictions = (self.get_predictions(seed, split, held_out) for seed in seeds)
        return np.stack([metric.compute_row_values(held_out.targets, x) for x in predictions])


@dataclass(frozen=True)
class Estimate:
    """A mean and its variance components. A NaN component makes the confidence interval NaN.

    Attributes:
        row_count: The number of independent rows, or groups of rows.
        step_size: The change in a row's value from a rare event that the sample may not contain.
    """

    mean: float
    seed_variance: float = math.nan
    fold_variance: float = math.nan
    row_variance: float = math.nan
    seed_count: int = 1
    fold_count: int = 1
    row_count: float = 1
    step_size: float = 1.0

    def compute_bound(self, alpha: float) -> float:
        """Return the distance from `mean` to its one-sided confidence bound at level `alpha`.

        Each component has its own t quantile, since pooled degrees of freedom undercover with few
        seeds.
        """
        degrees_of_freedom = np.maximum(
            [self.fold_count * (self.seed_count - 1), self.fold_count - 1, self.row_count - 1], 1
        )
        seed_factor, fold_factor, row_factor = stats.t.isf(alpha, degrees_of_freedom) ** 2
        # For rare events the variance grows with the true mean, as in Wilson's interval. With no
        # observed event, the bound is at least that of the rule of three.
        skew = max(row_factor, -math.log(alpha)) / self.row_count * self.step_size * _SKEW_FACTOR
        row_bound = skew + math.sqrt(row_factor * self.row_variance + skew**2)
        return math.sqrt(
            row_bound**2 + seed_factor * self.seed_variance + fold_factor * self.fold_variance
        )

    def compute_half_width(self, alpha: float) -> float:
        """Return half the width of the two-sided confidence interval at level `alpha`."""
        return self.compute_bound(alpha / 2)

    def is_below(self, limit: float, alpha: float) -> bool:
        """Return whether a one-sided test shows that the true mean is less than `limit`."""
        return self.mean + self.compute_bound(alpha) < limit

    def get_verdict(self, margin: float, alpha: float) -> str:
        """Classify a difference for which lower is better, at the per-comparison level `alpha`."""
        if math.isnan(self.mean):
            return "incomplete"
        if abs(self.mean) + self.compute_bound(alpha) < margin:  # two one-sided tests
            return "equivalent"
        if abs(self.mean) > self.compute_half_width(alpha):
            return "better" if self.mean < 0 else "worse"
        return "undecided"

    def extrapolate_size(self, seed_count: int, row_factor: float) -> Estimate:
        """Return the expected estimate for `seed_count` seeds and `row_factor` times the rows."""
        return replace(
            self,
            seed_variance=self.seed_variance * self.seed_count / seed_count / math.sqrt(row_factor),
            fold_variance=self.fold_variance / row_factor,
            row_variance=self.row_variance / row_factor,
            seed_count=seed_count,
            row_count=self.row_count * row_factor,
        )


def estimate_mean(values: FloatArray, held_out: HeldOutRows, step_size: float = 1.0) -> Estimate:
    """Estimate the mean of `values` (seeds, rows), with seeds, folds and rows as random effects."""
    mean, seed_count, fold_count = float(values.mean()), len(values), held_out.fold_count
    row_count, group_count = len(held_out), int(held_out.groups.max()) + 1
    if seed_count * fold_count < 2 or group_count <= fold_count or not math.isfinite(mean):
        return Estimate(mean, seed_count=seed_count)
    fold_sizes = np.bincount(held_out.folds)
    run_means = np.stack([np.bincount(held_out.folds, x) / fold_sizes for x in values])
    # A group of dependent rows counts as one row, as in a cluster-robust standard error.
    group_residuals = np.stack([np.bincount(held_out.groups, x - mean) for x in values]) / row_count
    row_variance = float((group_residuals.mean(0) ** 2).sum()) * group_count / (group_count - 1)
    seed_variance = 0.0
    if seed_count > 1:
        seed_variance = float((fold_sizes / row_count) ** 2 @ run_means.var(0, ddof=1)) / seed_count
        residuals = values - run_means[:, held_out.folds]
        noise = residuals.var(0, ddof=1).sum() / row_count / (row_count - fold_count) / seed_count
        row_variance = max(row_variance - noise, 0)  # `seed_variance` already includes `noise`
    fold_variance, overlap_factor = 0.0, 1.0
    if fold_count > 1:
        total_variance = run_means.mean(0).var(ddof=1) / fold_count
        fold_variance = max(total_variance - row_variance - seed_variance, 0)
        overlap_factor += row_count / held_out.train_row_count  # Nadeau and Bengio, 2003
    magnitudes = np.abs(values.mean(0))
    observed_step_size = float((magnitudes**3).sum() / ((magnitudes**2).sum() or 1))
    return Estimate(
        mean,
        seed_variance,
        overlap_factor * fold_variance,
        overlap_factor * row_variance,
        seed_count,
        fold_count,
        group_count,
        max(step_size, observed_step_size),
    )
