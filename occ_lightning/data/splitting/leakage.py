"""Records hashes of the rows that a model was trained or validated on, to detect leakage."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from occ_lightning import names
from occ_lightning.data.duplicates import (
    TEST_SET_COPY_THRESHOLD,
    Indices,
    find_chance_repeats,
    isin,
)
from occ_lightning.data.hashing import Hashes, hash_columns, hash_texts
from occ_lightning.data.preprocessing.images import ImageFiles
from occ_lightning.data.preprocessing.tabular import TableInputs
from occ_lightning.data.raw import Inputs, RawSplit
from occ_lightning.data.splitting.near_duplicates import Features, Grid

Mask = NDArray[np.bool_]

_MAX_HASH = 2**64 - 1
_MIN_COMPARED_ROWS = 10
_ARRAY_FIELDS = ("hashes", "cells", "occurrences", "groups", "files")


class Exposure(IntEnum):
    """How a row was used in earlier fits of a model."""

    NONE = 0
    VALIDATED = 1  # used to select the best epoch and to fit the temperature
    TRAINED = 2  # also assigned if an incomplete record cannot exclude training


MAX_EXPOSURES = {"val": Exposure.VALIDATED, "test": Exposure.NONE}


class Candidates(NamedTuple):
    """A split with its row hashes and targets, to be recorded in or compared with a `RowSet`."""

    split: RawSplit
    hashes: Hashes
    targets: NDArray[np.int64]

    def find_chance_repeats(self, rows: Indices) -> Mask:
        columns = self.split.inputs.iter_feature_columns()
        return find_chance_repeats(self.hashes, columns, rows, TEST_SET_COPY_THRESHOLD)

    def hash_occurrences(self, includes_targets: bool) -> Hashes:
        """Hash each row with the count of equal rows that precede it.

        With `includes_targets`, the hashes are invariant to shuffling; without, to relabeling.
        """
        columns = [self.hashes, self.targets] if includes_targets else [self.hashes]
        keys = pd.Series(hash_columns(columns, len(self.hashes)))
        counts = keys.groupby(keys, sort=False).cumcount().to_numpy(np.int64)
        return hash_columns([keys.to_numpy(), counts], len(keys))

    def hash_files(self) -> Hashes | None:
        """Hash each image file. Unlike `hashes`, the result is independent of `image_size`."""
        images = self.split.inputs
        if not isinstance(images, ImageFiles):
            return None
        return images.checksums[:, :8].copy().view("<u8")[:, 0]

    def compute_checksum(self) -> int:
        return int(hash_columns([self.hashes, self.targets], len(self.hashes)).sum())


class Overlap(NamedTuple):
    is_seen: Mask  # whether each row matches a training row
    compared_count: int
    is_copy: bool  # whether the overlap is large enough to reject the split


def _create_empty_hashes() -> Hashes:
    return np.empty(0, np.uint64)


@dataclass(frozen=True, eq=False)
class RowSet:
    """The training or validation rows of one fit. The defaults describe unknown training rows.

    Attributes:
        fingerprint: The fingerprint of the rows' `EncodedDataset`.
        exposure: An `Exposure` value.
        is_complete: Whether every row is recorded.
        hash_limit: The upper bound of `hashes`. An incomplete set samples the rows below it.
        checksum: An order-independent checksum of all source rows, including held-out ones.
        feature_names: A table's features, in the order in which they were hashed.
        grid: The `Grid` that `cells` was computed with.
        hashes: One hash per distinct input, except inputs that repeat by chance.
        cells: One grid cell hash per entry of `hashes`, which also matches rounded copies.
        occurrences: Both `Candidates.hash_occurrences` of each row that repeats by chance.
        groups: One hash for each group, which the table reader has normalized.
        files: `Candidates.hash_files` of the rows.
        labels: The source's distinct labels. Set only if `occurrences` is not empty.
    """

    fingerprint: str = ""
    exposure: int = Exposure.TRAINED.value
    is_complete: bool = False
    hash_limit: int = 0
    checksum: int | None = None
    feature_names: list[str] = field(default_factory=list)
    grid: Grid | None = None
    hashes: Hashes = field(default_factory=_create_empty_hashes)
    cells: Hashes = field(default_factory=_create_empty_hashes)
    occurrences: Hashes = field(default_factory=_create_empty_hashes)
    groups: Hashes = field(default_factory=_create_empty_hashes)
    files: Hashes = field(default_factory=_create_empty_hashes)
    labels: list[str] = field(default_factory=list)

    @classmethod
    def from_rows(
        cls, source: Candidates, rows: Indices, row_groups: Indices | None = None
    ) -> RowSet:
        """Record `rows` of `source`. Without `row_groups`, only `hashes` and `groups` are set."""
        inputs, groups = source.split.inputs, source.split.groups
        is_repeat = source.find_chance_repeats(rows)
        distinct_rows = rows[~is_repeat]
        distinct_rows = distinct_rows[~pd.Index(source.hashes[distinct_rows]).duplicated()]
        row_set = cls(
            is_complete=True,
            hash_limit=_MAX_HASH,
            checksum=source.compute_checksum(),
            feature_names=_get_feature_names(inputs),
            hashes=source.hashes[distinct_rows],
        )
        if groups is not None:
            values = [groups.values[code] for code in np.unique(groups.codes[rows])]
            row_set = replace(row_set, groups=hash_texts(values))
        if row_groups is None:
            return row_set
        if is_repeat.any():
            occurrences = [
                source.hash_occurrences(includes_targets)[rows[is_repeat]]
                for includes_targets in (True, False)
            ]
            labels = list(source.split.labels.values)
            row_set = replace(row_set, occurrences=np.concatenate(occurrences), labels=labels)
        if (files := source.hash_files()) is not None:
            row_set = replace(row_set, files=files[distinct_rows])
        # Two rows of one group may be copies, so collisions are measured between groups.
        features, is_copy = Features(inputs), pd.Index(row_groups).duplicated()
        if grid := Grid.from_rows(features, np.flatnonzero(~is_copy)):
            row_set = replace(row_set, grid=grid, cells=grid.hash_rows(features, distinct_rows))
        return row_set

    def align_columns(self, candidates: Candidates) -> Candidates:
        """Reorder a table's columns to match `feature_names`; row hashes depend on the order."""
        table, expected = candidates.split.inputs, self.feature_names
        actual = _get_feature_names(table)
        if (
            not expected
            or actual == expected
            or None in (indices := names.find_label_indices(expected, actual))
        ):
            return candidates
        assert isinstance(table, TableInputs)
        order = [actual[index] for index in indices if index is not None]
        numbers = {name: table.numbers[name] for name in order if name in table.numbers}
        texts = {name: table.texts[name] for name in order if name in table.texts}
        table = replace(table, numbers=numbers, texts=texts, _encoders=[])
        return Candidates(replace(candidates.split, inputs=table), table.hashes, candidates.targets)

    def find_copies(self, candidates: Candidates) -> Mask:
        """Return a mask of the rows that equal a recorded input, exactly or after rounding."""
        is_copy, features = isin(candidates.hashes, self.hashes), Features(candidates.split.inputs)
        if len(self.files) and (files := candidates.hash_files()) is not None:
            is_copy |= isin(files, self.files)
        if self.grid and len(self.grid.scales) == features.column_count:
            rows = np.flatnonzero(~is_copy)
            is_copy[rows] = self.grid.find_rows(features, rows, self.cells)
        return is_copy

    def find_members(self, source: Candidates) -> Mask:
        """Return a mask of the rows of `source` that may be in this set or in one of its groups."""
        is_member, groups = self.find_copies(source), source.split.groups
        if len(self.occurrences):
            is_member |= isin(source.hash_occurrences(True), self.occurrences)
            if list(source.split.labels.values) != self.labels:
                is_member |= isin(source.hash_occurrences(False), self.occurrences)
        if groups is not None:
            is_member |= isin(hash_texts(groups.values), self.groups)[groups.codes]
        if self.is_complete:
            return is_member
        # A sample is conclusive only if `source` contains none or all of the sampled hashes.
        is_present = isin(self.hashes, source.hashes)
        if len(is_present) and not is_present.any():
            return is_member
        if len(is_present) and is_present.all():
            is_member |= source.hashes > np.uint64(self.hash_limit)
            return is_member | source.find_chance_repeats(np.arange(len(is_member)))
        return np.ones_like(is_member)


