"""Allocation of cores and GPUs to parallel runs."""

import os

import joblib
import torch

from occ_lightning.study.execution.workers import WorkerPool, acquire_any_lock


def test_job_count_is_limited_by_core_count():
    core_count = joblib.cpu_count()
    workers = WorkerPool(10 * core_count, None, {"accelerator": "cpu"})
    assert (workers.job_count, workers.thread_count) == (core_count, 1)
    assert WorkerPool(2, core_count, {}).job_count == 1


def test_single_job_uses_all_threads():
    assert WorkerPool(None, None, {}).thread_count == torch.get_num_threads()


def test_concurrent_callers_acquire_different_locks():
    names = [f"test-{os.getpid()}-{index}" for index in range(2)]
    with acquire_any_lock(names) as first_index, acquire_any_lock(names) as second_index:
        assert (first_index, second_index) == (0, 1)
