"""Finds feature rows that are equal up to decimal or float32 rounding."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from occ_lightning.data.duplicates import Indices, isin
from occ_lightning.data.hashing import Hashes, hash_columns
from occ_lightning.data.preprocessing.tabular import TableInputs
from occ_lightning.data.raw import Inputs

Floats = NDArray[np.float64]

_SAMPLE_SIZE, _SCREENING_SIZE, _MAX_STRIPE_PERIOD = 128, 512, 64
_CHUNK_VALUES = 1 << 20
_MAX_DISTANCE = 0.05  # between a row and its rounded copy, in standard deviations
# A copy must be 10 times closer than the 8th nearest neighbor, which excludes dense clusters.
_NEIGHBOR_COUNT, _MIN_DISTANCE_RATIO = 8, 10
_MAX_ROUNDING_ERROR = 0.55  # in units of the last decimal; above 0.5 to allow rounding twice
# Adjacent decimals, such as 1.20 and 1.21, can pass the rounding test by chance. So require one
# pair that differs in 3 columns, or 5 pairs that are at least half of all close pairs.
_MIN_ROUNDED_COLUMNS, _MIN_PAIR_COUNT = 3, 5
_FLOAT32_EPSILON = 2.0**-23
_TREE_DIMENSIONS, _GRID_DIMENSIONS = 4, 8
_PROBED_AXIS_COUNT = 4
_CELL_WIDTHS = 0.125 / 4.0 ** np.arange(8)
_MAX_COLLISION_RATE = 1e-3
_NO_PAIRS = np.empty(0, np.intp), np.empty(0, np.intp)


class Features:
    """The numeric and categorical columns of `inputs`. Image inputs have no columns."""

    def __init__(self, inputs: Inputs) -> None:
        self.row_count = len(inputs)
        self._table = inputs if isinstance(inputs, TableInputs) else None
        columns = (
            list(self._table.numbers.values()) if self._table else inputs.iter_feature_columns()
        )
        self.columns = cast(Any, columns)  # a list, or an array of shape (columns, rows)
        self.column_count = len(self.columns)

    def get_values(self, rows: Indices) -> Floats:
        """Return the numeric cells of `rows`, with 0 for a missing value."""
        if isinstance(self.columns, np.ndarray):
            values = self.columns.T[rows].astype(np.float64)
        else:
            values = np.array([column[rows] for column in self.columns], np.float64).T
        values[~np.isfinite(values)] = 0
        return values

    def hash_categories(self, rows: Indices) -> Hashes:
        if not (self._table and self._table.texts):
            return np.zeros(len(rows), np.uint64)
        texts = {
            name: column._replace(codes=column.codes[rows])
            for name, column in self._table.texts.items()
        }
        return replace(
            self._table, numbers={}, texts=texts, row_count=len(rows), _encoders=[]
        ).hashes

    def sample_values(self) -> Floats:
        return self.get_values(np.random.RandomState(0).randint(self.row_count, size=_SAMPLE_SIZE))

    def project_rows(self, rows: Indices, weights: Floats) -> Floats:
        chunks = np.array_split(rows, len(rows) * self.column_count // _CHUNK_VALUES + 1)
        return np.concatenate([self.get_values(chunk) @ weights for chunk in chunks])


def find_rounded_copies(splits: Sequence[Features], hashes: Hashes) -> tuple[Indices, Indices]:
    """Return the row pairs that differ only by rounding, as indices into the concatenated `splits`.

    Of the rows that share a value in `hashes`, only the first is returned. All rows are searched
    only if a subset of about `_SCREENING_SIZE` rows has a pair. The subset consists of narrow
    intervals of one column, so it contains either both rows of a pair or neither.
    """
    if {split.column_count for split in splits} != {splits[0].column_count or None}:
        return _NO_PAIRS
    sample = np.concatenate([split.sample_values() for split in splits])
    is_fractional = (sample != np.rint(sample)).any(0)
    if not is_fractional.any():
        return _NO_PAIRS
    scales = _compute_scales(sample)
    if (period := min(len(hashes) // _SCREENING_SIZE, _MAX_STRIPE_PERIOD)) > 1:
        distinct_counts = np.count_nonzero(np.diff(np.sort(sample, 0), axis=0), axis=0)
        index = int((distinct_counts * is_fractional).argmax())
        rows = [_select_stripes(split.columns[index], scales[index], period) for split in splits]
        if not len(_find_pairs(splits, rows, hashes, scales)[0]):
            return _NO_PAIRS
    return _find_pairs(splits, [np.arange(split.row_count) for split in splits], hashes, scales)


@dataclass(frozen=True)
class Grid:
    """A locality-sensitive hash that matches rounded copies without storing the rows' values.

    Checkpoints store these hashes, so their definition must never change.

    Attributes:
        scales: The scale of each numeric column.
        cell_width: The side of a cell, in the space of the scaled columns' random projections.
    """

    scales: list[float]
    cell_width: float

    @classmethod
    def from_rows(cls, features: Features, rows: Indices) -> Grid | None:
        """Return the coarsest grid that separates `rows`, which must contain no duplicates."""
        if not (features.column_count and len(rows)):
            return None
        scales = _compute_scales(features.sample_values())
        points = features.project_rows(rows, _create_projection(scales, _GRID_DIMENSIONS))
        categories = features.hash_categories(rows)
        for cell_width in _CELL_WIDTHS:
            # Count collisions at 4 times the width, as a safety margin.
            cells = np.sort(_hash_cells(points / (4 * cell_width), categories))
            if np.count_nonzero(cells[1:] == cells[:-1]) <= _MAX_COLLISION_RATE * len(rows):
                return cls(scales.tolist(), float(cell_width))
        return None

    def hash_rows(self, features: Features, rows: Indices) -> Hashes:
        return _hash_cells(self._project_rows(features, rows), features.hash_categories(rows))

    def find_rows(self, features: Features, rows: Indices, cells: Hashes) -> NDArray[np.bool_]:
        """Return a mask of the `rows` whose cell, or a probed adjacent cell, is in `cells`."""
        points, categories = self._project_rows(features, rows), features.hash_categories(rows)
        offsets = points - np.floor(points) - 0.5
        axes = np.argsort(-np.abs(offsets), axis=1)[:, :_PROBED_AXIS_COUNT]
        steps, shifts = np.sign(np.take_along_axis(offsets, axes, 1)), np.zeros_like(points)
        is_match = np.zeros(len(rows), np.bool_)
        for is_crossed in itertools.product((0, 1), repeat=_PROBED_AXIS_COUNT):
            np.put_along_axis(shifts, axes, steps * is_crossed, 1)
            is_match |= isin(_hash_cells(points + shifts, categories), cells)
        return is_match

    def _project_rows(self, features: Features, rows: Indices) -> Floats:
        weights = _create_projection(np.array(self.scales), _GRID_DIMENSIONS)
        return features.project_rows(rows, weights / self.cell_width)


def _hash_cells(points: Floats, categories: Hashes) -> Hashes:
    cells = np.floor(points.T, order="C") + 0.0  # adding 0 converts -0 to 0
    return hash_columns([categories, *cells], len(points))


def _compute_scales(sample: Floats) -> Floats:
    """Return each column's 5%-trimmed standard deviation, falling back to its range, then to 1."""
    sorted_sample, trimmed_count = np.sort(sample, 0), len(sample) // 20
    scales = sorted_sample[trimmed_count:-trimmed_count].std(0)
    is_sparse = sorted_sample[trimmed_count] == sorted_sample[-trimmed_count - 1]
    scales[is_sparse] = np.ptp(sorted_sample[:, is_sparse], axis=0)
    return np.where(scales > 0, scales, 1.0)


