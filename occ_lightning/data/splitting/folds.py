"""Cross-validation splits: each fold is tested in one run and validated on in a second run."""

import numpy as np
import torch
from torch import Tensor

from occ_lightning.data.splitting.holdout import assign_folds
from occ_lightning.data.splitting.splits import Splits

_MAX_VALIDATION_FRACTION = 0.2  # with few folds, a whole fold would leave too few training rows
_MIN_TRAINING_ROWS = 2


class FoldSplits(Splits):
    """One run's splits, with a preprocessor that is fitted only to that run's training rows.

    Rows that the user reserved with `test_size` or a separate source are not used.
    """

    def __init__(self, base: Splits, fold_index: int, fold_count: int) -> None:
        super().__init__(base.config, base.datasets, base.requirements)
        self.source, self.fold_index, self.fold_count = base.source, fold_index, fold_count
        self._reserved_rows = base.held_out.get("test") if base.config.test_size else None
        self._max_val_rows = len(base.val) if base.config.val_size else None

    def get_separate_split(self, name: str) -> None:
        return None

    def _count_held_out_rows(self, row_count: int) -> dict[str, int]:
        return {"val": self._max_val_rows or max(round(row_count * _MAX_VALIDATION_FRACTION), 1)}

    def _select_held_out_rows(
        self, targets: Tensor, row_counts: dict[str, int]
    ) -> dict[str, Tensor]:
        reserved = {} if self._reserved_rows is None else {"aside": self._reserved_rows}
        indices = np.setdiff1d(np.arange(len(targets)), reserved.get("aside", []))
        groups = np.unique(self.source_groups[indices], return_inverse=True)[1]
        targets = targets[torch.from_numpy(indices)]
        folds, ranks = assign_folds(targets, groups, self.fold_count, self.config.split_seed)
        test_rows = np.flatnonzero(folds == self.fold_index)
        val_rows = np.flatnonzero(folds == (self.fold_index + 1) % self.fold_count)
        max_rank = np.sort(ranks[val_rows])[: row_counts["val"]][-1]
        val_rows = val_rows[ranks[val_rows] <= max_rank]
        # If a class would have no training rows, move its validation groups to training.
        training_targets = np.delete(targets.numpy(), np.r_[test_rows, val_rows])
        is_untrained = ~np.isin(targets.numpy(), training_targets)
        if (remains_in_val := ~np.isin(groups[val_rows], groups[is_untrained])).any():
            val_rows = val_rows[remains_in_val]
        if len(test_rows) + len(val_rows) + _MIN_TRAINING_ROWS > len(indices):
            raise ValueError(
                f"`folds` is {self.fold_count}, which leaves too few of the {len(indices)} rows to "
                "train on; use more folds"
            )
        held_out = {"test": indices[test_rows], "val": indices[val_rows]}
        return reserved | {name: torch.from_numpy(rows) for name, rows in held_out.items()}
