"""Converts a checkpoint of format 1 or 2 to the current format, in place."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from occ_lightning.codes import Codebook
from occ_lightning.data import DataRecord, RowSet, SeenRows
from occ_lightning.migrations.data_formats import migrate_spec
from occ_lightning.models.extra_state import ExtraState, convert_bytes_to_tensor


def migrate_checkpoint(checkpoint: dict[str, Any], section: dict[str, Any]) -> None:
    if section["format_version"] == 1:
        _migrate_format_1(checkpoint, section)
    if section["format_version"] == 2:
        _migrate_format_2(checkpoint, section)


def _migrate_format_1(checkpoint: dict[str, Any], section: dict[str, Any]) -> None:
    spec, codebook = migrate_spec(section.pop("spec")), Codebook.from_dict(section["codebook"])
    hparams, state = checkpoint["hyper_parameters"], checkpoint["state_dict"]
    # In format 1, `head` was a Sequential of the neck's layers followed by the output layer.
    output_prefix = f"head.{1 + 3 * hparams.get('head_depth', 2)}."
    for key in [key for key in state if key.startswith("head.")]:
        new_key = key.replace(output_prefix, "head.linear.")
        state[new_key if new_key != key else key.replace("head", "neck", 1)] = state.pop(key)
    state["head.codewords"] = codebook.packed_bits
    state["_extra_state"] = convert_bytes_to_tensor(json.dumps(spec.to_dict()).encode())
    state["head.temperature"] = torch.tensor(section.pop("temperature"), dtype=torch.float64)
    section["codebook"] = codebook.to_dict() | {"matrix": None}

    has_builtin_backbone = section["has_own_backbone"] = hparams.get("backbone") != "custom"
    if has_builtin_backbone:
        # Convolution weights were channels-last, and a fused optimizer indexes raw memory.
        for optimizer_state in checkpoint.get("optimizer_states", ()):
            for moments in optimizer_state["state"].values():
                moments |= {
                    name: x.contiguous() for name, x in moments.items() if torch.is_tensor(x)
                }
    else:
        del hparams["backbone"]
    if hparams.get("codebook") in ("custom", "learnt"):
        del hparams["codebook"]
    # Format 1 stored both `channels` and `hidden`, although a backbone uses at most one.
    is_cnn = len(spec.input_shape) == 3 and hparams.get("backbone") != "mlp"
    for name, is_used in ("channels", is_cnn), ("hidden", not is_cnn):
        if not (is_used and has_builtin_backbone):
            hparams[name] = None
    hparams.update(dropout=0.0, num_bins=0)
    if "score" in (run := section.get("run", {})):
        run["scores"] = dict(zip(("error", "ce"), run.pop("score"), strict=True))
    section["format_version"] = 2


def _migrate_format_2(checkpoint: dict[str, Any], section: dict[str, Any]) -> None:
    state, data_record, row_set = checkpoint["state_dict"], None, RowSet()
    if (data := section.get("data")) is not None:
        data_record = DataRecord.from_dict(data)
        row_set = RowSet(data_record.fingerprints["train"] or "")
        if sample := data.pop("training_hashes", None):
            row_set = replace(
                row_set,
                hashes=sample["hashes"].cpu().numpy().view(np.uint64),
                hash_limit=int(sample["limit"], 16),
                checksum=int(sample["checksum"], 16),
            )
    extra_state = ExtraState.from_tensor(state["_extra_state"])
    state["_extra_state"] = replace(
        extra_state, data_record=data_record, seen_rows=SeenRows((row_set,))
    ).to_tensor()
    # Format 2 evaluated unrounded codewords regardless of `bits`; keep its predictions.
    section.update(format_version=3, keeps_real_codewords=not len(state["head.codewords"]))
