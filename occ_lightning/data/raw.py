"""The types that readers return: inputs and labels before splitting and preprocessing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray
from torch import Tensor

from occ_lightning.data.config import DataConfig
from occ_lightning.data.dataset import EncodedDataset, Encoder
from occ_lightning.data.duplicates import Indices, group_rows
from occ_lightning.data.hashing import Hashes
from occ_lightning.data.labels import Labels
from occ_lightning.data.spec import DATA_VERSION, LEGACY_DATA_VERSION, DataSpec, Preprocessor
from occ_lightning.tables import TextColumn


@dataclass(frozen=True)
class ReadOptions:
    """The options that every reader receives.

    Attributes:
        config: The data module's config.
        spec: The spec that the inputs must match, or None to infer one from the data.
        validate_inputs: Whether to drop or reject columns that leak the label, such as row indices.
        data_version: The version of the parsing rules. `spec.data_version` takes precedence.
        normalizes_groups: Whether equivalent group values, such as "7" and "7.0", are merged.
    """

    config: DataConfig
    spec: DataSpec | None = None
    validate_inputs: bool = True
    data_version: int = DATA_VERSION
    normalizes_groups: bool = True

    @property
    def is_legacy(self) -> bool:
        return self.spec.is_legacy if self.spec else self.data_version <= LEGACY_DATA_VERSION


class Inputs(Protocol):
    """The interface shared by arrays, tables, image files and torch Datasets."""

    def __len__(self) -> int: ...

    @property
    def hashes(self) -> Hashes:
        """One hash per row. Rows with equal inputs have equal hashes."""

    def iter_feature_columns(self) -> Iterable[NDArray[Any]]:
        """Return one array of values per feature, or no arrays if the inputs are images."""

    def fit_preprocessor(self, rows: Tensor) -> tuple[tuple[int, ...], Preprocessor]:
        """Return the input shape and a preprocessor fitted to the row indices in `rows`."""

    def create_encoder(self, spec: DataSpec, training: bool = False) -> Encoder:
        """Return an encoder for `spec`. It is deterministic unless `training` is true."""


@dataclass(frozen=True)
class RawSplit:
    """The inputs, labels and optional group column of one split."""

    inputs: Inputs
    labels: Labels
    groups: TextColumn | None = None

    def compute_row_groups(self) -> Indices:
        """Return a group index per row, shared by duplicates and by rows with equal `groups`."""
        group_codes = None if self.groups is None else self.groups.codes
        return group_rows(self.inputs.hashes, self.inputs.iter_feature_columns(), group_codes)

    def encode_rows(self, spec: DataSpec) -> EncodedDataset:
        targets = self.labels.encode_targets(spec.class_names, "the training data")
        return EncodedDataset.from_encoder(self.inputs.create_encoder(spec), targets, spec)


@dataclass(frozen=True)
class RawDataset:
    """The splits that a source contains.

    Attributes:
        note: The reader's message for the data summary, such as which files were skipped.
        is_undivided: Whether the source has no predefined splits, so `train` contains every row.
    """

    train: RawSplit | None
    test: RawSplit | None = None
    val: RawSplit | None = None
    note: str = ""
    is_undivided: bool = False


@dataclass(frozen=True)
class UnlabeledInputs:
    """Prediction inputs.

    Attributes:
        ids: One identifier per row, which is written to the prediction file.
        note: The reader's message for the user, such as which files were skipped.
        id_name: The name of the column that `ids` was read from, if there is one.
    """

    inputs: Inputs
    ids: Sequence[object]
    note: str = ""
    id_name: str | None = None
