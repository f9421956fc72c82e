"""Sharding and ordering of row indices."""

import pytest
import torch
from torch.utils.data import DataLoader

from occ_lightning.data import ExactDistributedSampler
from occ_lightning.data.loaders import TrainingBatchSampler


@pytest.mark.parametrize(("row_count", "process_count"), [(101, 2), (1, 2), (0, 3), (12, 4)])
def test_exact_sampler_assigns_each_row_to_one_process(row_count, process_count):
    samplers = [
        ExactDistributedSampler(range(row_count), process_count, rank)
        for rank in range(process_count)
    ]
    assert sorted(row for sampler in samplers for row in sampler) == list(range(row_count))
    assert [len(sampler) for sampler in samplers] == [len(list(sampler)) for sampler in samplers]


def test_exact_sampler_yields_all_rows_without_a_process_group():
    loader = DataLoader(range(5), batch_size=3, sampler=ExactDistributedSampler(range(5)))
    assert [batch.tolist() for batch in loader] == [[0, 1, 2], [3, 4]]


def test_training_batches_are_full_and_determined_by_seed_and_epoch():
    def list_indices(seed, epoch):
        return torch.stack(list(TrainingBatchSampler(range(33), 8, seed, epoch))).flatten().tolist()

    assert len(set(list_indices(0, 0))) == 32
    assert list_indices(0, 1) == list_indices(0, 1)
    assert list_indices(0, 0) != list_indices(0, 1)
    assert list_indices(0, 1) != list_indices(1, 0)
