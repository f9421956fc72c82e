"""Stratified selection of held-out rows."""

import numpy as np
import pytest
import torch

from occ_lightning.data.splitting.holdout import select_held_out_rows


def test_split_is_disjoint_stratified_and_seeded():
    targets = torch.tensor([0] * 700 + [1] * 200 + [2] * 100 + [3])

    def select_rows(seed):
        return select_held_out_rows(targets, np.arange(1001), {"test": 100, "val": 50}, seed)

    test, val = select_rows(0).values()
    assert len(set(torch.cat([test, val]).tolist())) == 150
    assert (targets[test].bincount() - torch.tensor([70, 20, 10])).abs().max() <= 1
    assert torch.equal(test, select_rows(0)["test"])
    assert not torch.equal(test, select_rows(1)["test"])


@pytest.mark.parametrize("sizes", [[4] * 1000, [2] * 500 + [30] * 100])
def test_rows_of_small_classes_are_held_out_with_equal_probability(sizes):
    targets = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    for seed in range(3):
        held_out = select_held_out_rows(targets, np.arange(4000), {"test": 400, "val": 400}, seed)
        for rows in held_out.values():
            fractions = np.bincount(rows // 1000, minlength=4) / 400
            assert np.abs(fractions - 0.25).max() < 0.07
        training_indices = np.setdiff1d(np.arange(4000), torch.cat(list(held_out.values())))
        assert len(targets[training_indices].unique()) == len(sizes)
