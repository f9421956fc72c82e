"""Reads, splits and preprocesses a dataset, each step on first use."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occ_lightning import names
from occ_lightning.data.config import DataConfig
from occ_lightning.data.dataset import EncodedDataset
from occ_lightning.data.duplicates import Indices, isin
from occ_lightning.data.hashing import Hashes
from occ_lightning.data.labels import Labels
from occ_lightning.data.preprocessing.arrays import ArrayInputs
from occ_lightning.data.preprocessing.tabular import TableInputs
from occ_lightning.data.raw import Inputs, RawDataset, RawSplit, ReadOptions
from occ_lightning.data.readers import in_memory
from occ_lightning.data.readers.registry import read_source
from occ_lightning.data.readers.torch_dataset import DatasetInputs
from occ_lightning.data.record import SPLIT_NAMES, DataRecord
from occ_lightning.data.spec import MANY_CLASSES, ArrayPreprocessor, DataSpec
from occ_lightning.data.splitting.leakage import (
    MAX_EXPOSURES,
    Candidates,
    Exposure,
    Mask,
    Overlap,
    RowSet,
    SeenRows,
)
from occ_lightning.data.splitting.near_duplicates import Features, find_rounded_copies
from occ_lightning.data.splitting.requirements import DataRequirements, TrainingHistory

_DEFAULT_HOLDOUT_FRACTION, _MAX_DEFAULT_HOLDOUT_ROWS = 0.1, 5_000


class _Partition(NamedTuple):
    all_rows: EncodedDataset
    train: EncodedDataset
    held_out: dict[str, Tensor]


class Splits:
    """The training, validation and test rows of a new fit.

    Args:
        config: The data module's options.
        datasets: The arguments of `from_datasets`, for in-memory data.
        requirements: Those of the model to train.
        history: That model's earlier fits. Their rows are never held out, and their
            preprocessor is reused.

    Attributes:
        notes: Each reader's note for the user, by split name.
        overlaps: The overlap of each separate split with the training rows, by split name.
    """

    is_restored = False

    def __init__(
        self,
        config: DataConfig,
        datasets: Mapping[str, Any] | None = None,
        requirements: DataRequirements | None = None,
        history: TrainingHistory | None = None,
    ) -> None:
        self.config, self.datasets = config, datasets or {}
        self.requirements = requirements or DataRequirements()
        self.history = history or TrainingHistory()
        self.rules = self.requirements.rules
        self.notes: dict[str, str] = {}
        self.overlaps: dict[str, Overlap] = {}
        self._separate_splits: dict[str, RawSplit | None] = {}

    @cached_property
    def source(self) -> RawDataset:
        options = ReadOptions(
            replace(self.config, image_size=self.config.image_size or self.requirements.image_size),
            self._reused_spec,
            self.rules.validates_inputs,
            self._data_version,
            normalizes_groups=self.rules.matches_approximately,
        )
        if self.datasets:
            train, unaugmented = self.datasets["train"], self.datasets["unaugmented"]
            return RawDataset(in_memory.read_split(train, "train", options, unaugmented))
        source = read_source(str(self.config.source), options)
        self.notes["train"] = source.note
        return source

    @property
    def raw_train(self) -> RawSplit:
        """The source's training split, including the held-out rows."""
        if self.source.train is None:
            raise ValueError(
                f"{self.config.source} has no training split; to test on it, pass it as "
                "`test_source`"
            )
        return self.source.train

    @property
    def spec(self) -> DataSpec:
        return self.train.spec

    @property
    def train(self) -> EncodedDataset:
        return self._partition.train

    @cached_property
    def val(self) -> EncodedDataset:
        dataset = self._load_split("val")
        assert dataset is not None
        return dataset

    @cached_property
    def test(self) -> EncodedDataset | None:
        return self._load_split("test")

    @property
    def held_out(self) -> dict[str, Tensor]:
        """The indices in `raw_train` of each held-out split."""
        return self._partition.held_out

    @cached_property
    def source_groups(self) -> Indices:
        """The group index of each row of `raw_train`."""
        return self.rules.group_rows(self.raw_train)

    @cached_property
    def record(self) -> DataRecord:
        """The record for a new checkpoint, whose fingerprints ignore any older `rules`."""
        fingerprints = {
            name: getattr(getattr(self, name), "fingerprint", None) for name in SPLIT_NAMES
        }
        held_out = {name: indices.int() for name, indices in self.held_out.items()}
        return DataRecord(self.config, fingerprints, held_out)

    @cached_property
    def seen_rows(self) -> SeenRows:
        """The rows that a fit on these splits trains or validates on."""
        row_sets = []
        for name, exposure in ("train", Exposure.TRAINED), ("val", Exposure.VALIDATED):
            dataset: EncodedDataset = getattr(self, name)
            split = None if name == "train" else self.get_separate_split(name)
            source = self._source_rows if split is None else _create_candidates(split, dataset)
            inputs = source.split.inputs
            if isinstance(inputs, DatasetInputs) and not inputs.unaugmented.follows_seed:
                if name == "val":
                    continue
                row_set = RowSet()  # unknown rows, since their hashes differ on every read
            else:
                groups = self.source_groups if split is None else self.get_row_groups(name)
                row_set = RowSet.from_rows(source, dataset.indices.numpy(), groups)
            fingerprint = self.rules.compute_fingerprint(dataset)
            row_sets.append(replace(row_set, fingerprint=fingerprint, exposure=exposure.value))
        return SeenRows(tuple(row_sets))

    def get_row_groups(self, name: str) -> Indices:
        """Return the group index of each row of the "val" or "test" split."""
        if (split := self.get_separate_split(name)) is not None:
            return self.rules.group_rows(split)
        return np.asarray(self.source_groups[self.held_out[name].numpy()])

    def get_separate_split(self, name: str) -> RawSplit | None:
        """Return the "val" or "test" split, unless it is absent or held out from `raw_train`."""
        if name not in self._separate_splits:
            self._separate_splits[name] = self._read_separate_split(name)
        return self._separate_splits[name]

    def compute_fingerprint(self, name: str) -> str | None:
        dataset = getattr(self, name)
        return None if dataset is None else self.rules.compute_fingerprint(dataset)

    def matches_model(self, spec: DataSpec, record: DataRecord | None) -> bool:
        """Return whether a model with this `spec` and `record` was trained on these splits."""
        return record is not None and self._matches_cached_record(record) and spec == self.spec

    def check_fingerprints(self, record: DataRecord, split_names: Sequence[str]) -> None:
        for name in () if self._matches_cached_record(record) else split_names:
            if self.compute_fingerprint(name) != record.fingerprints[name]:
                source = getattr(self.config, f"{name}_source", None) or self.config.source
                raise ValueError(
                    f"the {name} rows of {source} differ from those that the checkpoint recorded, "
                    "so the source or its split has changed. Pass other test data as "
                    "`test_source`, or start a new fit"
                )

    def check_unseen(self, name: str, seen_rows: SeenRows) -> None:
        """Raise if the split `name`, which is "val" or "test", overlaps `seen_rows`."""
        dataset: EncodedDataset = getattr(self, name)
        if (split := self.get_separate_split(name)) is not None:
            self._check_separate_split(name, _create_candidates(split, dataset), seen_rows)
            return
        exposures = seen_rows.get_exposures(self._source_rows)[dataset.indices.numpy()]
        if seen_count := np.count_nonzero(exposures > MAX_EXPOSURES[name]):
            raise ValueError(
                f"the model's weights {'have' if seen_rows.is_complete else 'may have'} seen "
                f"{seen_count:,} of the {len(dataset):,} {name} rows that are held out from "
                f"{self.config.source}; pass unseen rows as `{name}_source`"
            )

    def _matches_cached_record(self, record: DataRecord) -> bool:
        """Compare `record` with `self.record` only if already cached, so that no source is read."""
        return "record" in vars(self) and self.record.fingerprints == record.fingerprints

    @property
    def _data_version(self) -> int:
        return self.history.spec.data_version if self.history.spec else self.rules.data_version

    @property
    def _reused_spec(self) -> DataSpec | None:
        """The trained model's spec, or None if it has no fitted preprocessor (custom loaders)."""
        spec = self.history.spec
        return spec if spec and spec.preprocessor != ArrayPreprocessor() else None

    @cached_property
    def _partition(self) -> _Partition:
        split = self.raw_train
        row_counts = self._count_held_out_rows(len(split.inputs))
        class_names = self._list_classes(split.labels, holds_out_rows=bool(row_counts))
        targets = split.labels.encode_targets(class_names, "classes")
        held_out = self._select_held_out_rows(targets, row_counts) if row_counts else {}
        is_training_row = np.ones(len(targets), np.bool_)
        for indices in held_out.values():
            is_training_row[indices.numpy()] = False
        train_indices = torch.from_numpy(np.flatnonzero(is_training_row))
        spec = self._create_spec(class_names, targets, train_indices)
        all_rows, training_rows = (
            EncodedDataset.from_encoder(split.inputs.create_encoder(spec, training), targets, spec)
            for training in (False, True)
        )
        return _Partition(all_rows, training_rows.select_rows(train_indices), held_out)

    def _count_held_out_rows(self, row_count: int) -> dict[str, int]:
        """Return the size of each split that the data does not provide separately."""
        row_counts = {}
        for name in "test", "val":
            size = getattr(self.config, f"{name}_size")
            separate_source = getattr(self.config, f"{name}_source") or getattr(self.source, name)
            if separate_source or self.datasets.get(name) is not None:
                if size is not None and name == "val":
                    raise ValueError(
                        f"`val_size` is {size}, but the data has validation rows already; omit it"
                    )
            elif size is not None or name == "val" or self.source.is_undivided:
                if count := _convert_to_row_count(size, row_count):
                    row_counts[name] = count
                elif name == "val":
                    raise ValueError(
                        f"`val_size` must be above 0, not {size}: validation rows are required"
                    )
        return row_counts

    def _list_classes(self, labels: Labels, holds_out_rows: bool) -> tuple[str, ...]:
        trained_order = self.history.spec.class_names if self.history.spec else ()
        class_names = self.rules.list_classes(
            labels,
            cast(Sequence[str] | None, self.config.classes),
            self.requirements.codebook_classes,
            trained_order,
        )
        if self.config.classes is None and self.rules.matches_approximately:
            labels.validate_classes(rejects_singletons=holds_out_rows)
        return class_names

    def _select_held_out_rows(
        self, targets: Tensor, row_counts: dict[str, int]
    ) -> dict[str, Tensor]:
        exposures = self._compute_exposures(targets) if self.history.seen_rows else None
        return self.rules.hold_out_rows(
            targets, self.source_groups, row_counts, self.config.split_seed, exposures
        )

    def _compute_exposures(self, targets: Tensor) -> NDArray[np.int8]:
        seen_rows = self.history.seen_rows
        exposures: NDArray[np.int8] = np.maximum.reduce(
            [
                seen_rows.get_exposures(Candidates(self.raw_train, hashes, targets.numpy()))
                for hashes in self._list_hash_variants(self.raw_train.inputs)
            ]
        )
        if not seen_rows.is_complete and exposures.min() == Exposure.TRAINED:
            raise ValueError(
                f"cannot hold out rows of {self.config.source}: the model's earlier training "
                "rows are unknown, as after a fit on custom loaders or with an older checkpoint "
                "whose source has changed. Pass unseen rows as `val_source` and `test_source` "
                "(or set `test_size` to 0), or train a new model"
            )
        return exposures

    def _list_hash_variants(self, inputs: Inputs) -> list[Hashes]:
        """List the hashes that earlier fits may have recorded for `inputs`."""
        if isinstance(inputs, ArrayInputs):
            return inputs.list_hash_variants()
        if self.history.spec is not None and not isinstance(inputs, TableInputs):
            with suppress(ValueError):  # the earlier fit's preprocessor may reject these inputs
                return [inputs.create_encoder(self.history.spec).hashes]
        return [inputs.hashes]

    def _create_spec(
        self, class_names: tuple[str, ...], targets: Tensor, train_indices: Tensor
    ) -> DataSpec:
        config, split = self.config, self.raw_train
        if reused_spec := self._reused_spec:
            input_shape, preprocessor = reused_spec.input_shape, reused_spec.preprocessor
        else:
            input_shape, preprocessor = self.rules.fit_preprocessor(split.inputs, train_indices)
        is_ordered = config.classes is not None or self.rules.are_classes_ordered(
            split.labels, class_names
        )
        spec = DataSpec(input_shape, class_names, preprocessor, is_ordered)
        if self.rules.validates_inputs:
            class_sizes = targets.bincount(minlength=len(class_names)).numpy()
            spec = replace(
                spec,
                unseen=tuple(np.flatnonzero(class_sizes == 0).tolist()),
                has_many_classes=len(class_names) >= MANY_CLASSES,
                num_rows=len(targets),
                for_pretrained=self.requirements.image_size is not None,
            )
        for name in "group", "ignore", "number_columns":
            if (columns := getattr(config, name)) not in (None, []) and spec.columns is None:
                raise ValueError(
                    f"`{name}` is {columns!r}, which names columns, but {config.source} is not a "
                    "table"
                )
        return spec.with_data_version(self._data_version).with_handwriting(config.handwriting)

    def _load_split(self, name: str) -> EncodedDataset | None:
        split = self.get_separate_split(name)
        if split is None:
            indices = self.held_out.get(name)
            return None if indices is None else self._partition.all_rows.select_rows(indices)
        dataset = split.encode_rows(self.spec)
        # For restored splits, `resolve_splits` compares `split` with the model's `seen_rows`.
        if self.rules.matches_approximately and not self.is_restored:
            candidates = _create_candidates(split, dataset)
            is_rounded_copy = self._find_rounded_training_rows(candidates)
            self._check_separate_split(name, candidates, self._training_rows, is_rounded_copy)
        return dataset

    def _read_separate_split(self, name: str) -> RawSplit | None:
        location = getattr(self.config, f"{name}_source")
        if location is None and self.datasets.get(name) is None:
            return self.source.val if name == "val" else self.source.test
        options = ReadOptions(
            self.config, self.spec, normalizes_groups=self.rules.matches_approximately
        )
        if location is None:
            return in_memory.read_split(self.datasets[name], name, options)
        source = read_source(location, options)
        split = source.train if source.is_undivided else getattr(source, name)
        if split is None and name == "val" and not (source.train and source.test):
            split = source.train or source.test
        if split is None:
            raise ValueError(f"`{name}_source` {location} has no {name} split")
        self.notes[name] = source.note
        return split

    def _check_separate_split(
        self, name: str, candidates: Candidates, seen_rows: SeenRows, is_seen: Mask | None = None
    ) -> None:
        origin, groups = candidates.split.labels.origin, candidates.split.groups
        overlap = seen_rows.measure_overlap(candidates, is_seen)
        if overlap.is_copy:
            has_source = getattr(self.config, f"{name}_source") is not None
            subject = f"`{name}_source`" if has_source else f"the {name} data"
            raise ValueError(
                f"{subject} is the training source, or largely a copy of it ({origin}). Pass "
                f"unseen rows, or omit it and hold rows out with `{name}_size`"
            )
        if groups is not None and (shared_groups := seen_rows.find_training_groups(groups.values)):
            raise ValueError(
                f"{origin} shares {names.pluralize(len(shared_groups), 'group')} with the training "
                f"rows ({names.format_list(shared_groups, 3)}); move each group into one split, "
                "or omit `group`"
            )
        if name in self.overlaps and not self.is_restored:  # keep the overlap with this fit's rows
            overlap = overlap._replace(is_seen=overlap.is_seen | self.overlaps[name].is_seen)
        self.overlaps[name] = overlap

    @property
    def _source_rows(self) -> Candidates:
        return _create_candidates(self.raw_train, self._partition.all_rows)

    @cached_property
    def _training_rows(self) -> SeenRows:
        """The subset of `seen_rows` that is cheap to compute: exact hashes and groups."""
        return SeenRows((RowSet.from_rows(self._source_rows, self.train.indices.numpy()),))

    def _find_rounded_training_rows(self, candidates: Candidates) -> Mask:
        source = self._source_rows
        hashes = np.concatenate([source.hashes, candidates.hashes])
        features = [Features(source.split.inputs), Features(candidates.split.inputs)]
        copies, originals = (hashes[rows] for rows in find_rounded_copies(features, hashes))
        if len(copies):
            copies, originals = np.r_[copies, originals], np.r_[originals, copies]
            copies = copies[isin(originals, self.train.hashes)]
        return isin(candidates.hashes, copies)


