"""Reads, validates and migrates checkpoint files. See docs/checkpoints.md for the format."""

import io
import os
import pickle
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from lightning.pytorch.core.saving import load_hparams_from_tags_csv, load_hparams_from_yaml

from occ_lightning.codes import Codebook, validate_code_name
from occ_lightning.files import AnyPath, parse_path
from occ_lightning.migrations.checkpoint_formats import migrate_checkpoint
from occ_lightning.validation import filter_init_arguments

FORMAT_VERSION = 3
SECTION = "occ_lightning"  # this package's key in a Lightning checkpoint

Checkpoint = dict[str, Any]
type CheckpointSource = str | os.PathLike[str] | AnyPath | IO[bytes]

_COMMON_SCHEMA = {
    "state_dict": dict,
    "hyper_parameters": dict,
    SECTION: {"codebook": {"name": str, "num_classes": int}},
}
_STATE_SCHEMA = {"state_dict": {"_extra_state": torch.Tensor, "head.codewords": torch.Tensor}}
_SCHEMAS_BY_VERSION = {
    1: {SECTION: {"spec": {"preprocessing": dict}, "temperature": float}},
    2: _STATE_SCHEMA,
    3: _STATE_SCHEMA,
}
_INVALID_SCHEMA = {SECTION: {"format_version": type(None)}}
_DATA_RECORD_SCHEMA = {"settings": dict, "fingerprints": {"train": str, "val": str}}
_CORRUPTION_ERRORS = zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, ValueError, OSError


def read_checkpoint(source: CheckpointSource, map_location: Any = "cpu") -> Checkpoint:
    """Read and migrate a checkpoint from a path, a URL or a binary file object."""
    checkpoint = read_tensor_file(source, map_location)
    get_section(checkpoint, str(source))
    return checkpoint


def read_tensor_file(source: CheckpointSource, map_location: Any = "cpu") -> Checkpoint:
    """Read a `torch.save` file without importing modules or executing pickled code."""
    if not hasattr(source, "read"):
        if not (path := parse_path(source)).is_file():
            raise FileNotFoundError(f"checkpoint file not found: {source}")
        context: Any = path.open("rb")
    else:
        context = nullcontext(io.BytesIO(source.read()))  # a stream may not be seekable
    with context as file:
        try:
            # `torch.load` ignores the archive's checksums, and would return corrupt weights.
            with zipfile.ZipFile(file) as archive:
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile
            file.seek(0)
            content: Checkpoint = torch.load(file, map_location=map_location, weights_only=True)
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"{source} is not an occ_lightning checkpoint: it contains pickled objects "
                "that would run code"
            ) from error
        except _CORRUPTION_ERRORS as error:
            raise ValueError(f"{source} is corrupt, or is not a checkpoint") from error
    return content


def read_hparams_file(path: str | Path) -> dict[str, Any]:
    if not parse_path(path).is_file():  # Lightning's readers would only warn
        raise FileNotFoundError(f"`hparams_file` not found: {path}")
    is_csv = str(path).lower().endswith(".csv")
    return load_hparams_from_tags_csv(path) if is_csv else load_hparams_from_yaml(path, False)


def get_section(checkpoint: Any, origin: str = "the checkpoint") -> dict[str, Any]:
    """Validate `checkpoint`, migrate it in place, and return its `SECTION` entry."""
    section = checkpoint.get(SECTION) if isinstance(checkpoint, dict) else None
    if not isinstance(section, dict) or not isinstance(section.get("format_version"), int):
        raise ValueError(f"{origin} was not written by occ_lightning")
    if section["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{origin} has format version {section['format_version']}, and this occ_lightning "
            f"reads up to {FORMAT_VERSION}; upgrade occ_lightning"
        )
    for schema in (
        _COMMON_SCHEMA,
        _SCHEMAS_BY_VERSION.get(section["format_version"], _INVALID_SCHEMA),
    ):
        _validate_schema(checkpoint, schema, "content", origin)
    if section.get("data") is not None:
        _validate_schema(section["data"], _DATA_RECORD_SCHEMA, "data", origin)
    migrate_checkpoint(checkpoint, section)
    return section


