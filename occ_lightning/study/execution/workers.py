"""Running trials in parallel with joblib, each with its own seed, threads and GPU."""

import copy
import getpass
import os
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import cycle
from pathlib import Path
from typing import Any
from unittest.mock import patch

import joblib
import torch
from filelock import FileLock, Timeout
from joblib.externals.loky.process_executor import TerminatedWorkerError
from joblib.parallel import LokyBackend, get_active_backend
from lightning.pytorch import seed_everything
from lightning.pytorch.utilities.seed import isolate_rng

from occ_lightning.data import ClassificationDataModule
from occ_lightning.study.execution.trial import Trial, train_and_score_trial
from occ_lightning.study.run_result import RunResult
from occ_lightning.training.fitting import DivergedError

_TRIAL_LOCK = threading.Lock()  # the RNG state is process-wide


class WorkerPool:
    """Runs trials on the active joblib backend. Local jobs are capped by the cores and GPUs."""

    def __init__(
        self, jobs: int | None, threads: int | None, trainer_options: Mapping[str, Any]
    ) -> None:
        self._backend, _ = get_active_backend()
        self.job_count: int = joblib.effective_n_jobs(jobs)
        if isinstance(self._backend, LokyBackend):
            cpu_limit = joblib.cpu_count() // (threads or 1)
            gpu_limit = _count_gpus(trainer_options) or self.job_count
            self.job_count = max(1, min(self.job_count, cpu_limit, gpu_limit))
            self.thread_count = threads or max(1, torch.get_num_threads() // self.job_count)
        else:
            self.thread_count = threads or 1  # other backends allocate one core to a task

    def run_trials(
        self, trials: Sequence[Trial], folds: Sequence[ClassificationDataModule]
    ) -> Iterator[tuple[str, RunResult]]:
        """Yield each trial's key and result, in order of completion."""
        pending_trials = {trial.key: trial for trial in trials}
        is_streaming = self._backend.supports_return_generator
        # The number of trials to run serially after a worker crash, to identify the crashing trial.
        isolated_count = 0
        while pending_trials:
            batch_size = len(pending_trials) if is_streaming else self.job_count
            batch = list(pending_trials.values())[: 1 if isolated_count else batch_size]
            parallel = joblib.Parallel(
                self.job_count,
                return_as="generator_unordered" if is_streaming else "list",
                batch_size=1,
                pre_dispatch="n_jobs",
            )
            try:
                for key, result in parallel(
                    joblib.delayed(_run_trial)(trial, folds[trial.fold], self.thread_count)
                    for trial in batch
                ):
                    del pending_trials[key]
                    yield key, result
            except TerminatedWorkerError:
                if len(batch) > 1:
                    isolated_count = self.job_count
                    continue
                result = RunResult("failed", "the worker process crashed, possibly out of memory")
                yield pending_trials.pop(batch[0].key).key, result
            isolated_count = max(isolated_count - 1, 0)


def _run_trial(
    trial: Trial, data: ClassificationDataModule, thread_count: int
) -> tuple[str, RunResult]:
    """Return the key and the result of `trial`. An exception becomes the result's status."""
    with _TRIAL_LOCK, _set_process_state(trial.seed, thread_count):
        start_time = time.perf_counter()
        try:
            gpus = range(_count_gpus(trial.trainer_options))
            uuids = [str(torch.cuda.get_device_properties(gpu).uuid) for gpu in gpus]
            with acquire_any_lock(uuids) if uuids else nullcontext() as gpu_index:
                # The Trainer attaches itself to the data module, so each trial has a copy.
                result = train_and_score_trial(trial, copy.copy(data), gpu_index)
        except DivergedError:
            result = RunResult("diverged", "", time.perf_counter() - start_time)
        except Exception as error:  # a failed trial must not stop the other trials
            message = " ".join(f"{type(error).__name__}: {error}".split())[:500]
            result = RunResult("failed", message, time.perf_counter() - start_time)
    result.threads = thread_count
    return trial.key, result


@contextmanager
def _set_process_state(seed: int, thread_count: int) -> Iterator[None]:
    previous_thread_count = torch.get_num_threads()
    # `patch.dict` restores the environment variables that `seed_everything` sets.
    with patch.dict(os.environ), isolate_rng(include_cuda=False):
        torch.set_num_threads(thread_count)
        seed_everything(seed, workers=True, verbose=False)
        try:
            yield
        finally:
            torch.set_num_threads(previous_thread_count)


def _count_gpus(trainer_options: Mapping[str, Any]) -> int:
    allows_gpu = trainer_options.get("accelerator", "auto") in ("auto", "gpu", "cuda")
    return torch.cuda.device_count() if allows_gpu else 0


@contextmanager
def acquire_any_lock(names: list[str]) -> Iterator[int]:
    """Block until one of the machine-wide locks in `names` is acquired, and yield its index.

    The operating system releases the lock if the process terminates.
    """
    for index, name in cycle(enumerate(names)):
        path = Path(tempfile.gettempdir(), f"occ_lightning-{getpass.getuser()}-{name}.lock")
        try:
            lock = FileLock(path).acquire(0)
        except Timeout:
            time.sleep(0.05)
            continue
        with lock:
            yield index
        return
