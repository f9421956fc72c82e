"""The checkpoint and progress bar callbacks of a fit, and its atomic checkpoint plugin."""

import io
import math
import shutil
import uuid
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from lightning.pytorch import LightningModule, Trainer, callbacks
from lightning.pytorch.plugins.io import TorchCheckpointIO
from tqdm.auto import tqdm

from occ_lightning.data import DataSpec
from occ_lightning.files import AnyPath, parse_path, write_atomically
from occ_lightning.models.checkpoint import SECTION, Checkpoint, read_checkpoint, read_tensor_file
from occ_lightning.training.run_directory import (
    BEST_FILENAME,
    LAST_FILENAME,
    UNROUNDED_FILENAME,
    create_run_directory,
)

Monitor = Literal["error", "ce", "mse"]
MONITORS = get_args(Monitor)


def get_default_monitor(spec: DataSpec) -> str:
    """Return "ce" for tables and pretrained backbones (it detects overfitting), else "error"."""
    return "ce" if spec.is_tabular or spec.for_pretrained else "error"


def create_sort_key(*scores: float) -> tuple[float, ...]:
    """Return a sort key in which NaN compares as the highest value."""
    return tuple(math.inf if math.isnan(value) else value for value in scores)


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints atomically, and verifies them on reading.

    Lightning writes through the system's temporary directory, which is not atomic if that is on
    another file system.
    """

    def save_checkpoint(
        self, checkpoint: Checkpoint, path: str | AnyPath, storage_options: Any = None
    ) -> None:
        content = io.BytesIO()
        torch.save(checkpoint, content)  # `torch.save` to a file would mask ENOSPC
        (path := parse_path(path)).parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as file:
            file.write(content.getbuffer())

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> Checkpoint:
        return read_tensor_file(path)  # also reads the bare weights from spawned processes


class FitProgressBar(callbacks.ProgressBar):
    """Shows the remaining time of the whole fit, whereas Lightning's bars cover one epoch."""

    _enabled = True
    _bar: tqdm[Any] | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._enabled:
            self._bar = tqdm(
                total=trainer.estimated_stepping_batches,
                initial=trainer.global_step,
                unit="step",
                mininterval=1,
                smoothing=0,
            )

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            self._bar.set_description(f"Epoch {trainer.current_epoch + 1}", refresh=False)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._bar.update(trainer.global_step - self._bar.n)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            accuracy = float(trainer.callback_metrics["val_accuracy"])
            self._bar.set_postfix_str(f"val_accuracy={accuracy:.2%}", refresh=False)

    def on_train_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    on_exception = on_train_end


class BestAndLastCheckpoint(callbacks.Checkpoint):
    """Saves the last finished epoch and the best epoch by `monitor`, breaking ties by `val_ce`.

    Args:
        run_state: Plain values that a resume needs, stored in every checkpoint.
        resumed_path: The checkpoint that the fit starts from.
        writes_metrics: Whether metrics.csv is also written to the run directory.
    """

    def __init__(
        self, run_state: dict[str, Any], resumed_path: AnyPath | None, writes_metrics: bool
    ) -> None:
        self.writes_metrics = writes_metrics
        self.run_state, self.resumed_path = {"id": uuid.uuid4().hex, **run_state}, resumed_path
        self.set_directory(Path())  # placeholder until the fit starts
        self._best_scores: dict[str, float] = {}
        self._scores_by_step: dict[int, dict[str, float]] = {}  # the last validation only
        self._defers_rounding = False

    def set_directory(self, directory: AnyPath) -> None:
        self.directory = directory
        # A Trainer reads these attributes for ckpt_path="best" and "last".
        self.best_model_path, self.last_model_path = (
            str(directory / BEST_FILENAME),
            str(directory / LAST_FILENAME),
        )

    def copy_resumed_checkpoints(self) -> None:
        """Copy `resumed_path`, and its run's best checkpoint if found in the same directory."""
        if (resumed := self.resumed_path) is None:
            return
        candidates = resumed.parent / UNROUNDED_FILENAME, resumed.parent / BEST_FILENAME, resumed
        for best_path in (path for path in candidates if path.is_file()):
            run = read_checkpoint(best_path)[SECTION].get("run", {})
            if run.get("id") == self.run_state["id"]:
                break
        self._best_scores = run.get("scores", {})
        for source, name in ((best_path, BEST_FILENAME), (resumed, LAST_FILENAME)):
            with source.open("rb") as original, write_atomically(self.directory / name) as copy:
                shutil.copyfileobj(original, copy)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.directory == Path() and stage == "fit" and trainer.is_global_zero:
            self.directory = create_run_directory(parse_path(trainer.default_root_dir))
        directory, self._best_scores = trainer.strategy.broadcast(
            (self.directory, self._best_scores)
        )
        self.set_directory(directory)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        components = [
            *trainer.optimizers,
            *(config.scheduler for config in trainer.lr_scheduler_configs),
        ]
        names = [type(component).__name__ for component in components]
        if (saved := self.run_state.setdefault("optimizer", names)) != names:
            raise ValueError(
                f"the checkpoint was trained with {' and '.join(saved)}; to resume, pass the same "
                "`optimizer` and `lr_scheduler`, as the run's config.yaml does"
            )

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch + 1 == trainer.max_epochs and trainer.check_val_every_n_epoch:
            trainer.check_val_every_n_epoch = 1  # always validate the final epoch

    on_train_start = on_train_epoch_start  # a mid-epoch resume skips `on_train_epoch_start`

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # makes Lightning validate the final weights

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return
        scores = {x: float(trainer.callback_metrics.get(f"val_{x}", math.inf)) for x in MONITORS}
        self._scores_by_step = {trainer.global_step: scores}
        if not trainer.is_last_batch:
            self._save_if_best(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Write best.ckpt first: after a crash between the writes, a resume repeats this epoch.
        self._save_if_best(trainer)
        is_final = trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs
        self._save_checkpoint(trainer, self.last_model_path, defers_rounding=not is_final)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        section = checkpoint.setdefault(SECTION, {})
        section["run"] = {
            **self.run_state,
            "scores": self._scores_by_step.get(trainer.global_step, {}),
        }
        section["defers_rounding"] = self._defers_rounding

    def _save_if_best(self, trainer: Trainer) -> None:
        scores = self._scores_by_step.get(trainer.global_step, {})  # {} for unvalidated weights
        new_key, best_key = (
            create_sort_key(x.get(self.run_state["monitor"], math.inf), x.get("ce", math.inf))
            for x in (scores, self._best_scores)
        )
        if new_key < best_key or not self._best_scores:
            self._best_scores = scores
            self._save_checkpoint(trainer, self.best_model_path, defers_rounding=True)

    def _save_checkpoint(self, trainer: Trainer, path: str, defers_rounding: bool) -> None:
        """Save to `path`. `defers_rounding` skips rounding for a file that will be overwritten."""
        self._defers_rounding = defers_rounding
        try:
            trainer.save_checkpoint(path, weights_only=False)
        finally:
            self._defers_rounding = False
