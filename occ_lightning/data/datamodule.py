"""The LightningDataModule, which holds a dataset's splits and creates their loaders."""

import copy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self, cast

from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Sampler, Subset

from occ_lightning.config import accept_options_of
from occ_lightning.data.config import DataConfig
from occ_lightning.data.dataset import Batch, EncodedDataset
from occ_lightning.data.loaders import (
    EVALUATION_BATCH_SIZE,
    EvaluationBatchSampler,
    ResumableLoader,
    TrainingBatchSampler,
    create_evaluation_loader,
    create_loader,
)
from occ_lightning.data.preprocessing.augmentation import apply_random_warp, get_default_distortion
from occ_lightning.data.readers import in_memory
from occ_lightning.data.readers.registry import IN_MEMORY_SOURCE, resolve_source
from occ_lightning.data.record import DataRecord
from occ_lightning.data.resolve import resolve_splits
from occ_lightning.data.seeds import create_seeded_generator, get_run_seed
from occ_lightning.data.spec import DataSpec
from occ_lightning.data.splitting.requirements import DataRequirements, TrainingHistory
from occ_lightning.data.splitting.splits import Splits
from occ_lightning.data.summary import summarize_splits
from occ_lightning.validation import apply_optional

_MIN_CLASSES_FOR_LARGE_BATCH = 5000


