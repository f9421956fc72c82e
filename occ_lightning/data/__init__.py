"""Reads, splits and preprocesses a dataset, and serves it as a LightningDataModule."""

from occ_lightning.data.config import COLUMN_LISTS, DataConfig
from occ_lightning.data.datamodule import ClassificationDataModule
from occ_lightning.data.dataset import Batch, EncodedDataset, Encoder
from occ_lightning.data.loaders import (
    EVALUATION_BATCH_SIZE,
    ExactDistributedSampler,
    RoundRobinBatchSampler,
    create_evaluation_loader,
)
from occ_lightning.data.readers.registry import IN_MEMORY_SOURCE, NAMED_SOURCES, read_inputs
from occ_lightning.data.record import DataRecord
from occ_lightning.data.seeds import derive_seed, get_run_seed
from occ_lightning.data.spec import (
    MANY_CLASSES,
    MAX_ORDINAL_CLASSES,
    ArrayPreprocessor,
    DataSpec,
    ImagePreprocessor,
    TablePreprocessor,
)
from occ_lightning.data.splitting.leakage import UNKNOWN_ROWS, RowSet, SeenRows
from occ_lightning.data.splitting.requirements import DataRequirements, Stage, TrainingHistory
from occ_lightning.data.splitting.rules import SplitRules
from occ_lightning.data.summary import summarize_splits, summarize_test_source

__all__ = [
    "COLUMN_LISTS",
    "EVALUATION_BATCH_SIZE",
    "IN_MEMORY_SOURCE",
    "MANY_CLASSES",
    "MAX_ORDINAL_CLASSES",
    "NAMED_SOURCES",
    "UNKNOWN_ROWS",
    "ArrayPreprocessor",
    "Batch",
    "ClassificationDataModule",
    "DataConfig",
    "DataRecord",
    "DataRequirements",
    "DataSpec",
    "EncodedDataset",
    "Encoder",
    "ExactDistributedSampler",
    "ImagePreprocessor",
    "RoundRobinBatchSampler",
    "RowSet",
    "SeenRows",
    "SplitRules",
    "Stage",
    "TablePreprocessor",
    "TrainingHistory",
    "create_evaluation_loader",
    "derive_seed",
    "get_run_seed",
    "read_inputs",
    "summarize_splits",
    "summarize_test_source",
]
