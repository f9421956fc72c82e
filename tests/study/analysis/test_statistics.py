"""Confidence intervals and verdicts, on simulated studies with known true values."""

import numpy as np
import pytest
from helpers.simulation import create_held_out_rows, simulate_errors
from scipy import stats

from occ_lightning.study.analysis.statistics import estimate_mean

ALPHA, TRIAL_COUNT = 0.05, 400
MAX_FALSE_RESULT_COUNT = stats.binom.isf(1e-3, TRIAL_COUNT, ALPHA)


def estimate_difference(errors, baseline_errors):
    return estimate_mean(1.0 * errors - baseline_errors, create_held_out_rows(errors.shape[1]))


def is_covered(result, true_mean):
    return abs(result.mean - true_mean) <= result.compute_half_width(ALPHA)


def simulate_studies(difference, seed_count, row_count, seed_std, row_std, trial_count=TRIAL_COUNT):
    rng = np.random.default_rng(0)
    for _ in range(trial_count):
        difficulty = 2 * rng.normal(size=row_count)
        errors, baseline_errors = (
            simulate_errors(rng, difficulty, error_rate, seed_count, seed_std, row_std)
            for error_rate in (0.05 + difference, 0.05)
        )
        yield estimate_difference(errors, baseline_errors)


# (seed_count, row_count, seed_std, row_std)
DESIGNS = [
    (2, 1000, 0.0, 0.0),  # the minimum seed count
    (3, 1000, 0.4, 0.0),  # large variance between seeds
    (10, 500, 0.0, 2.0),  # each configuration misclassifies certain rows with every seed
    (5, 1000, 0.15, 1.0),
    (5, 30, 0.0, 0.0),  # often no row differs between the configurations
]


@pytest.mark.parametrize("design", DESIGNS)
def test_false_positive_rate_is_within_alpha(design):
    verdicts = [result.get_verdict(0, ALPHA) for result in simulate_studies(0, *design)]
    assert verdicts.count("better") + verdicts.count("worse") <= MAX_FALSE_RESULT_COUNT


@pytest.mark.parametrize("design", DESIGNS)
def test_false_equivalence_rate_at_margin_is_within_alpha(design):
    results = list(simulate_studies(0.02, *design))
    assert sum(result.is_below(0.02, ALPHA) for result in results) <= MAX_FALSE_RESULT_COUNT
    assert sum(not is_covered(result, 0.02) for result in results) <= MAX_FALSE_RESULT_COUNT


@pytest.mark.parametrize(
    ("difference", "verdict"), [(0.015, "worse"), (-0.015, "better"), (0, "equivalent")]
)
def test_verdict_has_high_power_for_large_study(difference, verdict):
    results = simulate_studies(difference, 5, 10_000, 0.01, 0.3, trial_count=30)
    assert sum(result.get_verdict(0.008, ALPHA) == verdict for result in results) >= 27