def _create_projection(scales: Floats, dimension_count: int) -> Floats:
    """Return a fixed random projection whose outputs have a variance of about 1."""
    weights = np.random.RandomState(0).standard_normal((len(scales), dimension_count))
    return np.asarray(weights / np.linalg.norm(weights, axis=0) / scales[:, None])


def _select_stripes(column: NDArray[Any], scale: float, period: int) -> Indices:
    """Return the rows in every `period`-th interval of `column`, never the interval around 0."""
    with np.errstate(invalid="ignore", over="ignore"):
        stripes = (column * float(2 * period / scale)).astype(np.int64)
    return np.flatnonzero(stripes - stripes // period * period == period // 2)


def _find_pairs(
    splits: Sequence[Features], rows: Sequence[Indices], hashes: Hashes, scales: Floats
) -> tuple[Indices, Indices]:
    starts = np.cumsum([0, *(split.row_count for split in splits)])
    weights = _create_projection(scales, _TREE_DIMENSIONS)
    indices = np.concatenate(
        [split_rows + start for split_rows, start in zip(rows, starts, strict=False)]
    )
    if not len(indices):
        return _NO_PAIRS
    # The category hash is an extra coordinate, so rows with different categories are never close.
    points = np.concatenate(
        [
            np.c_[
                split.project_rows(split_rows, weights),
                split.hash_categories(split_rows) >> np.uint64(32),
            ]
            for split, split_rows in zip(splits, rows, strict=True)
        ]
    )
    distinct_indices = np.unique(hashes[indices], return_index=True)[1]
    indices, points = indices[distinct_indices], np.nan_to_num(points[distinct_indices])
    tree = KDTree(points, balanced_tree=False)
    nearest_distances = tree.query(points, [2], distance_upper_bound=_MAX_DISTANCE)[0][:, 0]
    if not len(candidates := np.flatnonzero(np.isfinite(nearest_distances))):
        return _NO_PAIRS
    distances, neighbors = tree.query(points[candidates], _NEIGHBOR_COUNT + 1)
    is_close = distances <= np.minimum(distances[:, -1:] / _MIN_DISTANCE_RATIO, _MAX_DISTANCE)
    is_close &= neighbors > candidates[:, None]
    first_rows = indices[candidates[is_close.nonzero()[0]]]
    second_rows = indices[neighbors[is_close]]

    def get_values(chunk: Indices) -> Floats:
        values = np.empty((len(chunk), len(scales)))
        for split, start in zip(splits, starts, strict=False):
            is_in_split = (chunk >= start) & (chunk < start + split.row_count)
            values[is_in_split] = split.get_values(chunk[is_in_split] - start)
        return values

    chunks = np.array_split(
        np.arange(len(first_rows)), len(first_rows) * len(scales) // _CHUNK_VALUES + 1
    )
    column_counts = np.concatenate(
        [
            _count_rounded_columns(get_values(first_rows[chunk]), get_values(second_rows[chunk]))
            for chunk in chunks
        ]
    )
    is_copy = column_counts >= 0
    has_many_pairs = is_copy.sum() >= max(_MIN_PAIR_COUNT, len(is_copy) / 2)
    if has_many_pairs or (column_counts >= _MIN_ROUNDED_COLUMNS).any():
        return first_rows[is_copy], second_rows[is_copy]
    return _NO_PAIRS


def _count_rounded_columns(first_values: Floats, second_values: Floats) -> Indices:
    """Count the differing columns of each row pair; -1 if a difference is not due to rounding."""
    difference, tolerance = (
        np.abs(first_values - second_values),
        np.abs(first_values) * _FLOAT32_EPSILON,
    )
    is_match = difference <= tolerance
    with np.errstate(all="ignore"):
        unit = 10 ** np.ceil(np.log10(difference / _MAX_ROUNDING_ERROR))
        for values in first_values, second_values:
            is_match |= np.abs(values - np.rint(values / unit) * unit) <= tolerance
    return np.where(is_match.all(1), np.count_nonzero(difference, axis=1), -1)
