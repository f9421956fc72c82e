"""Time data loading against `pandas.read_csv`, or against `np.load` and SHA-256.

    python scripts/time_loading.py FILE [LABEL [REPEAT_COUNT]]

Loading includes both splits, the leakage checks, the checkpoint's data record and the first batch.
With REPEAT_COUNT, the table is also timed with its rows repeated that many times, and with noise
added to one column so that the copies are not duplicates.
"""

import hashlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from occ_lightning import ClassificationDataModule

_ROUND_COUNT = 9


def load_first_batch(path: Path, label: str | None) -> None:
    datamodule = ClassificationDataModule(path, label=label)
    datamodule.create_record()
    next(iter(datamodule.train_dataloader()))


def load_and_hash_arrays(path: Path) -> None:
    with np.load(path) as arrays:
        for array in arrays.values():
            hashlib.sha256(array.data).digest()


def time_call(function: Callable[..., object], *arguments: object) -> float:
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def print_loading_time(path: Path, label: str | None, baseline: Callable[[Path], object]) -> None:
    baseline_samples, loading_samples = [], []
    for _ in range(_ROUND_COUNT):
        baseline_samples.append(time_call(baseline, path))
        loading_samples.append(time_call(load_first_batch, path, label))
    loading_seconds = statistics.median(loading_samples)
    ratio = loading_seconds / statistics.median(baseline_samples)
    print(f"{path.name}: {loading_seconds * 1e3:.0f} ms, {ratio:.2f}x {baseline.__name__}")


def main(path: Path, label: str | None = None, repeat_count: str | None = None) -> None:
    print_loading_time(path, label, load_and_hash_arrays if path.suffix == ".npz" else pd.read_csv)
    if repeat_count:
        frame = pd.concat([pd.read_csv(path)] * int(repeat_count))
        column = frame.select_dtypes("number").columns[-1]
        frame[column] += np.random.RandomState(0).randint(1000, size=len(frame))
        with tempfile.TemporaryDirectory() as directory:
            repeated_path = Path(directory, f"{repeat_count} x {path.name}")
            frame.to_csv(repeated_path, index=False)
            print_loading_time(repeated_path, label, pd.read_csv)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
