"""Fits a model in a run directory, as `occ fit` does."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger

from occ_lightning.config import require_same_config
from occ_lightning.data import ClassificationDataModule, get_run_seed
from occ_lightning.files import AnyPath, add_path_to_errors, parse_path
from occ_lightning.models import CodeClassifier
from occ_lightning.models.checkpoint import SECTION, Checkpoint, prepare_resume, read_checkpoint
from occ_lightning.models.rounding import CodewordRounding, round_codewords
from occ_lightning.training.callbacks import (
    MONITORS,
    BestAndLastCheckpoint,
    Monitor,
    get_default_monitor,
)
from occ_lightning.training.evaluation import PathLike, run_evaluation
from occ_lightning.training.options import get_resumable_options, merge_options, resolve_options
from occ_lightning.training.run_directory import UNROUNDED_FILENAME, create_run_directory
from occ_lightning.training.trainer import build_trainer, suppress_lightning_messages
from occ_lightning.validation import apply_optional, validate_choice

_CHANGEABLE_ON_RESUME = ("source", "val_source", "test_source", "data_dir", "stream", "num_workers")


class DivergedError(ValueError):
    """A fit's weights or its validation loss are not finite."""


@dataclass(frozen=True)
class Run:
    """A finished fit.

    Attributes:
        folder: The run directory, with best.ckpt, last.ckpt and metrics.csv.
        measures: val_error and val_ce of best.ckpt, and its test_* values if it was tested.
        seconds: The time spent training and validating.
        trainer: The Trainer that ran the fit.
        epoch: The epoch of best.ckpt, from 0.
        monitor: The validation metric that selected that epoch.
    """

    folder: AnyPath
    measures: dict[str, float]
    seconds: float
    trainer: Trainer
    epoch: int
    monitor: str


def fit(
    model: CodeClassifier,
    data: ClassificationDataModule,
    *,
    ckpt_path: PathLike | None = None,
    test: bool = True,
    monitor: Monitor | None = None,
    on_start: Callable[[Any], None] | None = None,
    **trainer_options: Any,
) -> Run:
    """Train `model` in a new run directory, then restore and test its best epoch.

    Call `lightning.seed_everything` before building the model, to choose the run's seed.

    Args:
        model: The model to train.
        data: The data to train and test on.
        ckpt_path: A checkpoint to resume from, with its seed and its Trainer options.
        test: Whether to test the best epoch, if there is test data.
        monitor: The validation metric that selects the best epoch: error, ce or mse. By default ce
            for a table or timm backbone, and otherwise error.
        on_start: Called with the run directory once that exists, on rank 0 only.
        trainer_options: Any of the Trainer's arguments. Without max_epochs or max_steps, the length
            follows from the number of training rows.

    Returns:
        The finished `Run`.

    Example:
        >>> from occ_lightning import ClassificationDataModule, CodeClassifier, training
        >>> model, data = CodeClassifier("binary"), ClassificationDataModule(val_size=100)
        >>> run = training.fit(model, data, max_steps=1, test=False, enable_progress_bar=False)
        >>> sorted(run.measures)
        ['val_ce', 'val_error']
    """
    with suppress_lightning_messages():
        trainer = create_fit_trainer(model, data, ckpt_path, monitor, trainer_options)
        return run_fit(trainer, model, data, test, on_start)


def create_fit_trainer(
    model: CodeClassifier,
    data: ClassificationDataModule,
    ckpt_path: PathLike | None,
    monitor: str | None,
    options: dict[str, Any],
) -> Trainer:
    """Prepare the data and the model, and create the Trainer for `run_fit`. No file is written."""
    if not isinstance(data, ClassificationDataModule):
        raise TypeError(
            f"data must be a ClassificationDataModule, not {type(data).__name__}; create one with "
            "from_datasets, or pass custom loaders to Trainer.fit"
        )
    if monitor is not None:
        monitor = validate_choice("monitor", monitor, MONITORS)
    if ckpt_path is None:
        model.prepare_fit(data)
        run_state: dict[str, Any] = {
            "seed": get_run_seed(),
            "monitor": monitor or get_default_monitor(data.spec),
        }
        options = resolve_options(options, data)
    else:
        checkpoint = read_checkpoint(ckpt_path)
        run_state = _restore_run(model, data, checkpoint, monitor)
        options = resolve_options(merge_options(run_state.get("trainer", {}), options), data)
        _require_unfinished(checkpoint, options)
    saver = BestAndLastCheckpoint(
        run_state | {"trainer": get_resumable_options(options)},
        resumed_path=apply_optional(parse_path, ckpt_path),
        writes_metrics=options.get("logger") in (None, True),
    )
    trainer = build_trainer(options)
    trainer.callbacks += [CodewordRounding(at_fit_end=False), saver]  # type: ignore[attr-defined]
    return trainer


