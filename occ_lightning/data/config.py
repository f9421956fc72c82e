"""The options of `ClassificationDataModule`."""

import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from occ_lightning.config import Config, declare_option
from occ_lightning.names import normalize_name
from occ_lightning.validation import (
    validate_boolean,
    validate_count_or_fraction,
    validate_integer,
    validate_real,
    validate_seed,
    validate_unique_list,
)

Column = int | str
COLUMN_LISTS = ("ignore", "text_columns", "number_columns")


def _normalize_column(column: Any) -> Column:
    return int(column) if isinstance(column, numbers.Integral) else str(column)


def _validate_column(_name: str, column: Any) -> Column:
    return _normalize_column(column)


def _validate_image_size(name: str, size: Any) -> int | list[int]:
    sides = size if isinstance(size, Sequence) and not isinstance(size, str) else [size]
    if len(sides) not in (1, 2):
        raise ValueError(f"{name} must be the longer side, or a height and a width, not {size}")
    sides = [validate_integer(name, side, minimum=1, maximum=1024) for side in sides]
    return sides if len(sides) == 2 else sides[0]


@dataclass(frozen=True)
class DataConfig(Config):
    """Options for reading, splitting and batching a dataset.

    Args:
        source: mnist_sample (bundled), mnist, fashion_mnist, kmnist or emnist_SPLIT; a directory of
            IDX files or of class directories; an .npz, CSV or Parquet file.
        val_source: A separate source of validation rows.
        test_source: A separate source of test rows.
        label: A table's label column, by name or index from 0. By default label, class or target.
        id: A table's id column, which is copied to the predictions.
        group: A table's column whose rows stay in one split, such as a patient's number.
        ignore: A table's columns to drop.
        text_columns: Columns to read as categories.
        number_columns: Columns to keep, even if they look like an index.
        header: Whether a table has a header, if that is ambiguous.
        classes: The classes in order. By default, sorted.
        val_size: Validation rows to hold out: a count or a fraction. By default a tenth, and at
            most 5,000.
        test_size: Test rows to hold out if the source has none: a count or a fraction.
        split_seed: The seed that selects the held-out rows.
        image_size: The longer side of the images, or a height and a width. By default at most 64,
            or the backbone's.
        handwriting: Whether to crop and center image files as in MNIST. By default, only if the
            training images are in that form.
        batch_size: Rows per batch on each device. By default 128; 256 from 5,000 classes; 32 with a
            pretrained backbone.
        distortion: Strength of random affine augmentation. By default 0.1 for handwriting, 0.07
            from 500 classes, else 0.
        elastic: Strength of elastic augmentation.
        stream: Whether to decode image files for each batch. By default, only above 2 GiB.
        num_workers: The number of processes that load batches.
        data_dir: The directory for downloads. By default ~/.cache/occ_lightning.
    """

    source: str | Path = "mnist_sample"
    _: KW_ONLY
    val_source: str | Path | None = None
    test_source: str | Path | None = None
    label: Column | None = declare_option(None, _validate_column)
    id: Column | None = declare_option(None, _validate_column)
    group: Column | None = declare_option(None, _validate_column)
    ignore: Sequence[Column] | str | None = declare_option(
        None, validate_unique_list, _normalize_column
    )
    text_columns: Sequence[Column] | str | None = declare_option(
        None, validate_unique_list, _normalize_column
    )
    number_columns: Sequence[Column] | str | None = declare_option(
        None, validate_unique_list, _normalize_column
    )
    header: bool | None = declare_option(None, validate_boolean)
    classes: Sequence[int | float | str] | str | None = declare_option(
        None, validate_unique_list, normalize_name
    )
    val_size: int | float | None = declare_option(None, validate_count_or_fraction)
    test_size: int | float | None = declare_option(None, validate_count_or_fraction)
    split_seed: int = declare_option(0, lambda name, seed: validate_seed(seed, name))
    image_size: int | Sequence[int] | None = declare_option(None, _validate_image_size)
    handwriting: bool | None = declare_option(None, validate_boolean)
    batch_size: int | None = declare_option(None, validate_integer, minimum=2)
    distortion: float | None = declare_option(None, validate_real, minimum=0, maximum=0.5)
    elastic: float = declare_option(0.0, validate_real, minimum=0, maximum=0.5)
    stream: bool | None = declare_option(None, validate_boolean)
    num_workers: int = declare_option(0, validate_integer, minimum=0, maximum=256)
    data_dir: str | Path | None = None

    @property
    def sources(self) -> tuple[str | Path | None, ...]:
        return self.source, self.val_source, self.test_source

    @property
    def holdout_options(self) -> tuple[Any, ...]:
        """The options that determine the held-out rows."""
        return self.split_seed, self.val_size, self.test_size, self.group, self.val_source is None
