"""The record of the training data that a checkpoint stores, to rebuild and verify the splits."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import torch
from torch import Tensor

from occ_lightning.data.config import DataConfig

SPLIT_NAMES = ("train", "val", "test")


@dataclass(frozen=True, eq=False)
class DataRecord:
    """Identifies the data of one fit.

    Attributes:
        config: The data module's options.
        fingerprints: A digest of each split, or None where there is no such split.
        held_out: The source indices of the "val" and "test" rows that were held out. None in a
            format 1 checkpoint, which stored only `config.split_seed`.
    """

    config: DataConfig
    fingerprints: dict[str, str | None]
    held_out: dict[str, Tensor] | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "settings": asdict(self.config),
            "fingerprints": self.fingerprints,
            "held_out": self.held_out,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> DataRecord:
        option_names = {field.name for field in fields(DataConfig)}
        if unknown_names := stored["settings"].keys() - option_names:
            raise ValueError(
                f"the checkpoint has the data option {min(unknown_names)!r}, which this version "
                "does not support; upgrade occ_lightning"
            )
        if held_out := stored.get("held_out"):
            held_out = {name: torch.as_tensor(rows).int().cpu() for name, rows in held_out.items()}
        return cls(DataConfig(**stored["settings"]), stored["fingerprints"], held_out)