@dataclass(frozen=True, eq=False)
class SeenRows:
    """The `RowSet`s of all fits of a model. New held-out splits must exclude their rows."""

    row_sets: tuple[RowSet, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.row_sets)

    @property
    def is_complete(self) -> bool:
        return all(row_set.is_complete for row_set in self.row_sets)

    def is_incomplete_for(self, fingerprint: str | None) -> bool:
        return any(
            row_set.fingerprint == fingerprint and not row_set.is_complete
            for row_set in self.row_sets
        )

    def merge(self, other: SeenRows) -> SeenRows:
        """Return the union. A complete `RowSet` replaces an incomplete one of equal fingerprint."""
        row_set_by_key = {
            (row_set.fingerprint, row_set.exposure): row_set for row_set in self.row_sets
        }
        for row_set in other.row_sets:
            key = row_set.fingerprint, row_set.exposure
            if key not in row_set_by_key or row_set.is_complete > row_set_by_key[key].is_complete:
                row_set_by_key[key] = _remove_recorded_rows(row_set, row_set_by_key.values())
        row_sets = tuple(row_set_by_key.values())
        return self if row_sets == self.row_sets else SeenRows(row_sets)

    def get_exposures(self, source: Candidates) -> NDArray[np.int8]:
        """Return the `Exposure` of each row of `source`, before it is split."""
        exposures = np.zeros(len(source.hashes), np.int8)
        for row_set in sorted(self.row_sets, key=lambda row_set: row_set.exposure):
            exposures[row_set.find_members(row_set.align_columns(source))] = row_set.exposure
        return exposures

    def measure_overlap(self, candidates: Candidates, is_seen: Mask | None = None) -> Overlap:
        """Compare a separate validation or test set with the training rows.

        `is_seen` marks rows that are already known to be copies.
        """
        hashes, matches_checksum = candidates.hashes, False
        is_seen = np.zeros(len(hashes), np.bool_) if is_seen is None else is_seen
        row_sets = [
            row_set
            for row_set in self.row_sets
            if row_set.exposure == Exposure.TRAINED and row_set.hash_limit
        ]
        for row_set in row_sets:
            aligned_candidates = row_set.align_columns(candidates)
            is_seen = is_seen | row_set.find_copies(aligned_candidates)
            matches_checksum |= aligned_candidates.compute_checksum() == row_set.checksum
        hash_limit = np.uint64(min((row_set.hash_limit for row_set in row_sets), default=0))
        is_compared = (hashes <= hash_limit) & bool(row_sets)
        compared_count, seen_hashes = int(is_compared.sum()), hashes[is_seen & is_compared]
        recorded_count = sum(int((row_set.hashes <= hash_limit).sum()) for row_set in row_sets)
        is_majority = (
            2 * len(seen_hashes) > compared_count
            or 2 * len(pd.unique(seen_hashes)) > recorded_count
        )
        is_conclusive = compared_count >= min(len(hashes), _MIN_COMPARED_ROWS)
        return Overlap(is_seen, compared_count, matches_checksum or (is_conclusive and is_majority))

    def find_training_groups(self, group_names: Sequence[str]) -> list[str]:
        hashes, is_shared = hash_texts(group_names), np.zeros(len(group_names), np.bool_)
        for row_set in self.row_sets:
            if row_set.exposure == Exposure.TRAINED:
                is_shared |= isin(hashes, row_set.groups)
        return [group_names[index] for index in np.flatnonzero(is_shared).tolist()]

    def serialize(self) -> tuple[list[dict[str, Any]], bytes]:
        """Return JSON headers that give each array's length, and the concatenated arrays."""
        headers = [
            vars(row_set)
            | {"grid": row_set.grid and asdict(row_set.grid)}
            | {name: len(getattr(row_set, name)) for name in _ARRAY_FIELDS}
            for row_set in self.row_sets
        ]
        arrays = (getattr(row_set, name) for row_set in self.row_sets for name in _ARRAY_FIELDS)
        return headers, b"".join(array.astype("<u8", copy=False).tobytes() for array in arrays)

    @classmethod
    def deserialize(cls, headers: Iterable[Mapping[str, Any]], content: bytes) -> SeenRows:
        row_sets, offset = [], 0
        for header in headers:
            fields = {**header, "grid": header["grid"] and Grid(**header["grid"])}
            for name in _ARRAY_FIELDS:
                fields[name] = np.frombuffer(content, "<u8", header[name], offset)
                offset += fields[name].nbytes
            row_sets.append(RowSet(**fields))
        return cls(tuple(row_sets))


UNKNOWN_ROWS = SeenRows((RowSet(),))


def _remove_recorded_rows(row_set: RowSet, earlier_sets: Iterable[RowSet]) -> RowSet:
    """Drop the hashes that `earlier_sets` already contains, so that refits add only new rows."""
    is_new = np.ones(len(row_set.hashes), np.bool_)
    for earlier_set in earlier_sets:
        if (
            earlier_set.is_complete
            and row_set.is_complete
            and earlier_set.exposure >= row_set.exposure
        ):
            is_new &= ~isin(row_set.hashes, earlier_set.hashes)
    cells = row_set.cells[is_new] if row_set.grid else row_set.cells
    return replace(row_set, hashes=row_set.hashes[is_new], cells=cells)


def _get_feature_names(inputs: Inputs) -> list[str]:
    return [*inputs.numbers, *inputs.texts] if isinstance(inputs, TableInputs) else []