def get_stored_codebook(checkpoint: Checkpoint) -> Codebook:
    stored, state = checkpoint[SECTION]["codebook"], checkpoint["state_dict"]
    codewords, matrix = state["head.codewords"].cpu().numpy(), None
    if len(codewords) and not stored.get("family"):
        matrix = np.unpackbits(codewords, axis=1, count=stored["num_outputs"])
    return Codebook.from_dict({**stored, "matrix": matrix})


def get_init_arguments(
    model_class: type, checkpoint: Checkpoint, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments that recreate the checkpoint's model as a `model_class`.

    A class name in the checkpoint is only compared, never imported.
    """
    section, hparams = get_section(checkpoint), checkpoint["hyper_parameters"]
    subclass_name = section.get("subclass")
    hint = "On the command line, pass the run's config.yaml as `config`"
    if subclass_name not in (None, *(base.__name__ for base in model_class.__mro__)):
        raise ValueError(
            f"the checkpoint is of {subclass_name}, not {model_class.__name__}; load it with that "
            f"class. {hint}"
        )
    needs_backbone = not section["has_own_backbone"] and not subclass_name
    if needs_backbone and not isinstance(overrides.get("backbone"), torch.nn.Module):
        raise ValueError(
            "the checkpoint contains the weights of a custom backbone, but not its code; "
            f"pass a module of the same architecture as `backbone`. {hint}"
        )
    arguments = filter_init_arguments(model_class, hparams)
    if not subclass_name and (unknown_names := hparams.keys() - arguments.keys()):
        raise ValueError(
            f"the checkpoint has the model option {min(unknown_names)!r}, which this version does "
            "not support; upgrade occ_lightning"
        )
    if "codebook" in hparams:
        validate_code_name(hparams["codebook"])  # a checkpoint must not name a file to read
    else:
        stored_codebook = {"codebook": get_stored_codebook(checkpoint)}
        arguments |= filter_init_arguments(model_class, stored_codebook)
    return arguments | dict(overrides)


def replace_head_state(checkpoint: Checkpoint, head_state: dict[str, Any]) -> dict[str, Any]:
    """Replace the `head.*` entries of the state_dict, and return the previous entries."""
    state = checkpoint["state_dict"]
    previous = {key: state.pop(key) for key in list(state) if key.startswith("head.")}
    state.update(head_state)
    return previous


def prepare_resume(checkpoint: Checkpoint) -> None:
    """Restore the unrounded head that the optimizer trains, and correct the loop counters."""
    if head_state := get_section(checkpoint).pop("real_valued_head", None):
        replace_head_state(checkpoint, head_state)
    with suppress(KeyError):  # a weights-only checkpoint has no counters
        _normalize_loop_progress(checkpoint["loops"]["fit_loop"])


def _normalize_loop_progress(fit_loop: dict[str, Any]) -> None:
    """Mark the epoch as completed if no batches remain, and otherwise as running.

    Lightning counts an epoch that `max_steps` or `max_time` interrupted as processed, and counts
    a finished epoch as completed only after the checkpoint is written. In either case a resume
    would draw batches from another epoch's permutation.
    """
    epochs, batches = fit_loop["epoch_progress"], fit_loop["epoch_loop.batch_progress"]
    current = batches["current"]
    if not current["ready"] or epochs["total"]["ready"] > epochs["total"]["started"]:
        return
    is_finished = batches["is_last_batch"] and current["processed"] == current["ready"]
    for counts in epochs["total"], epochs["current"]:
        counts["completed"] = counts["processed"] = counts["started"] - (not is_finished)
    if is_finished:
        batches["total"]["completed"] = batches["total"]["processed"]
        batches.update(current=dict.fromkeys(current, 0), is_last_batch=False)


def _validate_schema(value: Any, schema: Any, name: str, origin: str) -> None:
    """Raise unless `value` matches `schema`, which is a type or a dict of schemas by key."""
    if not isinstance(value, dict if isinstance(schema, dict) else schema):
        raise ValueError(f"{origin} is corrupt: its entry {name!r} is missing or malformed")
    if isinstance(schema, dict):
        for key, entry_schema in schema.items():
            _validate_schema(value.get(key), entry_schema, key, origin)
