"""Validation and defaults of a fit's Trainer options, and the subset that a resume restores."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from occ_lightning.data import ClassificationDataModule
from occ_lightning.models.optimization import get_default_epoch_count
from occ_lightning.validation import validate_integer

# Trainer options that affect the weights. Checkpoints store them, and a resume restores them.
_RESUMABLE_OPTIONS = (
    "max_epochs",
    "max_steps",
    "precision",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "limit_train_batches",
    "limit_val_batches",
    "check_val_every_n_epoch",
    "val_check_interval",
    "devices",
    "num_nodes",
    "sync_batchnorm",
)
_DURATION_OPTIONS = ("max_epochs", "max_steps")


def resolve_options(options: Mapping[str, Any], data: ClassificationDataModule) -> dict[str, Any]:
    """Validate `options`, and return them with both `max_epochs` and `max_steps` set.

    If `options` sets neither, `max_epochs` is derived from the size of `data`.
    """
    if options.get("enable_checkpointing") is False:
        raise ValueError("`enable_checkpointing` cannot be False: a fit must save best.ckpt")
    for name in "barebones", "overfit_batches":
        if value := options.get(name):
            raise ValueError(
                f"`{name}` is {value!r}, which is not supported because selecting best.ckpt "
                "requires validation metrics; for a short run, set `max_steps`"
            )
    validate_integer("accumulate_grad_batches", options.get("accumulate_grad_batches", 1), 1)

    max_epochs, max_steps = options.get("max_epochs"), options.get("max_steps")
    max_steps = -1 if max_steps in (None, -1) else validate_integer("max_steps", max_steps, 1)
    if max_steps != -1 and max_epochs in (None, -1):
        max_epochs = -1
    elif max_epochs is None:
        max_epochs = get_default_epoch_count(len(data.train_rows), data.spec)
    else:
        max_epochs = validate_integer("max_epochs", max_epochs, 1)
    return {**options, "max_epochs": max_epochs, "max_steps": max_steps}


def merge_options(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `overrides` to a checkpoint's `saved` options.

    Overriding either `max_epochs` or `max_steps` discards the saved values of both.
    """
    options = get_resumable_options(saved)
    if any(overrides.get(name) is not None for name in _DURATION_OPTIONS):
        options = {name: value for name, value in options.items() if name not in _DURATION_OPTIONS}
    return {**options, **overrides}


def get_resumable_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `options` that a resume restores, as built-in scalars."""
    values = {name: options.get(name) for name in _RESUMABLE_OPTIONS}
    return {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in values.items()
        if type(value) in (bool, int, float, str) or isinstance(value, np.number)
    }
