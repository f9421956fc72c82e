"""Selects held-out rows and cross-validation folds by stratified, grouped random sampling."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occ_lightning.data.duplicates import Indices
from occ_lightning.data.splitting.leakage import MAX_EXPOSURES


def select_held_out_rows(
    targets: Tensor,
    groups: Indices,
    counts: Mapping[str, int],
    seed: int,
    exposures: NDArray[np.int8] | None = None,
) -> dict[str, Tensor]:
    """Return each split's row indices, matching the sizes in `counts` as `groups` allows.

    Every class keeps at least one training row. `exposures` is each row's `Exposure` to a trained
    model, and a split excludes groups above its entry in `MAX_EXPOSURES`. If too few rows remain,
    the split shrinks to no less than half of its requested size.
    """
    classes, group_sizes = targets.numpy(), np.bincount(groups)
    group_exposures = None
    if exposures is not None:
        group_exposures = np.zeros(len(group_sizes), np.int8)
        np.maximum.at(group_exposures, groups, exposures)
    ranks = _compute_stratified_ranks(classes, groups, len(group_sizes), seed, group_exposures)

    # An infinite rank marks a group as unavailable. Reserve each class's last group for training.
    max_class_ranks = np.zeros(classes.max() + 1)
    row_ranks = ranks[groups]
    np.maximum.at(max_class_ranks, classes, row_ranks)
    ranks[groups[row_ranks == max_class_ranks[classes]]] = np.inf

    held_out = {}
    for name, count in counts.items():
        is_available = np.isfinite(ranks)
        if count > group_sizes[is_available].sum():
            raise ValueError(
                f"cannot hold out {count:,} of {len(classes):,} rows and still train on every class"
                f"{', without splitting duplicates or groups' if group_sizes.max() > 1 else ''}; "
                f"reduce `{name}_size` or add rows"
            )
        if group_exposures is not None:
            is_available &= group_exposures <= MAX_EXPOSURES[name]
            if 2 * (unseen_count := int(group_sizes[is_available].sum())) < count:
                raise ValueError(
                    f"cannot hold out {count:,} {name} rows: only {unseen_count:,} of the "
                    "remaining rows are known to be unseen by the model. Reduce "
                    f"`{name}_size`, add rows, or pass unseen rows as `{name}_source`"
                )
            count = min(count, unseen_count)
        is_small = is_available & (group_sizes <= 2 * count)
        order = np.flatnonzero(is_small if group_sizes[is_small].sum() >= count else is_available)
        if len(order) > count:
            order = order[np.argpartition(ranks[order], count)[:count]]
        order = order[np.argsort(ranks[order])]
        selected_groups = order[: np.abs(group_sizes[order].cumsum() - count).argmin() + 1]
        ranks[selected_groups] = np.inf
        is_selected = np.zeros(len(group_sizes), np.bool_)
        is_selected[selected_groups] = True
        held_out[name] = torch.from_numpy(np.flatnonzero(is_selected[groups]))
    return held_out


def assign_folds(
    targets: Tensor, groups: Indices, num_folds: int, seed: int
) -> tuple[Indices, np.ndarray]:
    """Return each row's fold index, and its group's rank in a stratified random order."""
    group_sizes = np.bincount(groups)
    ranks = _compute_stratified_ranks(targets.numpy(), groups, len(group_sizes), seed)
    order, folds = np.argsort(ranks), np.empty(len(group_sizes), np.intp)
    midpoints = group_sizes[order].cumsum() - group_sizes[order] / 2
    folds[order] = midpoints * num_folds // len(groups)
    if len(np.unique(folds)) < num_folds:
        raise ValueError(
            f"cannot make {num_folds} folds of {len(groups):,} rows in {len(group_sizes):,} groups "
            "of duplicate inputs or equal `group` values; reduce `folds`"
        )
    return folds[groups], ranks[groups]


def _compute_stratified_ranks(
    classes: Indices,
    groups: Indices,
    group_count: int,
    seed: int,
    exposures: NDArray[np.int8] | None = None,
) -> np.ndarray:
    """Return a rank from 0 to 1 per group, evenly spaced in each class from a random offset.

    Any threshold then selects the same expected fraction of every class, however small. Within a
    class, groups with lower `exposures` get lower ranks.
    """
    generator = np.random.RandomState(seed)
    # NumPy uses radix sort for narrow integer dtypes.
    group_classes = np.empty(group_count, np.min_scalar_type(classes.max()))
    group_classes[groups] = classes
    order = generator.permutation(group_count)
    if exposures is not None:
        order = order[np.argsort(exposures[order], kind="stable")]
    order = order[np.argsort(group_classes[order], kind="stable")]
    class_sizes = np.bincount(group_classes)
    offsets = class_sizes.cumsum() - class_sizes - generator.random_sample(len(class_sizes))
    ranks = np.empty(group_count)
    ranks[order] = (np.arange(group_count) - offsets.repeat(class_sizes)) / class_sizes.repeat(
        class_sizes
    )
    return ranks
