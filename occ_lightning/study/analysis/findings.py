"""The tables and the recommendation that are computed from a study's runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd

from occ_lightning.study.analysis.metrics import METRICS, Metric
from occ_lightning.study.analysis.recommendation import Recommendation, recommend_configuration
from occ_lightning.study.analysis.statistics import (
    ConfigurationRuns,
    Estimate,
    HeldOutRows,
    estimate_mean,
)
from occ_lightning.study.run_result import CROSS_FITTED, FloatArray
from occ_lightning.training.callbacks import MONITORS

HELD_OUT_SPLITS = ("test", "val")
_MONITOR_PAIRS = list(combinations(MONITORS, 2))


@dataclass(frozen=True)
class Findings:
    """The results of a study. Errors and other fractions range from 0 to 1.

    Attributes:
        runs: A row for each run, as in runs.csv.
        summary: A row for each configuration, as in summary.csv.
        picking: For each loss, the test score of the epoch that each validation metric selects.
    """

    groups: Sequence[ConfigurationRuns]
    baseline: ConfigurationRuns
    held_out: dict[str, HeldOutRows]  # keyed by `HELD_OUT_SPLITS`
    metric_name: str
    margin: float
    alpha: float
    candidate_lrs: Sequence[float] = ()

    @property
    def metric(self) -> Metric:
        return METRICS[self.metric_name]

    @property
    def seed_count(self) -> int:
        return len(self.baseline.results)

    @property
    def fold_count(self) -> int:
        return self.held_out["test"].fold_count

    @cached_property
    def is_cross_fitted(self) -> bool:
        """False for cross-validation, or if any successful run is from release 0.1.0 or 0.2.0."""
        runs = (run for group in self.groups for run in group if run.status == "ok")
        return self.fold_count == 1 and all(CROSS_FITTED in run.row_values for run in runs)

    @property
    def recommendation_split(self) -> str:
        """The split that the recommendation uses. "val" is biased unless it is cross-fitted."""
        return "val" if self.is_cross_fitted else "test"

    @property
    def comparison_alpha(self) -> float:
        """The significance level of each comparison, after Bonferroni correction."""
        return self.alpha / max(len(self.groups) - 1, 1)

    @cached_property
    def runs(self) -> pd.DataFrame:
        indices = product(self.groups, range(self.seed_count), range(self.fold_count))
        return pd.DataFrame(self._create_run_row(*index) for index in indices)

    @cached_property
    def summary(self) -> pd.DataFrame:
        return pd.DataFrame(map(self._create_summary_row, self.groups))

    @cached_property
    def recommendation(self) -> Recommendation | None:
        if not self.baseline.is_successful:
            return None
        differences = {
            group: self._estimate_difference(group, self.recommendation_split)
            for group in self.groups
            if group.is_successful
        }
        differences = {group: x for group, x in differences.items() if not math.isnan(x.mean)}
        return recommend_configuration(
            self.baseline, differences, self.margin, self.comparison_alpha
        )

    @cached_property
    def picking(self) -> pd.DataFrame:
        groups = [group for group in self.groups if group.is_successful]
        losses = dict.fromkeys(group.configuration.loss for group in groups)
        alpha = self.alpha / (len(_MONITOR_PAIRS) * max(len(losses), 1))
        return pd.DataFrame(self._create_picking_row(loss, alpha) for loss in losses)

    def count_confusions(self, group: ConfigurationRuns) -> pd.Series:
        """Count the test rows of all seeds by (actual, predicted) class, in descending order."""
        rows, seeds = self.held_out["test"], range(self.seed_count)
        predicted = np.concatenate([group.get_predictions(x, "test", rows).classes for x in seeds])
        pairs = pd.DataFrame({"actual": np.tile(rows.targets, len(seeds)), "predicted": predicted})
        return pairs[predicted >= 0].value_counts()

    def _estimate_difference(self, group: ConfigurationRuns, split: str) -> Estimate:
        """Estimate `group` minus the baseline, signed so that positive is worse.

        The result is NaN for the baseline itself, or if a baseline run did not succeed.
        """
        if group is self.baseline or not self.baseline.is_successful:
            return Estimate(math.nan)
        metric, rows = self.metric, self.held_out[split]
        values = self._compute_row_values(group, metric, split)
        differences = values - self._compute_row_values(self.baseline, metric, split)
        return estimate_mean(metric.sign * differences, rows, metric.get_step_size(rows.targets))

    def _compute_row_values(
        self, group: ConfigurationRuns, metric: Metric, split: str
    ) -> FloatArray:
        stored_split = CROSS_FITTED if split == "val" and self.is_cross_fitted else split
        return group.compute_row_values(metric, stored_split, self.held_out[split])

    def _list_score_columns(self) -> list[tuple[str, Metric, str]]:
        names = dict.fromkeys(("error", "ce", "mse", self.metric_name))
        return [(f"{split}_{x}", METRICS[x], split) for split in HELD_OUT_SPLITS for x in names]

    def _create_run_row(self, group: ConfigurationRuns, seed: int, fold: int) -> dict[str, Any]:
        run, configuration = group.results[seed][fold], group.configuration
        row = configuration.columns | {"seed": seed, "fold": fold}
        row["num_outputs"] = configuration.code.num_outputs
        for column, metric, split in self._list_score_columns():
            targets = self.held_out[split].targets[self.held_out[split].folds == fold]
            predictions = run.get_predictions(split, len(targets), configuration.is_median)
            score = math.nan
            if run.status != "failed":
                score = float(metric.compute_row_values(targets, predictions).mean())
            row[column] = run.measures.get(column, score) if math.isnan(score) else score
        test_errors = {} if configuration.is_median else run.picked_errors
        return row | {
            **{f"test_error_by_{monitor}": test_errors.get(monitor) for monitor in MONITORS},
            "best_epoch": run.measures.get("epoch"),
            "lr": group.lr,
            "parameters": group.parameter_count,
            "seconds": run.seconds,
            "threads": run.threads,
            "status": run.status,
            "message": run.message,
        }

    def _create_summary_row(self, group: ConfigurationRuns) -> dict[str, Any]:
        row = group.configuration.columns | {
            "num_outputs": group.configuration.code.num_outputs,
            "parameters": group.parameter_count,
            "lr": group.lr,
            "runs": len(list(group)),
            "diverged": group.count_runs("diverged"),
            "failed": group.count_runs("failed"),
            "seconds": np.mean([run.seconds for run in group]),
        }
        for column, metric, split in self._list_score_columns():
            rows, values = self.held_out[split], self._compute_row_values(group, metric, split)
            score = estimate_mean(values, rows, metric.get_step_size(rows.targets))
            # Runs without `row_values` store the mean cross-entropy and MSE in `measures`.
            stored_mean = np.mean([run.measures.get(column, math.nan) for run in group])
            row[column] = stored_mean if math.isnan(score.mean) else score.mean
            row[f"{column}_ci"] = score.compute_half_width(self.alpha)
        row["metric"] = self.metric_name
        for split, prefix in ("test", ""), ("val", "val_"):
            difference = self._estimate_difference(group, split)
            mean = self.metric.sign * difference.mean
            half_width = difference.compute_half_width(self.comparison_alpha)
            verdict = difference.get_verdict(self.margin, self.comparison_alpha)
            row |= {
                f"{prefix}difference": mean,
                f"{prefix}low": mean - half_width,
                f"{prefix}high": mean + half_width,
                f"{prefix}verdict": "baseline" if group is self.baseline else verdict,
            }
        return row

    def _create_picking_row(self, loss: str, alpha: float) -> dict[str, Any]:
        """Compare the monitors for `loss`. "wins" lists the significant (better, worse) pairs."""
        metric, test_rows = self.metric, self.held_out["test"]
        groups = [x for x in self.groups if x.is_successful and x.configuration.loss == loss]
        # A median configuration shares its run objects with its base configuration.
        runs = list({id(run): run for group in groups for run in group}.values())
        row: dict[str, Any] = {"loss": loss, "runs": len(runs), "wins": []}
        row["differing"] = sum(
            len(run.predictions) > 2 or len(set(run.picked_errors.values())) > 1 for run in runs
        )
        if not all(run.row_values for run in runs):  # only each run's mean error is stored
            for monitor in MONITORS:
                errors = [run.picked_errors[monitor] for run in runs]
                row[monitor] = np.mean(errors) if metric is METRICS["error"] else math.nan
            return row | {"ce_ci": math.nan, "mse_ci": math.nan}
        row_values = {
            monitor: np.mean(
                [
                    group.compute_row_values(metric, f"test_by_{monitor}", test_rows)
                    for group in groups
                ],
                axis=0,
            )
            for monitor in MONITORS
        }
        row |= {monitor: values.mean() for monitor, values in row_values.items()}
        for first, second in _MONITOR_PAIRS:
            differences = metric.sign * (row_values[first] - row_values[second])
            difference = estimate_mean(
                differences, test_rows, metric.get_step_size(test_rows.targets)
            )
            if first == "error":
                row[f"{second}_ci"] = difference.compute_half_width(alpha)
            if abs(difference.mean) > difference.compute_half_width(alpha):
                row["wins"].append((first, second) if difference.mean < 0 else (second, first))
        return row
