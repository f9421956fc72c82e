"""Verdicts, the recommendation and the monitor comparison, from runs with known errors."""

from collections import Counter

import numpy as np
import pytest
from helpers.simulation import create_held_out_rows, simulate_epochs, simulate_errors
from scipy import stats

from occ_lightning.data import DataSpec
from occ_lightning.study import grid
from occ_lightning.study.analysis.findings import Findings
from occ_lightning.study.analysis.recommendation import recommend_configuration
from occ_lightning.study.analysis.statistics import ConfigurationRuns, estimate_mean
from occ_lightning.study.execution.cross_fitting import assign_halves, merge_halves
from occ_lightning.study.reporting import text
from occ_lightning.study.run_result import CROSS_FITTED, RunResult

ROW_COUNT, ALPHA = 10_000, 0.05
# These have 10, 5, 4 and 11 outputs.
CODES = grid.create_codes(
    ["one_hot", "constant_weight", "binary", "hadamard"], [], DataSpec((1,), tuple("0123456789"))
)
ONE_HOT, CONSTANT_WEIGHT, BINARY, HADAMARD = grid.create_grid(CODES, ["ce"], ["softmax"])


def create_run(val_error_count, test_error_count, ce_error_count=None, row_count=ROW_COUNT):
    """Return a run that misclassifies its first rows. `ce_error_count` is for "test_by_ce"."""
    counts = {"val": val_error_count, "test": test_error_count}
    if ce_error_count is not None:
        counts["test_by_ce"] = ce_error_count
    classes = {split: [1] * count + [0] * (row_count - count) for split, count in counts.items()}
    values = {split: {"ce": errors, "mse": errors} for split, errors in classes.items()}
    values[CROSS_FITTED] = values["val"] | {"classes": classes["val"]}
    return RunResult("ok", "", 1.0, 1, predictions=classes, row_values=values)


def create_findings(*pairs, row_count=ROW_COUNT):
    """Return findings for (configuration, runs) pairs. A single run is repeated for four seeds."""
    groups = []
    for configuration, runs in pairs:
        seed_runs = runs if isinstance(runs, list) else [runs] * 4
        groups.append(ConfigurationRuns(configuration, 0.1, 1, [[x] for x in seed_runs]))
    held_out = dict.fromkeys(("val", "test"), create_held_out_rows(row_count))
    return Findings(groups, groups[0], held_out, "error", 0.002, ALPHA)


def test_recommendation_uses_validation_rows_and_verdicts_use_test_rows():
    findings = create_findings(
        (ONE_HOT, create_run(100, 100)),
        (CONSTANT_WEIGHT, create_run(102, 300)),
        (BINARY, create_run(130, 100)),
    )
    assert findings.recommendation.group.configuration == CONSTANT_WEIGHT
    assert findings.summary["verdict"].tolist() == ["baseline", "worse", "equivalent"]
    assert findings.summary["val_verdict"].tolist() == ["baseline", "equivalent", "worse"]
    assert findings.summary["difference"][1] == pytest.approx(0.02)
    assert "no more than 0.2 point worse" in text.format_recommendation(findings)


def test_run_without_cross_fitted_scores_switches_recommendation_to_test_rows():
    legacy_run = create_run(100, 300)
    del legacy_run.row_values[CROSS_FITTED]
    binary_runs = [legacy_run, *[create_run(100, 300)] * 3]
    findings = create_findings(
        (ONE_HOT, create_run(100, 100)),
        (CONSTANT_WEIGHT, create_run(130, 102)),
        (BINARY, binary_runs),
    )
    assert findings.recommendation.group.configuration == CONSTANT_WEIGHT
    assert list(text.create_verdict_tables(findings)) == ["Test rows, used for the recommendation"]
    assert "Its test error" in text.format_recommendation(findings)
    assert "The recommendation uses the test rows" in text.list_caveats(findings)[0]