@pytest.mark.parametrize("alpha", [ALPHA, ALPHA / 2, ALPHA / 11])
@pytest.mark.parametrize("row_count", [1600, 2500, 4000, 7000, 10_000])
def test_false_equivalence_rate_of_rare_events_is_within_alpha(alpha, row_count):
    """In the worst case every seed misclassifies the same rows, whose count is binomial."""
    no_errors, probability = np.zeros((3, row_count), bool), 0
    for count in range(row_count // 500 + 1):
        errors = no_errors | (np.arange(row_count) < count)
        if estimate_difference(errors, no_errors).is_below(0.002, alpha):
            probability += stats.binom.pmf(count, row_count, 0.002)
    assert probability <= alpha


def test_single_seed_is_undecided():
    errors = np.ones((1, 1000), bool)
    assert estimate_difference(errors, ~errors).get_verdict(0.002, ALPHA) == "undecided"
    assert estimate_difference(errors, errors).get_verdict(0.002, ALPHA) == "undecided"


def test_identical_predictions_on_few_rows_are_undecided():
    no_errors = np.zeros((5, 10_000), bool)
    assert estimate_difference(no_errors, no_errors).get_verdict(0.002, ALPHA) == "equivalent"
    assert (
        estimate_difference(no_errors[:, :200], no_errors[:, :200]).get_verdict(0.002, ALPHA)
        == "undecided"
    )


def test_interval_includes_row_variance_when_seeds_agree():
    errors = np.tile(np.arange(100) < 10, (3, 1)) * 1.0
    exact_interval = stats.binomtest(10, 100).proportion_ci()
    assert (
        estimate_mean(errors, create_held_out_rows(100)).compute_half_width(ALPHA)
        >= exact_interval.high - 0.1
    )
    assert estimate_mean(0 * errors, create_held_out_rows(100)).compute_half_width(ALPHA) > 0.03


def test_interval_covers_mean_with_duplicate_rows():
    rng = np.random.default_rng(0)
    tables = (np.tile(rng.normal(size=100).repeat(20), (3, 1)) for _ in range(TRIAL_COUNT))
    results = [estimate_mean(table, create_held_out_rows(2000, group_size=20)) for table in tables]
    assert sum(not is_covered(result, 0) for result in results) <= MAX_FALSE_RESULT_COUNT


def test_interval_covers_mean_of_skewed_losses():
    rng = np.random.default_rng(0)
    losses = (
        rng.lognormal(-3, 1.7, 150) + rng.normal(0, 0.01, (3, 150)) for _ in range(TRIAL_COUNT)
    )
    results = [estimate_mean(table, create_held_out_rows(150)) for table in losses]
    assert (
        sum(not is_covered(result, np.exp(-3 + 1.7**2 / 2)) for result in results)
        <= MAX_FALSE_RESULT_COUNT
    )


def cross_validate(rng, row_count, fold_count, learner):
    """Return the error differences of two learners on independent, identically drawn features."""
    targets, folds = (
        rng.integers(2, size=row_count),
        create_held_out_rows(row_count, fold_count).folds,
    )
    errors = np.empty((2, row_count))
    for learner_errors, inputs in zip(errors, rng.normal(size=(2, row_count, 20)), strict=True):
        inputs[:, 0] += targets
        for fold in range(fold_count):
            is_train = (folds != fold) & (folds != (fold + 1) % fold_count)
            predictions = learner(inputs[is_train], targets[is_train], inputs[folds == fold])
            learner_errors[folds == fold] = predictions != targets[folds == fold]
    return errors[:1] - errors[1:]


def predict_nearest_mean(inputs, targets, queries):
    means = np.stack([inputs[targets == label].mean(0) for label in (0, 1)])
    return predict_nearest_neighbor(means, np.arange(2), queries)


def predict_nearest_neighbor(inputs, targets, queries):
    return targets[((inputs**2).sum(1) - 2 * queries @ inputs.T).argmin(1)]


@pytest.mark.parametrize("learner", [predict_nearest_mean, predict_nearest_neighbor])
@pytest.mark.parametrize(("row_count", "fold_count"), [(300, 5), (300, 10), (100, 5)])
def test_interval_covers_mean_under_cross_validation(learner, row_count, fold_count):
    rng = np.random.default_rng(0)
    tables = (cross_validate(rng, row_count, fold_count, learner) for _ in range(TRIAL_COUNT))
    results = [
        estimate_mean(table, create_held_out_rows(row_count, fold_count)) for table in tables
    ]
    assert sum(not is_covered(result, 0) for result in results) <= MAX_FALSE_RESULT_COUNT


def test_interval_covers_mean_with_correlated_folds():
    """Each fold adds a random effect to the scores of all runs that train on it."""
    rng, design, miss_count = np.random.default_rng(0), create_held_out_rows(5000, 5), 0
    for _ in range(TRIAL_COUNT):
        fold_effects = rng.normal(0, 0.05, 5)
        run_means = (
            fold_effects.sum()
            - fold_effects
            - np.roll(fold_effects, -1)
            + rng.normal(0, 0.1, (3, 5))
        )
        run_means += rng.normal(0, 0.1, 5)
        miss_count += not is_covered(estimate_mean(run_means[:, design.folds], design), 0)
    assert miss_count <= MAX_FALSE_RESULT_COUNT
