"""Training one run of a study. A `Trial` is self-contained, so it can run on another machine."""

import copy
import math
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from occ_lightning import functional, training
from occ_lightning.data import (
    MAX_ORDINAL_CLASSES,
    Batch,
    ClassificationDataModule,
    EncodedDataset,
    create_evaluation_loader,
)
from occ_lightning.models import CodeClassifier
from occ_lightning.models.rounding import round_codewords
from occ_lightning.study.execution.cross_fitting import (
    CrossFitSelector,
    EpochRecorder,
    RowScores,
    SelectedEpoch,
    assign_halves,
    merge_halves,
)
from occ_lightning.study.run_result import CROSS_FITTED, RunResult
from occ_lightning.training.fitting import DivergedError
from occ_lightning.training.trainer import build_trainer, suppress_lightning_messages

_DEVICE_OPTIONS = ("accelerator", "devices", "precision")
_STORED_DECIMALS = 6


@dataclass(frozen=True)
class Trial:
    """The arguments of one run. `key` is the stem of its result file."""

    key: str
    seed: int
    fold: int
    monitor: Any
    evaluates_test: bool
    is_cross_fitted: bool
    model_options: Mapping[str, Any]
    trainer_options: Mapping[str, Any]


def train_and_score_trial(
    trial: Trial, data: ClassificationDataModule, gpu_index: int | None
) -> RunResult:
    # Deep copies prevent a backbone or a callback from carrying state between runs.
    model = CodeClassifier(**copy.deepcopy(trial.model_options))
    options = copy.deepcopy(dict(trial.trainer_options))
    recorder = EpochRecorder()
    if trial.is_cross_fitted:
        recorder = CrossFitSelector(assign_halves(data.splits.get_row_groups("val")), trial.monitor)
    options["callbacks"] = [*options.get("callbacks", ()), recorder]
    options |= {"logger": False, "enable_progress_bar": False}
    options |= {} if gpu_index is None else {"devices": [gpu_index]}
    with tempfile.TemporaryDirectory() as root:
        run = training.fit(
            model, data, test=False, monitor=trial.monitor, default_root_dir=root, **options
        )
        if not recorder.curve:
            raise ValueError(
                "The fit ended without a validation; check `trainer.check_val_every_n_epoch`, "
                "`trainer.val_check_interval` and `trainer.max_steps`"
            )
        if not all(math.isfinite(entry["val_ce"]) for entry in recorder.curve):
            raise DivergedError  # `training.fit` does not detect divergence after the best epoch
        best_index = recorder.selected_epochs[trial.monitor].validation_index
        measures = {"epoch": recorder.curve[best_index]["epoch"]}
        result = RunResult("ok", "", run.seconds, measures=measures, curve=recorder.curve)
        val_scores = {best_index: _score_rows(model, data.val_rows, options)}
        _add_scores(result, "val", val_scores[best_index])
        if trial.evaluates_test:
            test_rows = data.require_test_rows()
            test_scores = {best_index: _score_rows(model, test_rows, options)}
            _add_scores(result, "test", test_scores[best_index])
            for monitor, epoch in recorder.selected_epochs.items():
                scores = _score_epoch(model, epoch, data, "test", options, test_scores)
                if epoch.validation_index != best_index:
                    _add_scores(result, f"test_by_{monitor}", scores)
                errors = np.not_equal(scores["classes"], test_rows.targets.numpy())
                result.picked_errors[monitor] = float(errors.mean())
        if isinstance(recorder, CrossFitSelector):
            scores_by_half = {
                half: _score_epoch(model, epoch, data, "val", options, val_scores)
                for half, epoch in recorder.epochs_by_half.items()
            }
            result.row_values[CROSS_FITTED] = merge_halves(recorder.halves, scores_by_half)
    return result


def _add_scores(result: RunResult, split: str, scores: RowScores) -> None:
    result.predictions[split] = scores["classes"]
    result.row_values[split] = {name: x for name, x in scores.items() if name != "classes"}


def _score_epoch(
    model: CodeClassifier,
    epoch: SelectedEpoch,
    data: ClassificationDataModule,
    split: str,
    trainer_options: Mapping[str, Any],
    score_cache: dict[int, RowScores],
) -> RowScores:
    """Score `split` at `epoch`, overwriting the weights of `model` on a cache miss.

    `score_cache` is keyed by validation index.
    """
    if epoch.validation_index not in score_cache:
        model.load_state_dict(epoch.state_dict)
        model.temperature = epoch.temperature
        round_codewords(model, data)
        rows = getattr(data, f"{split}_rows")
        score_cache[epoch.validation_index] = _score_rows(model, rows, trainer_options)
    return score_cache[epoch.validation_index]


def _score_rows(
    model: CodeClassifier, rows: EncodedDataset, trainer_options: Mapping[str, Any]
) -> RowScores:
    """Return the per-row lists "classes", "ce", "mse" and, with few classes, "median"."""
    options = {name: x for name, x in trainer_options.items() if name in _DEVICE_OPTIONS}
    with suppress_lightning_messages():
        trainer = build_trainer(options | {"enable_progress_bar": False})
        batches: Any = trainer.predict(_RowScorer(model), create_evaluation_loader(rows))
    columns = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    return {
        name: (x.double().round(decimals=_STORED_DECIMALS) if x.is_floating_point() else x).tolist()
        for name, x in columns.items()
    }


class _RowScorer(LightningModule):
    def __init__(self, model: CodeClassifier) -> None:
        super().__init__()
        self.model = model

    def predict_step(self, batch: Batch) -> dict[str, Tensor]:
        (inputs, targets), head = batch, self.model.head
        logits = head.logits(self.model(inputs))
        scores = {"classes": head.decode(logits)}
        for name, loss in ("ce", functional.cross_entropy), ("mse", functional.mse):
            scaled_logits = logits / head.temperature
            scores[name] = loss(scaled_logits, targets, codebook=head.codebook, reduction="none")
        # Store "median" even for unordered classes, since a reopened study may specify a class
        # order.
        if head.codebook.num_classes <= MAX_ORDINAL_CLASSES:
            scores["median"] = head.decode(logits, "median")
        return scores