class RestoredSplits(Splits):
    """A trained model's splits, restored from `history` without refitting or resampling.

    With a `test_source`, reading `test` does not need the training source to exist.
    """

    is_restored = True

    @property
    def spec(self) -> DataSpec:
        assert self.history.spec is not None
        return self.history.spec

    def matches_model(self, spec: DataSpec, record: DataRecord | None) -> bool:
        restored = self.history.record
        has_same_rows = (record and record.fingerprints) == (restored and restored.fingerprints)
        return (has_same_rows and spec == self.spec) or super().matches_model(spec, record)

    @property
    def _reused_spec(self) -> DataSpec:
        return self.spec

    def _list_classes(self, labels: Labels, holds_out_rows: bool) -> tuple[str, ...]:
        if None in labels.find_class_indices(self.spec.class_names):
            raise ValueError(
                f"{self.config.source} has {len(labels.values):,} classes "
                f"({names.format_list(labels.values)}), but the model was trained on {self.spec}"
            )
        return self.spec.class_names

    def _select_held_out_rows(
        self, targets: Tensor, row_counts: dict[str, int]
    ) -> dict[str, Tensor]:
        record = self.history.record
        if record and record.config.holdout_options == self.config.holdout_options:
            recorded = record.held_out or {}
            if row_counts.keys() <= recorded.keys():
                # Drop out-of-range indices; `check_fingerprints` reports the changed source.
                return {name: rows[rows < len(targets)].long() for name, rows in recorded.items()}
        return super()._select_held_out_rows(targets, row_counts)

    def _create_spec(
        self, class_names: tuple[str, ...], targets: Tensor, train_indices: Tensor
    ) -> DataSpec:
        return self.spec


def _create_candidates(split: RawSplit, all_rows: EncodedDataset) -> Candidates:
    return Candidates(split, all_rows.encoder.hashes, all_rows.targets.numpy())


def _convert_to_row_count(size: float | None, row_count: int) -> int:
    if size is None:
        return max(1, round(min(row_count * _DEFAULT_HOLDOUT_FRACTION, _MAX_DEFAULT_HOLDOUT_ROWS)))
    return max(1, round(size * row_count)) if isinstance(size, float) and size else int(size)