def test_reported_row_factor_resolves_undecided_recommendation():
    findings = create_findings(
        (ONE_HOT, create_run(3, 3, row_count=102)),
        (BINARY, create_run(1, 1, row_count=102)),
        row_count=102,
    )
    assert text.format_recommendation(findings).startswith("Recommended: keep one_hot")
    factor = int(findings.recommendation.row_factor)
    assert f"{factor} times as many" in text.format_recommendation(findings)
    for scale, expected in (factor, BINARY), (factor // 2, ONE_HOT):
        scaled_findings = create_findings(
            (ONE_HOT, create_run(3 * scale, 0, row_count=102 * scale)),
            (BINARY, create_run(scale, 0, row_count=102 * scale)),
            row_count=102 * scale,
        )
        assert scaled_findings.recommendation.group.configuration == expected


def simulate_recommendations(error_rates, margin, seed_count, row_count, fold_count, trial_count):
    """Yield each trial's recommended configuration. The baseline's error rate is 0.1."""
    rng, held_out = np.random.default_rng(0), create_held_out_rows(row_count, fold_count)
    baseline, *challengers = (
        ConfigurationRuns(configuration, 0.1, 1, [])
        for configuration in (ONE_HOT, CONSTANT_WEIGHT, BINARY, HADAMARD)
    )
    for _ in range(trial_count):
        difficulty = 2 * rng.normal(size=row_count)
        baseline_errors, *challenger_errors = (
            simulate_errors(rng, difficulty, error_rate, seed_count, 0.03, 0.5)
            for error_rate in (0.1, *error_rates)
        )
        differences = {
            group: estimate_mean(1.0 * errors - baseline_errors, held_out)
            for group, errors in zip(challengers, challenger_errors, strict=True)
        }
        yield recommend_configuration(baseline, differences, margin, ALPHA / 3).group.configuration


@pytest.mark.parametrize(
    "design", [(2, 1000, 1), (3, 100, 1), (10, 2000, 1), (1, 500, 5), (3, 500, 5)]
)
def test_false_recommendation_rate_at_margin_is_within_alpha(design):
    """The shorter codes are worse by exactly `margin`, and the longer code equals the baseline."""
    counts = Counter(simulate_recommendations([0.12, 0.12, 0.1], 0.02, *design, trial_count=300))
    assert 300 - counts[ONE_HOT] <= stats.binom.isf(1e-3, 300, ALPHA)


@pytest.mark.parametrize(
    ("error_rates", "expected"), [([0.1, 0.1, 0.05], HADAMARD), ([0.1, 0.14, 0.1], CONSTANT_WEIGHT)]
)
def test_better_or_shorter_configuration_is_recommended(error_rates, expected):
    assert (
        Counter(simulate_recommendations(error_rates, 0.02, 5, 5000, 1, trial_count=40))[expected]
        >= 36
    )


def count_challenger_recommendations(
    baseline, challenger, trial_count, seed_count=5, row_count=500, cross_fit=True
):
    """Count the trials that recommend `challenger`. Both are (error_rate, epoch_noise) pairs."""
    rng, halves, count = np.random.default_rng(0), assign_halves(np.arange(row_count)), 0

    def simulate_run(difficulty, parameters):
        errors = simulate_epochs(rng, difficulty, *parameters).astype(int)
        scores = {}
        for half in 0, 1:
            selecting_rows = halves.numpy() == half if cross_fit else slice(None)
            scores[half] = {"classes": errors[errors[:, selecting_rows].sum(1).argmin()].tolist()}
        return RunResult("ok", row_values={CROSS_FITTED: merge_halves(halves, scores)})

    for _ in range(trial_count):
        difficulty = 2 * rng.normal(size=row_count)
        pairs = [
            (configuration, [simulate_run(difficulty, parameters) for _ in range(seed_count)])
            for configuration, parameters in ((ONE_HOT, baseline), (HADAMARD, challenger))
        ]
        count += (
            create_findings(*pairs, row_count=row_count).recommendation.group.configuration
            == HADAMARD
        )
    return count


@pytest.mark.parametrize("cross_fit", [True, False])
def test_noisier_challenger_is_favored_only_without_cross_fitting(cross_fit):
    count = count_challenger_recommendations((0.2, 0.05), (0.2, 1.0), 80, cross_fit=cross_fit)
    assert (count <= stats.binom.isf(1e-3, 80, ALPHA)) == cross_fit


def test_better_challenger_replaces_noisier_baseline():
    assert count_challenger_recommendations((0.2, 1.0), (0.165, 0.05), trial_count=40) >= 30


def test_more_comparisons_widen_the_intervals():
    pairs = (
        (ONE_HOT, create_run(100, 100)),
        (CONSTANT_WEIGHT, create_run(100, 130)),
        (BINARY, create_run(100, 100)),
    )
    assert (
        create_findings(*pairs).summary["high"][1] > create_findings(*pairs[:2]).summary["high"][1]
    )


def test_unsuccessful_run_affects_mean_and_prevents_recommendation():
    successful_runs = [create_run(100, 100)] * 3
    findings = create_findings(
        (ONE_HOT, create_run(100, 100)),
        (CONSTANT_WEIGHT, [*successful_runs, RunResult("diverged")]),
        (BINARY, [*successful_runs, RunResult("failed", "OSError: full")]),
    )
    assert findings.summary["test_error"][1] == pytest.approx((0.03 + 1) / 4)
    assert np.isnan(findings.summary["test_error"][2])
    verdicts = [row[6] for row in text.create_verdict_table(findings, "test")[2:]]
    assert verdicts == ["undecided, 1 diverged", "incomplete, 1 failed"]
    assert findings.recommendation.group.configuration == ONE_HOT


def test_diverged_baseline_makes_verdicts_incomplete():
    findings = create_findings(
        (ONE_HOT, RunResult("diverged")), (CONSTANT_WEIGHT, create_run(100, 100))
    )
    assert findings.summary["verdict"][1] == "incomplete"
    assert findings.recommendation is None


def test_monitor_is_reported_better_only_if_significant():
    conclusion = text.format_monitor_conclusion(
        create_findings((ONE_HOT, create_run(100, 100, ce_error_count=60)))
    )
    assert conclusion == "Validation cross-entropy picked better epochs than error or MSE."
    assert text.format_monitor_conclusion(
        create_findings((ONE_HOT, create_run(100, 100, ce_error_count=98)))
    ).startswith("None of")
