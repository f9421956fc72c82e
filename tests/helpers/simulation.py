"""Simulated studies with known true error rates."""

import math

import numpy as np
from scipy import special

from occ_lightning.study.analysis.statistics import HeldOutRows


def create_held_out_rows(row_count, fold_count=1, group_size=1):
    indices = np.arange(row_count)
    train_row_count = row_count * (1 - 2 / fold_count) if fold_count > 1 else 8 * row_count
    folds = indices * fold_count // row_count
    return HeldOutRows(np.zeros(row_count, int), folds, indices // group_size, train_row_count)


def simulate_errors(rng, difficulty, error_rate, seed_count, seed_std, row_std):
    """Return the misclassified rows, as a boolean array of shape (seed_count, rows).

    This is a probit model with mean `error_rate`, provided that `difficulty` has variance 4.
    """
    total_std = math.sqrt(1 + 4 + seed_std**2 + row_std**2)
    seed_effects = seed_std * rng.normal(size=(seed_count, 1))
    effects = seed_effects + row_std * rng.normal(size=len(difficulty))
    noise = rng.normal(size=(seed_count, len(difficulty)))
    return difficulty + effects + noise < special.ndtri(error_rate) * total_std


def simulate_epochs(rng, difficulty, error_rate, epoch_noise, epoch_count=20):
    """Return one run's misclassified rows, as a boolean array of shape (epoch_count, rows).

    `difficulty` has variance 4. Every epoch has the true `error_rate`, and `epoch_noise` is the
    fraction of a row's noise variance that is resampled at each epoch.
    """
    run_noise = math.sqrt(1 - epoch_noise) * rng.normal(size=difficulty.shape)
    noise = run_noise + math.sqrt(epoch_noise) * rng.normal(size=(epoch_count, *difficulty.shape))
    return difficulty + noise < special.ndtri(error_rate) * math.sqrt(5)
