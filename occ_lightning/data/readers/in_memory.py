"""Reads in-memory data: arrays, tensors, DataFrames, PIL images and torch Datasets."""

from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from torch.utils.data import TensorDataset

from occ_lightning.data.config import DataConfig
from occ_lightning.data.labels import Labels
from occ_lightning.data.preprocessing.arrays import ArrayInputs, to_array, to_batch
from occ_lightning.data.preprocessing.images import ImageFiles
from occ_lightning.data.raw import Inputs, RawSplit, ReadOptions
from occ_lightning.data.readers import table
from occ_lightning.data.readers.torch_dataset import read_dataset
from occ_lightning.data.spec import ArrayPreprocessor, TablePreprocessor
from occ_lightning.names import format_list
from occ_lightning.tables import Table, get_category_order


def validate_split_type(data: Any, origin: str) -> None:
    is_dataset = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if not isinstance(data, pd.DataFrame) and (hasattr(data, "shape") or not is_dataset):
        raise TypeError(
            f"Expected `{origin}` to be a DataFrame, (x, y) arrays or a Dataset of pairs with a "
            f"length, got {type(data).__name__}"
        )


def read_split(data: Any, origin: str, options: ReadOptions, unaugmented: Any = None) -> RawSplit:
    """Read `data`, which is the `train`, `val` or `test` argument of `from_datasets`."""
    if isinstance(data, TensorDataset) and unaugmented is None:
        data = data.tensors
    is_pair = isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], tuple)
    if not (is_pair or isinstance(data, pd.DataFrame)):
        return read_dataset(data, origin, unaugmented, options.is_legacy)
    if unaugmented is not None:
        raise ValueError(
            f"`unaugmented` requires `train` to be a Dataset, got {type(data).__name__}"
        )
    if not is_pair:
        return table.read_labeled_table(Table(data, origin), options)
    x, y = data
    if not isinstance(x, pd.DataFrame) or _reads_frames_as_arrays(options):
        return read_arrays(x, y, origin, options)
    labels = _read_labels(y, len(x), origin)
    label_name = y.name if isinstance(y, pd.Series) else None
    if label_name is not None and label_name in x and x[label_name].equals(y):
        raise ValueError(
            f"the inputs of {origin} contain the label, {label_name!r}; drop that column"
        )
    return table.read_labeled_table(Table(x, origin), options, labels)


def read_arrays(x: Any, y: Any, origin: str, options: ReadOptions) -> RawSplit:
    inputs = read_array_inputs(x, origin, options)
    return RawSplit(inputs, _read_labels(y, len(inputs), origin))


def read_array_inputs(values: Any, origin: str, options: ReadOptions) -> Inputs:
    """Read an array. If `options.spec` describes a table, its columns are matched by position."""
    preprocessor = options.spec.preprocessor if options.spec else None
    if isinstance(values, pd.DataFrame) and isinstance(preprocessor, ArrayPreprocessor):
        values = values.rename(columns=str)
        if missing := [name for name in preprocessor.feature_names if name not in values]:
            raise ValueError(f"{origin} is missing the columns {format_list(missing)}")
        values = values[preprocessor.feature_names or values.columns]
    if not isinstance(preprocessor, TablePreprocessor):
        batch = to_batch(values, origin)
        # Data version 2 rounded to float32 before splitting, and its studies recompute the split.
        is_rounded = options.is_legacy and batch.element_size() > 4
        return ArrayInputs(batch.float() if is_rounded else batch, origin)
    if (array := to_array(values)).ndim != 2:
        raise ValueError(
            f"the model was trained on a table, but {origin} has shape {array.shape}; "
            "pass a 2-dimensional array"
        )
    return _read_table_inputs(Table(pd.DataFrame(array), origin, has_header=False), options)


def read_inputs(values: Any, options: ReadOptions) -> Inputs:
    """Read the `inputs` argument of a model's `predict` or `log_probs`."""
    if isinstance(values, pd.DataFrame):
        # The table reader skips a label or id column, even if the model was trained on arrays.
        has_extra_columns = options.spec and values.shape[1] > options.spec.input_shape[0]
        if has_extra_columns or not _reads_frames_as_arrays(options):
            return _read_table_inputs(Table(values, "the DataFrame"), options)
    values = [values] if isinstance(values, Image.Image) else values
    if isinstance(values, list | tuple) and values and isinstance(values[0], Image.Image):
        return ImageFiles(values, stream=True)
    return read_array_inputs(values, "inputs", options)


def _reads_frames_as_arrays(options: ReadOptions) -> bool:
    if options.spec:
        return isinstance(options.spec.preprocessor, ArrayPreprocessor)
    return not options.validate_inputs  # format 1 read every DataFrame as an array


def _read_table_inputs(frame: Table, options: ReadOptions) -> Inputs:
    return table.read_unlabeled_table(frame, ReadOptions(DataConfig(), options.spec)).inputs


def _read_labels(y: Any, row_count: int, origin: str) -> Labels:
    if isinstance(y, pd.DataFrame) and y.shape[1] == 1:
        y = y.iloc[:, 0]
    if isinstance(y, list | tuple) and any(isinstance(label, str) for label in y):
        y = np.array(y, object)  # a str dtype would convert NaN to the label "nan"
    return Labels.from_array(to_array(y), row_count, origin).apply_order(get_category_order(y))
