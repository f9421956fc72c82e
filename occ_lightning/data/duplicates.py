"""Finds and groups duplicate inputs, so that copies of a training row are never held out."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from occ_lightning.data.hashing import Hashes

Indices = NDArray[np.intp]

_SAMPLE_SIZE = 2048
# Values of `min_expected_copies`. The split threshold groups borderline duplicates; the test-set
# threshold accepts a separate test set whose overlap is borderline.
_SPLIT_COPY_THRESHOLD, TEST_SET_COPY_THRESHOLD = 0.3, 0.05
_HISTOGRAM_SPIKE_MARGIN, _MIN_MEAN_COPY_COUNT = 32, 4


def find_chance_repeats(
    hashes: Hashes, columns: Iterable[NDArray[Any]], rows: Indices, min_expected_copies: float
) -> NDArray[np.bool_]:
    """Return a mask of the `rows` whose inputs are expected to recur in independent samples.

    The first matching rule applies:

    1. No row, if the histogram of copy counts has a spike: a bin from 2 to 10 exceeds twice the
       sum of its neighbors by more than `_HISTOGRAM_SPIKE_MARGIN`. A table that is concatenated
       three times, for example, has a spike at 3.
    2. Every row, if distinct inputs average at least `_MIN_MEAN_COPY_COUNT` copies and at most 5%
       of the rows are unique.
    3. Each row whose expected copy count, with independent `columns`, is at least
       `min_expected_copies`.
    """
    is_repeat = np.zeros(len(rows), np.bool_)
    sorted_hashes, stride = np.sort(hashes), len(hashes) // _SAMPLE_SIZE + 1
    is_boundary = np.r_[True, sorted_hashes[1:] != sorted_hashes[:-1], True]
    copy_counts = np.diff(np.flatnonzero(is_boundary))
    histogram = np.bincount(copy_counts.clip(max=11), minlength=12)
    if (histogram[2:11] > 2 * (histogram[1:10] + histogram[3:12]) + _HISTOGRAM_SPIKE_MARGIN).any():
        return is_repeat
    if len(hashes) >= max(_MIN_MEAN_COPY_COUNT * len(copy_counts), 20 * int(histogram[1])):
        return ~is_repeat

    max_expected_copies, distributions = float(len(hashes)), []
    for column in columns:
        values, counts = np.unique(_replace_nan(column[::stride]), return_counts=True)
        frequencies = (counts - 1) / counts.sum()  # exclude the row itself from each count
        distributions.append((column, values, frequencies))
        max_expected_copies *= frequencies.max()
        if max_expected_copies < min_expected_copies:
            return is_repeat

    expected_copies = np.full(len(rows), float(len(hashes)))
    candidates = np.arange(len(rows) if distributions else 0)
    for column, values, frequencies in sorted(distributions, key=lambda entry: entry[2].max()):
        row_values = _replace_nan(column[rows[candidates]])
        indices = np.searchsorted(values, row_values).clip(max=len(values) - 1)
        expected_copies[candidates] *= frequencies[indices] * (values[indices] == row_values)
        candidates = candidates[expected_copies[candidates] >= min_expected_copies]
    is_repeat[candidates] = True
    return is_repeat


def group_rows(
    hashes: Hashes, columns: Iterable[NDArray[Any]], group_codes: Indices | None
) -> Indices:
    """Return a group index per row, shared by duplicates and by rows with equal `group_codes`."""
    sorted_hashes = np.sort(hashes)
    repeated_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
    groups = np.arange(len(hashes)) if group_codes is None else group_codes
    if not len(repeated_hashes):
        return groups
    rows = np.flatnonzero(isin(hashes, repeated_hashes))
    rows = rows[~find_chance_repeats(hashes, columns, rows, _SPLIT_COPY_THRESHOLD)]
    _, first_indices, inverse = np.unique(hashes[rows], return_index=True, return_inverse=True)
    return merge_groups(groups, rows, rows[first_indices[inverse]])


def merge_groups(groups: Indices, first_rows: Indices, second_rows: Indices) -> Indices:
    """Renumber `groups` so that rows `first_rows[i]` and `second_rows[i]` share a group."""
    if not len(first_rows):
        return groups
    edges = groups[first_rows], groups[second_rows]
    graph = coo_array((np.ones(len(first_rows), np.bool_), edges), shape=(groups.max() + 1,) * 2)
    return np.asarray(connected_components(graph, directed=False)[1][groups])


def isin(hashes: Hashes, test_hashes: Hashes) -> NDArray[np.bool_]:
    """Compute `np.isin`, rejecting most non-members first with a bitmap of the low bits."""
    bit_mask = (1 << (len(test_hashes).bit_length() + 3)) - 1
    bitmap = np.zeros(bit_mask + 1, np.bool_)
    bitmap[test_hashes.view(np.int64) & bit_mask] = True
    is_member: NDArray[np.bool_] = bitmap[hashes.view(np.int64) & bit_mask]
    is_member[is_member] = pd.Index(hashes[is_member]).isin(test_hashes)
    return is_member


def _replace_nan(values: NDArray[Any]) -> NDArray[Any]:
    """Replace NaN with infinity, so that missing values compare equal."""
    return np.fmin(values, np.inf) if values.dtype.kind == "f" else values
