"""Epoch selection, and validation scores that are free of selection bias.

The validation rows are split into two halves. Each half is scored at the epoch that the other
half selects, so no row is scored at an epoch that was selected with its label.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from occ_lightning.data import Batch
from occ_lightning.ops import Options, Total
from occ_lightning.study.run_result import IntArray
from occ_lightning.training.callbacks import MONITORS, create_sort_key

RowScores = dict[str, list[Any]]
_MONITOR_TOTALS = {"error": Total.ERRORS, "ce": Total.CE, "mse": Total.MSE}
_EVALUATE_OPTIONS = Options(loss="ce", totals=True)  # a fused head requires a loss


def assign_halves(groups: IntArray) -> Tensor:
    """Return each row's half, 0 or 1. It depends only on `groups`, and never splits a group."""
    group_ids, group_indices = np.unique(groups, return_inverse=True)
    return torch.from_numpy(np.random.default_rng(0).permutation(len(group_ids))[group_indices] % 2)


@dataclass
class SelectedEpoch:
    """The validation pass with the lowest `sort_key`, and the model's state in that pass."""

    sort_key: tuple[float, ...]
    validation_index: int
    state_dict: dict[str, Any]
    temperature: float


class EpochRecorder(Callback):
    """Records the validation curve, and the epoch that each monitor selects."""

    def __init__(self) -> None:
        self.curve: list[dict[str, float]] = []
        self.selected_epochs: dict[str, SelectedEpoch] = {}

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Copy the state in this hook: `WeightAveraging` has loaded the averaged weights, and
        # restores the training weights before `on_validation_end`.
        self._validated_state = copy.deepcopy(pl_module.state_dict())

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not is_fit_validation(trainer):
            return
        metrics = {f"val_{x}": float(trainer.callback_metrics[f"val_{x}"]) for x in MONITORS}
        epoch_fraction = (trainer.fit_loop.batch_idx + 1) / trainer.num_training_batches
        self.curve.append({"epoch": trainer.current_epoch + epoch_fraction} | metrics)
        for monitor in MONITORS:
            sort_key = create_sort_key(metrics[f"val_{monitor}"], metrics["val_ce"])
            best_epoch = self.selected_epochs.get(monitor)
            if best_epoch is None or sort_key < best_epoch.sort_key:
                self.selected_epochs[monitor] = SelectedEpoch(
                    sort_key, len(self.curve) - 1, self._validated_state, pl_module.temperature
                )


class CrossFitSelector(EpochRecorder):
    """Also selects an epoch on each half of the validation rows, by `monitor` and then "ce".

    It reuses the validation step's features and classes, so only the head is evaluated again.
    It draws no random numbers and modifies neither the weights nor the modules' modes.
    """

    def __init__(self, halves: Tensor, monitor: str) -> None:
        super().__init__()
        self.halves, self.monitor = halves, monitor
        self.epochs_by_half: dict[int, SelectedEpoch] = {}

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._totals = torch.zeros(2, len(Total), dtype=torch.float64)
        self._row_offset = 0

    def on_validation_batch_start(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        self._features: list[Tensor] = []
        self._hook = pl_module.neck.register_forward_hook(
            lambda _module, _inputs, features: self._features.append(features)
        )

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Batch, *_: Any
    ) -> None:
        self._hook.remove()
        if not is_fit_validation(trainer):
            return
        targets = batch[1]
        halves = self.halves[self._row_offset :][: len(targets)].to(targets.device)
        self._row_offset += len(targets)
        for half in halves.unique().tolist():
            mask = halves == half
            with trainer.precision_plugin.forward_context():
                totals = pl_module.head.evaluate(
                    self._features[0][mask], targets[mask], None, _EVALUATE_OPTIONS
                ).totals
            # Count the errors of the model's own decoder.
            totals[Total.ERRORS] = (outputs != targets)[mask].sum()
            self._totals[half] += totals.cpu()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        super().on_validation_end(trainer, pl_module)
        if not is_fit_validation(trainer):
            return
        for half, totals in enumerate(self._totals.tolist()):
            sort_key = create_sort_key(totals[_MONITOR_TOTALS[self.monitor]], totals[Total.CE])
            # With a single group, half 1 is empty, so `sort_key` always ties and the last epoch is
            # selected.
            if half not in self.epochs_by_half or sort_key <= self.epochs_by_half[half].sort_key:
                self.epochs_by_half[half] = SelectedEpoch(
                    sort_key, len(self.curve) - 1, self._validated_state, pl_module.temperature
                )


def is_fit_validation(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking


def merge_halves(halves: Tensor, scores_by_selecting_half: Mapping[int, RowScores]) -> RowScores:
    """Take each row's scores from the epoch that the other half selected."""
    return {
        name: [
            scores_by_selecting_half[1 - half][name][row]
            for row, half in enumerate(halves.tolist())
        ]
        for name in scores_by_selecting_half[0]
    }