def run_fit(
    trainer: Trainer,
    model: CodeClassifier,
    data: ClassificationDataModule,
    test: bool,
    on_start: Callable[[AnyPath], None] | None,
) -> Run:
    saver = next(x for x in trainer.checkpoint_callbacks if isinstance(x, BestAndLastCheckpoint))
    directory = parse_path(trainer.default_root_dir)
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        directory /= "fast_dev_run"  # so that "best" and "last" never resolve to its checkpoints
    if trainer.is_global_zero:
        saver.set_directory(directory := create_run_directory(directory))
        saver.copy_resumed_checkpoints()
        if on_start is not None:
            on_start(directory)
    if saver.writes_metrics:
        trainer.logger = CSVLogger(str(directory.parent), name="", version=directory.name)

    start_time = time.perf_counter()
    with add_path_to_errors(directory):  # a logger's disk-full OSError has no file path
        trainer.fit(model, datamodule=data, ckpt_path=apply_optional(str, saver.resumed_path))
    seconds = time.perf_counter() - start_time

    checkpoint, monitor = _load_best_epoch(trainer, model, saver), saver.run_state["monitor"]
    scores = checkpoint[SECTION].get("run", {}).get("scores", {})
    finite_scores = {name: score for name, score in scores.items() if math.isfinite(score)}
    has_overflowed = "error" in finite_scores and "ce" not in finite_scores
    if has_overflowed or not all(weights.isfinite().all() for weights in model.parameters()):
        raise DivergedError(
            f"training diverged in {saver.directory}: the weights or the validation loss are not "
            "finite; reduce `lr`"
        )
    measures = {f"val_{x}": scores[x] for x in ("error", "ce", monitor) if x in finite_scores}
    if round_codewords(model, data):
        checkpoint[SECTION]["keeps_real_codewords"] = True
        trainer.strategy.save_checkpoint(checkpoint, str(saver.directory / UNROUNDED_FILENAME))
        rounded_measures = run_evaluation(trainer, "validate", model, data)
        measures = {name: rounded_measures[name] for name in measures}
        trainer.save_checkpoint(saver.best_model_path, weights_only=True)
    if test and data.test_rows is not None:
        measures |= run_evaluation(trainer, "test", model, data)
    return Run(saver.directory, measures, seconds, trainer, checkpoint["epoch"], monitor)


def _load_best_epoch(
    trainer: Trainer, model: CodeClassifier, saver: BestAndLastCheckpoint
) -> Checkpoint:
    if trainer.is_global_zero and not parse_path(saver.best_model_path).is_file():
        raise ValueError(
            f"the fit stopped before its first step, with `max_epochs` {trainer.max_epochs} and "
            f"`max_steps` {trainer.max_steps}; check the Trainer's limits"
        )
    # Rank 0 broadcasts `checkpoint`, since other ranks may not share its file system.
    checkpoint = read_checkpoint(saver.best_model_path) if trainer.is_global_zero else {}
    checkpoint = trainer.strategy.broadcast(checkpoint)
    prepare_resume(checkpoint)  # `checkpoint` may have rounded codewords after a resume
    model.load_weights(checkpoint)
    model.eval()
    return checkpoint


def _restore_run(
    model: CodeClassifier,
    data: ClassificationDataModule,
    checkpoint: Checkpoint,
    monitor: str | None,
) -> dict[str, Any]:
    if "optimizer_states" not in checkpoint:
        raise ValueError("`ckpt_path` contains weights only, so its run cannot be resumed")
    prepare_resume(checkpoint)
    model.load_weights(checkpoint)
    model.require_same_hparams(checkpoint)
    run_state: dict[str, Any] = {"seed": get_run_seed(), "monitor": "error"}
    run_state |= checkpoint[SECTION].get("run", {})
    saved_config = model.data_record.config if model.data_record else data.config
    config = replace(data.config, batch_size=data.config.batch_size or saved_config.batch_size)
    require_same_config(
        asdict(config) | {"monitor": monitor or run_state["monitor"]},
        asdict(saved_config) | {"monitor": run_state["monitor"]},
        ignore=_CHANGEABLE_ON_RESUME,
    )
    model.restore_splits(data, "resume")
    seed_everything(run_state["seed"], workers=True, verbose=False)
    return run_state


def _require_unfinished(checkpoint: Checkpoint, options: Mapping[str, Any]) -> None:
    epoch_count = checkpoint["loops"]["fit_loop"]["epoch_progress"]["total"]["processed"]
    step_count = checkpoint["global_step"]
    if 0 < options["max_epochs"] <= epoch_count or 0 < options["max_steps"] <= step_count:
        raise ValueError(
            f"the run has finished its {epoch_count} epochs and {step_count} steps; "
            "to continue it, pass a higher `max_epochs` or `max_steps`"
        )
