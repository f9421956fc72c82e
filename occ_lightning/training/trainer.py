"""Trainer construction, shared by the command line and the Python API."""

import logging
import random
import signal
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException

from occ_lightning.data import derive_seed, get_run_seed
from occ_lightning.models.checkpoint import SECTION
from occ_lightning.training.callbacks import FitProgressBar, SafeCheckpointIO
from occ_lightning.training.run_directory import DEFAULT_ROOT

TRAINER_DEFAULTS: dict[str, Any] = {
    "default_root_dir": DEFAULT_ROOT,
    "devices": 1,  # More devices multiply the effective batch size, so they are opt-in.
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}

_LIGHTNING_LOGGERS = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.pytorch.accelerators",
    "lightning.fabric.utilities",
)
_IRRELEVANT_WARNINGS = (
    ".*does not have many workers",  # Workers would slow down loading from in-memory tensors.
    ".*smaller than the logging interval",  # Metrics are logged per epoch.
    "Experiment logs directory .* is not empty",  # The new run directory holds config.yaml.
    "Found .* in eval mode",  # Only frozen modules stay in evaluation mode.
    ".*will be overridden by",  # LightningCLI's `optimizer` replaces `configure_optimizers`.
    r".*isinstance\(treespec, LeafSpec\)",  # Lightning uses a deprecated torch API.
)


class SeedEachEpoch(Callback):
    """Reseeds the global RNGs at each epoch, so that a resumed fit is bitwise reproducible.

    A mid-epoch checkpoint also stores the RNG states of rank 0.
    """

    _resumed_states: dict[str, Any] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_epoch_start(trainer, pl_module)  # A mid-epoch resume skips this hook.
        if (states := self._resumed_states) and trainer.is_global_zero:
            random.setstate(states["python"])
            np.random.set_state(states["numpy"])
            torch.set_rng_state(states["cpu"])
            if "cuda" in states and pl_module.device.type == "cuda":
                torch.cuda.set_rng_state(states["cuda"], pl_module.device)
        self._resumed_states = None

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed = derive_seed(get_run_seed(), trainer.current_epoch, trainer.global_rank)
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != "fit" or trainer.is_last_batch:
            return
        name, key, *generator_state = np.random.get_state()
        states = {
            "python": random.getstate(),
            "numpy": (name, np.asarray(key).tolist(), *generator_state),
            "cpu": torch.get_rng_state(),
        }
        if pl_module.device.type == "cuda":
            states["cuda"] = torch.cuda.get_rng_state(pl_module.device)
        checkpoint.setdefault(SECTION, {})["rng_states"] = states

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._resumed_states = checkpoint[SECTION].get("rng_states")


def build_trainer(options: dict[str, Any]) -> Trainer:
    """Create a Trainer, with a logger or a checkpoint callback only if set in `options`."""
    options = {**TRAINER_DEFAULTS, **options}
    if options.get("logger") in (None, True):
        options["logger"] = False
    callbacks = [SeedEachEpoch(), *_flatten_items(options.get("callbacks"))]
    if options.get("enable_progress_bar", True) and not _has_instance(callbacks, ProgressBar):
        callbacks.append(FitProgressBar())
    options["enable_checkpointing"] = _has_instance(callbacks, Checkpoint)
    plugins = _flatten_items(options.get("plugins"))
    if not _has_instance(plugins, CheckpointIO):
        plugins.append(SafeCheckpointIO())
    return Trainer(**{**options, "callbacks": callbacks, "plugins": plugins})


@contextmanager
def suppress_lightning_messages() -> Iterator[None]:
    """Suppress Lightning's info logs and irrelevant warnings, and translate its exceptions.

    Configuration errors become `ValueError`, SIGINT becomes `KeyboardInterrupt`, and SIGTERM
    becomes a nonzero exit status.
    """
    levels = {logger: logger.level for logger in map(logging.getLogger, _LIGHTNING_LOGGERS)}
    sigint_handler = signal.getsignal(signal.SIGINT)
    try:
        for logger in levels:
            logger.setLevel(logging.WARNING)
        with warnings.catch_warnings():
            for message in _IRRELEVANT_WARNINGS:
                warnings.filterwarnings("ignore", message)
            yield
    except SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None  # Lightning would exit with status 0.
    except SystemExit as system_exit:
        if not isinstance(system_exit.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, sigint_handler)  # Lightning leaves SIGINT ignored.
        raise KeyboardInterrupt from None
    except MisconfigurationException as error:
        raise ValueError(" ".join(str(error).split())) from error
    except RuntimeError as error:
        if not str(error).startswith("Early stopping conditioned on"):  # An unknown `monitor`.
            raise
        raise ValueError(str(error)) from error
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def _flatten_items(value: Any) -> list[Any]:
    if value is None:
        return []
    return (
        [leaf for item in value for leaf in _flatten_items(item)]
        if isinstance(value, Sequence)
        else [value]
    )


def _has_instance(items: list[Any], cls: type) -> bool:
    return any(isinstance(item, cls) for item in items)
