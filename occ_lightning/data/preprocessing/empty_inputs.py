"""Detects blank images and all-missing table rows, for which no label is predicted."""

from collections.abc import Iterator

import torch
from torch import Tensor

from occ_lightning.data.dataset import Encoder
from occ_lightning.data.preprocessing.tabular import TableEncoder
from occ_lightning.data.spec import DataSpec
from occ_lightning.names import format_list, pluralize


def find_empty_rows(encoder: Encoder, spec: DataSpec, batch: Tensor, rows: Tensor) -> Tensor:
    """Return a mask of the `rows` that are blank handwriting images or have no feature value."""
    if isinstance(encoder, TableEncoder):
        return torch.from_numpy(encoder.table.is_empty[rows.numpy()])
    if not spec.handwriting:
        return torch.zeros(len(rows), dtype=torch.bool)
    return is_blank(batch).cpu()


def is_blank(images: Tensor) -> Tensor:
    return images.flatten(1).amin(1) == images.flatten(1).amax(1)


def describe_empty_inputs(encoder: Encoder, empty_count: int) -> Iterator[str]:
    """Yield notes on empty rows, empty columns and columns of mostly unseen categories."""
    if not isinstance(encoder, TableEncoder):
        yield f"No label for {pluralize(empty_count, 'blank image')}." if empty_count else ""
        return
    if empty_count:
        yield f"No label for {pluralize(empty_count, 'row')} whose features are all empty."
    if empty_columns := [
        name for name, is_empty in encoder.table.iter_empty_masks() if is_empty.all()
    ]:
        yield f"Empty in all {pluralize(len(encoder.table), 'row')}: {format_list(empty_columns)}."
    if unseen_columns := encoder.find_mostly_unseen_columns():
        yield f"Most values of {format_list(unseen_columns)} were not seen in training."