class ClassificationDataModule(LightningDataModule):
    """Training, validation and test data from a named dataset, a directory or a file.

    Example:
        >>> inputs, targets = next(iter(ClassificationDataModule(batch_size=4).train_dataloader()))
        >>> inputs.shape, targets.shape
        (torch.Size([4, 1, 28, 28]), torch.Size([4]))
    """

    @accept_options_of(DataConfig)
    def __init__(self, config: DataConfig) -> None:
        super().__init__()
        self.config = replace(
            config,
            source=resolve_source(config.source),
            val_source=apply_optional(resolve_source, config.val_source),
            test_source=apply_optional(resolve_source, config.test_source),
            data_dir=apply_optional(lambda path: resolve_source(Path(path)), config.data_dir),
        )
        self.splits = Splits(self.config)

    @classmethod
    def from_datasets(  # type: ignore[override]
        cls,
        train: Any,
        val: Any = None,
        test: Any = None,
        *,
        unaugmented: Any = None,
        **options: Any,
    ) -> Self:
        """Create a data module from in-memory data.

        Args:
            train: `(x, y)`, where x is an array, a tensor or a DataFrame; a DataFrame with a label
                column; or a Dataset of `(x, y)` pairs.
            val: Validation data in any of those forms. By default it is held out from `train`.
            test: Test data in any of those forms.
            unaugmented: The Dataset `train` without its random transforms, from which held-out
                rows are then read.
            options: The constructor's keyword arguments, such as `test_size` or `batch_size`.

        Returns:
            A data module. Nothing is read until its rows are needed.

        Example:
            >>> import torch
            >>> x, y = torch.randn(100, 3), ["cat", "dog"] * 50
            >>> print(ClassificationDataModule.from_datasets((x, y), test_size=0.2).spec)
            3 features, 2 classes (cat, dog)
        """
        datasets = {"train": train, "val": val, "test": test, "unaugmented": unaugmented}
        for name, dataset in datasets.items():
            if dataset is not None or name == "train":
                in_memory.validate_split_type(dataset, name)
        data = cls(IN_MEMORY_SOURCE, **options)
        data.splits = Splits(data.config, datasets)
        return data

    @classmethod
    def from_record(cls, spec: DataSpec, record: DataRecord | None, **overrides: Any) -> Self:
        """Rebuild the data that a model was trained on, from its `spec` and `data_record`."""
        if record is None:
            if not overrides.keys() & {"source", "test_source"}:
                raise ValueError(
                    "the checkpoint was trained on custom loaders, so it records no data; "
                    "pass `source` or `test_source`"
                )
            return cls(**overrides)
        data = cls(**(asdict(record.config) | overrides))
        data.prepare_splits(DataRequirements("load"), TrainingHistory(spec, record))
        return data

    def prepare_splits(
        self, requirements: DataRequirements, history: TrainingHistory | None = None
    ) -> None:
        """Select the splits for a model with this training `history`; None for a new model."""
        history = history or TrainingHistory()
        self.splits = resolve_splits(self.config, requirements, history, cached=self.splits)

    def with_splits(self, splits: Splits) -> Self:
        """Return a shallow copy that serves `splits`, such as one cross-validation fold."""
        data = copy.copy(self)
        data.splits = splits
        return data

    @property
    def spec(self) -> DataSpec:
        """The input shape, class names and preprocessor."""
        return self.splits.spec

    @property
    def train_rows(self) -> EncodedDataset:
        return self.splits.train

    @property
    def val_rows(self) -> EncodedDataset:
        return self.splits.val

    @property
    def test_rows(self) -> EncodedDataset | None:
        return self.splits.test

    @property
    def batch_size(self) -> int:
        if self.config.batch_size is not None:
            return self.config.batch_size
        if self.spec.for_pretrained:
            return 32
        class_count = len(self.spec.class_names)
        is_large = self.spec.has_many_classes and class_count >= _MIN_CLASSES_FOR_LARGE_BATCH
        return 256 if is_large else 128

    @batch_size.setter
    def batch_size(self, batch_size: int) -> None:
        """Clamp the Tuner's `batch_size` to at least 2, the minimum for training batch norm."""
        self.config = replace(self.config, batch_size=max(batch_size, 2))

    @property
    def distortion(self) -> float:
        distortion = self.config.distortion
        return get_default_distortion(self.spec) if distortion is None else distortion

    def describe(self) -> str:
        """Return a text summary of the splits, the classes and the columns.

        Returns:
            A few lines on the splits, the classes, any overlap with training, and each column's
            role.

        Example:
            >>> print(ClassificationDataModule().describe())  # doctest: +ELLIPSIS
            mnist_sample: 9,000 training, 1,000 validation and 2,000 test rows...
        """
        return summarize_splits(self.splits)

    def create_record(self) -> DataRecord:
        """Return the record from which a checkpoint rebuilds and verifies this data."""
        return replace(self.splits.record, config=replace(self.config, batch_size=self.batch_size))

    def require_test_rows(self) -> EncodedDataset:
        if self.test_rows is None:
            raise ValueError(f"{self.config.source} has no test split; pass `test_source`")
        return self.test_rows

    def train_dataloader(self) -> DataLoader[Batch]:
        epoch = self.trainer.current_epoch if self.trainer else 0
        batch_sampler = TrainingBatchSampler(
            self.train_rows, self.batch_size, get_run_seed(), epoch, self._count_resumed_batches
        )
        loader = self._create_fit_loader(self.train_rows, batch_sampler)
        # Lets the model record its training rows if the Trainer receives `loader` without `self`.
        vars(loader)["splits"] = self.splits
        return loader

    def val_dataloader(self) -> DataLoader[Batch]:
        batch_sampler = EvaluationBatchSampler(self.val_rows, EVALUATION_BATCH_SIZE)
        return self._create_fit_loader(self.val_rows, batch_sampler)

    def test_dataloader(self) -> DataLoader[Batch]:
        return create_evaluation_loader(self.require_test_rows(), self.config.num_workers)

    def predict_dataloader(self) -> DataLoader[Batch]:
        """Load the test rows, or the validation rows if there is no test split."""
        return create_evaluation_loader(self.test_rows or self.val_rows, self.config.num_workers)

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        inputs, targets = batch
        trainer, elastic = self.trainer, self.config.elastic
        if trainer and trainer.training and inputs.ndim == 4 and (self.distortion or elastic):
            step_key = trainer.current_epoch, trainer.fit_loop.batch_idx + 1, trainer.global_rank
            generator = create_seeded_generator(get_run_seed(), *step_key)
            inputs = apply_random_warp(inputs, self.distortion, generator, elastic)
        return inputs, targets

    def _count_resumed_batches(self) -> int:
        """Count the current epoch's batches that precede the checkpoint of a resumed fit."""
        loop = self.trainer and self.trainer.fit_loop
        if not (loop and loop.restarting):
            return 0
        return int(cast(Any, loop.epoch_loop.batch_progress.current).processed)

    def _create_fit_loader(
        self, dataset: EncodedDataset, batch_sampler: Sampler[Tensor]
    ) -> DataLoader[Batch]:
        trainer, num_workers = self.trainer, self.config.num_workers
        if trainer is None or trainer.state.fn != "fit":
            return create_loader(dataset, batch_sampler, num_workers)
        if trainer.overfit_batches:  # type: ignore[attr-defined]
            # With `overfit_batches`, Lightning replaces any sampler except a SequentialSampler.
            return create_loader(Subset(dataset, cast(Any, list(batch_sampler))), None, num_workers)
        return create_loader(dataset, batch_sampler, num_workers, ResumableLoader)
