"""End-to-end and per-step timing of `occ fit` against plain PyTorch."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback

from occ_lightning import training
from occ_lightning.bench import plain_mnist, suite
from occ_lightning.data import ClassificationDataModule
from occ_lightning.data.preprocessing.augmentation import apply_random_warp
from occ_lightning.models import CodeClassifier


def measure_fit(config_path: Path, source: str) -> dict[str, Any]:
    """Time `occ fit` and `plain_mnist` as subprocesses on `source`, and return the report."""
    datamodule = ClassificationDataModule(source)
    source = str(datamodule.config.source)
    datamodule.require_test_rows()  # Download the data now, so that neither timing includes it.
    with tempfile.TemporaryDirectory() as root_directory:
        seconds, output = _time_subprocess(
            "occ_lightning",
            "fit",
            f"--config={config_path}",
            f"--data.source={source}",
            f"--trainer.default_root_dir={root_directory}",
            "--trainer.accelerator=cpu",
        )
    accuracy = float(re.findall(r"test_accuracy +(\S+)", output)[0])
    fit_result = {"seconds": seconds, "accuracy": accuracy}

    seconds, output = _time_subprocess(plain_mnist.__name__, source)
    accuracies = json.loads(output)
    baseline_result = {"seconds": seconds, "accuracy": accuracies[-1], "epochs": len(accuracies)}
    return {
        "machine": suite.describe_machine(torch.device("cpu")),
        "process": {"occ fit": fit_result, "plain PyTorch": baseline_result},
        "step_seconds": time_steps(ClassificationDataModule()),
    }


def format_report(report: dict[str, Any]) -> list[str]:
    """Format the result of `measure_fit` as lines of text."""
    fit_result, baseline_result = report["process"].values()
    step_seconds, baseline_step_seconds = report["step_seconds"].values()
    process_ratio = baseline_result["seconds"] / fit_result["seconds"]
    step_ratio = step_seconds / baseline_step_seconds
    return [
        f"occ fit: {fit_result['accuracy']:.2%} in {fit_result['seconds']:.1f} s, end to end",
        f"plain PyTorch: {baseline_result['accuracy']:.2%} in {baseline_result['seconds']:.1f} s "
        f"and {baseline_result['epochs']} epochs, which is {process_ratio:.1f}x as long",
        f"occ fit step: {step_seconds * 1e3:.1f} ms, {step_ratio:.2f}x that of a plain loop",
    ]


def time_steps(datamodule: ClassificationDataModule, epoch_count: int = 8) -> dict[str, float]:
    """Return the median seconds per step of `training.fit` and of a plain loop."""
    timer = _InterleavedStepTimer(datamodule)
    with tempfile.TemporaryDirectory() as root_directory:
        training.fit(
            CodeClassifier(),
            datamodule,
            test=False,
            max_epochs=epoch_count,
            callbacks=[timer],
            default_root_dir=root_directory,
            accelerator="cpu",
        )
    return {name: statistics.median(samples) for name, samples in timer.step_seconds.items()}


def _time_subprocess(module_name: str, *arguments: str) -> tuple[float, str]:
    """Run `python -m module_name`, and return its wall time in seconds and its stdout."""
    command = [sys.executable, "-m", module_name, *arguments]
    start_time = time.perf_counter()
    process = subprocess.run(command, text=True, capture_output=True)
    if process.returncode != 0:
        last_line = process.stderr.strip().splitlines()[-1]
        raise ValueError(f"{module_name} failed with exit status {process.returncode}: {last_line}")
    return time.perf_counter() - start_time, process.stdout


class _InterleavedStepTimer(Callback):
    """Times each training epoch, then the same number of plain PyTorch steps as a baseline."""

    def __init__(self, datamodule: ClassificationDataModule) -> None:
        model = CodeClassifier()
        model.build(datamodule.spec)
        self._network = torch.nn.Sequential(model.backbone, model.neck, model.head)
        self._optimizer = torch.optim.AdamW(self._network.parameters(), fused=True)
        self._datamodule = datamodule
        row_indices = torch.randperm(len(datamodule.train_rows))
        self._batch_indices = row_indices.split(datamodule.batch_size)
        self.step_seconds: dict[str, list[float]] = {"occ fit": [], "bare loop": []}

    def on_train_epoch_start(self, *_: Any) -> None:
        self._epoch_start_time = time.perf_counter()

    def on_validation_start(self, trainer: Any, *_: Any) -> None:
        step_count = trainer.num_training_batches
        epoch_end_time = time.perf_counter()
        with torch.enable_grad():
            for indices in self._batch_indices[:step_count]:
                self._run_plain_step(*self._datamodule.train_rows[indices])
        self.step_seconds["occ fit"].append((epoch_end_time - self._epoch_start_time) / step_count)
        self.step_seconds["bare loop"].append((time.perf_counter() - epoch_end_time) / step_count)

    def _run_plain_step(self, images: torch.Tensor, targets: torch.Tensor) -> None:
        images = apply_random_warp(images, self._datamodule.distortion, torch.default_generator)
        outputs = self._network(images.to(memory_format=torch.channels_last))
        F.cross_entropy(outputs, targets).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
