"""Loads and evaluates a trained model, as `occ validate` and `occ test` do."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import Trainer

from occ_lightning.data import ClassificationDataModule
from occ_lightning.files import AnyPath, parse_path
from occ_lightning.models import CodeClassifier
from occ_lightning.training.run_directory import find_checkpoint
from occ_lightning.training.trainer import build_trainer, suppress_lightning_messages

PathLike = str | os.PathLike[str] | AnyPath


def load(
    ckpt_path: PathLike,
    model_options: Mapping[str, Any] | None = None,
    data_options: Mapping[str, Any] | None = None,
    model_class: type[CodeClassifier] = CodeClassifier,
) -> tuple[CodeClassifier, ClassificationDataModule]:
    """Load a checkpoint's model, and rebuild the data that it was trained on.

    Args:
        ckpt_path: A checkpoint, or a run directory for its best.ckpt.
        model_options: Arguments of the model that replace the saved ones.
        data_options: Arguments of the data module that replace the saved ones, such as
            a `source` that has moved.
        model_class: The model's class, if it is a subclass of CodeClassifier.

    Returns:
        The model, in evaluation mode, and the data module.

    Example:
        >>> from occ_lightning import ClassificationDataModule, CodeClassifier, training
        >>> model, data = CodeClassifier("binary"), ClassificationDataModule(val_size=100)
        >>> run = training.fit(model, data, max_steps=1, test=False, enable_progress_bar=False)
        >>> model, data = training.load(run.folder)
        >>> len(data.val_rows)
        100
    """
    path, _ = find_checkpoint(parse_path(ckpt_path), Path())
    model = model_class.load_from_checkpoint(path, **(model_options or {}))
    data = ClassificationDataModule.from_record(
        model.spec, model.data_record, **(data_options or {})
    )
    return model, data


def evaluate(
    model: CodeClassifier,
    data: ClassificationDataModule,
    stage: Literal["validate", "test"] = "test",
    **trainer_options: Any,
) -> dict[str, float]:
    """Validate or test a trained model, without writing any file.

    Args:
        model: The trained model.
        data: Its data, or a data module with a `test_source`.
        stage: "validate" or "test".
        trainer_options: Any of the Trainer's arguments.

    Returns:
        The val_* or test_* metrics, by name.

    Example:
        >>> from occ_lightning import ClassificationDataModule, CodeClassifier, training
        >>> model, data = CodeClassifier("binary"), ClassificationDataModule(val_size=100)
        >>> run = training.fit(model, data, max_steps=1, test=False, enable_progress_bar=False)
        >>> 0 <= training.evaluate(model, data, "validate")["val_accuracy"] <= 1
        True
    """
    with suppress_lightning_messages():
        return run_evaluation(build_trainer(trainer_options), stage, model, data)


def run_evaluation(
    trainer: Trainer, stage: str, model: CodeClassifier, data: ClassificationDataModule
) -> dict[str, float]:
    model.require_trained(allow_unrounded=True)
    results = getattr(trainer, stage)(model, datamodule=data, verbose=False)
    return dict(results[0]) if results else {}
