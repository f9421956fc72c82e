"""The batch-indexed torch Dataset of encoded inputs and class indices."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from occ_lightning.data.hashing import Hashes
from occ_lightning.data.spec import DataSpec

Batch = tuple[Tensor, Tensor]


class Encoder(Protocol):
    """Maps a tensor of row indices to a batch of network inputs."""

    def __call__(self, rows: Tensor) -> Tensor: ...

    @property
    def hashes(self) -> Hashes:
        """One hash per row. Rows with equal inputs have equal hashes."""

    @property
    def checksums(self) -> NDArray[Any]:
        """One platform-independent checksum per row, for `EncodedDataset.fingerprint`."""


@dataclass(frozen=True, eq=False)
class EncodedDataset(Dataset[Batch]):
    """A Dataset whose `__getitem__` takes a tensor of indices and returns a whole batch."""

    encoder: Encoder
    indices: Tensor  # shape (row_count,); row indices into `encoder`
    targets: Tensor  # shape (row_count,); indices into `spec.class_names`
    spec: DataSpec

    @classmethod
    def from_encoder(cls, encoder: Encoder, targets: Tensor, spec: DataSpec) -> EncodedDataset:
        return cls(encoder, torch.arange(len(targets)), targets, spec)

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, indices: Tensor) -> Batch:
        return self.encoder(self.indices[indices]), self.targets[indices]

    def select_rows(self, indices: Tensor) -> EncodedDataset:
        return replace(self, indices=self.indices[indices], targets=self.targets[indices])

    @property
    def inputs(self) -> Tensor:
        """The encoded inputs of all rows, as one tensor."""
        return self.encoder(self.indices)

    @property
    def hashes(self) -> Hashes:
        indices: NDArray[np.int64] = self.indices.numpy()
        return self.encoder.hashes[indices]

    @cached_property
    def fingerprint(self) -> str:
        """SHA-256 of the checksums and targets. Checkpoints store it, so it must never change."""
        digest = hashlib.sha256(self.encoder.checksums[self.indices.numpy()].data)
        digest.update(self.targets.numpy().astype("<i8", copy=False).data)
        return digest.hexdigest()
