"""Reads study directories of format 1 (release 0.1.0) and format 2 (release 0.2.0).

The settings, digests and codewords computed here are compared with stored ones, so they must never
change.
"""

import hashlib
import inspect
import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from occ_lightning.codes import CODES, Codebook, has_free_length, is_codebook_file
from occ_lightning.codes.class_tables import read_attributes
from occ_lightning.data import (
    IN_MEMORY_SOURCE,
    ClassificationDataModule,
    DataRequirements,
    DataSpec,
    SplitRules,
)
from occ_lightning.migrations.data_formats import Format1Rules, Format2Rules
from occ_lightning.migrations.run_config import DEFAULT_LAYER_SIZES, find_obsolete_options
from occ_lightning.models.backbones import BACKBONE_NAMES
from occ_lightning.names import canonicalize_label, match_class_names, pluralize, sort_labels
from occ_lightning.tables import Table
from occ_lightning.tables.writing import unescape_formula

Settings = dict[str, dict[str, Any]]  # the groups of study.json
CodeFactory = Callable[..., list[Any]]  # `study.grid.create_codes`, which is in a higher layer


class StudyMigration:
    """The identity conversion, for the current format. Subclasses convert older formats.

    Attributes:
        split_rules: The splitting algorithms that the stored runs used.
        read_only_reason: Why no run can be added to the directory, or None.
    """

    split_rules = SplitRules()
    read_only_reason: str | None = None

    def __init__(self, directory: Path = Path()) -> None:
        self.directory = directory

    def reconstruct_options(self, settings: Settings) -> dict[str, Any]:
        """Return the inferred options if the format has no options.json, or else {}."""
        return {}

    def migrate_inputs(
        self, options: Mapping[str, Any], data: ClassificationDataModule, create_codes: CodeFactory
    ) -> dict[str, Any]:
        """Validate and adapt `data` in place, and return the `StudyConfig` options to replace."""
        return {}

    def convert_settings(
        self, settings: Settings, digested_options: Settings, data: ClassificationDataModule
    ) -> Settings:
        """Return `settings` as this format stores them, for comparison with study.json.

        `digested_options` has the original values of the settings that may be digests, by group.
        """
        return settings


_RUN_KEY_PATTERN = re.compile(
    r"(?P<code>\w+)-(?P<loss>\w+)-(?P<activation>\w+)-lr(?P<lr>.+)-(?:seed(?P<seed>\d+)|tuning)"
)
# Model options that were added after format 1, with the values that reproduce its behavior.
_ADDED_MODEL_OPTIONS = {
    "dropout": 0.0,
    "num_bins": 0,
    "convs_per_stage": 1,
    "freeze_backbone": False,
    "backbone_lr": None,
}


class Format1Migration(StudyMigration):
    split_rules = Format1Rules()
    read_only_reason = (
        "new runs would not match those of release 0.1.0, which split, scaled and calibrated "
        "differently"
    )

    def reconstruct_options(self, settings: Settings) -> dict[str, Any]:
        """Infer the options from `settings`, the run keys and recommended.yaml."""
        data = {"source": IN_MEMORY_SOURCE} | self._load_data_options() | settings["data"]
        if data["source"] == "PATH_TO_YOUR_DATA":
            data["source"] = IN_MEMORY_SOURCE
        model = settings["model"] | _ADDED_MODEL_OPTIONS
        if model["backbone"] not in BACKBONE_NAMES:  # the digest of a custom module
            model = {x: model[x] for x in model if x not in ("backbone", *DEFAULT_LAYER_SIZES)}
        runs = self._parse_run_keys()
        tuned_lrs = sorted({float(run["lr"]) for run in runs if run["seed"] is None})
        if (lrs := {float(run["lr"]) for run in runs}) and model["lr"] not in lrs:
            model["lr"] = min(lrs)
        seed_counts = Counter(
            run.group("code", "loss", "activation", "lr") for run in runs if run["seed"]
        )
        return {
            "data": data,
            "model": {name: x for name, x in model.items() if not (tuned_lrs and name == "lr")},
            "trainer": {name: x for name, x in settings["trainer"].items() if name != "callbacks"},
            "losses": sorted({run["loss"] for run in runs}) or None,
            "activations": sorted({run["activation"] for run in runs}, reverse=True) or None,
            "seeds": min(seed_counts.values(), default=None),
            "lrs": tuned_lrs or None,
            "monitor": "error",
            "folds": 1,
        }

    def migrate_inputs(
        self, options: Mapping[str, Any], data: ClassificationDataModule, create_codes: CodeFactory
    ) -> dict[str, Any]:
        metric, fold_count = options["metric"] or "error", options["folds"]
        if metric not in ("error", "balanced_accuracy", "macro_f1") or fold_count != 1:
            raise ValueError(
                f"The study in {self.directory} is from release 0.1.0, which stored predicted "
                "classes for one split and no probabilities; use a different `out` for `metric` "
                f"{metric} with `folds` {fold_count}"
            )
        # study.json omits the image options, so they are checked against recommended.yaml.
        saved_options = self._load_data_options()
        for name in ("image_size", "handwriting") if saved_options else ():
            if (saved := saved_options.get(name)) != (current := getattr(data.config, name)):
                raise ValueError(
                    f"The study in {self.directory} was created with data.{name} {saved!r}, not "
                    f"{current!r}; use the same value, or a different `out`"
                )
        data.prepare_splits(DataRequirements(rules=self.split_rules, is_shared=True))
        model = options["model"] or {}
        obsolete_names = find_obsolete_options(model, lambda: data.spec.input_shape)
        overrides = {"model": {name: x for name, x in model.items() if name not in obsolete_names}}
        if options["codebooks"] is None:
            overrides |= self._find_codebooks(data.spec, create_codes)
        return overrides

    def convert_settings(
        self, settings: Settings, digested_options: Settings, data: ClassificationDataModule
    ) -> Settings:
        model = {
            name: DEFAULT_LAYER_SIZES.get(name) if value is None else value
            for name, value in settings["model"].items()
            if (name, value) not in _ADDED_MODEL_OPTIONS.items()
        }
        digests = {
            group: {name: _digest_object(value) for name, value in options.items()}
            for group, options in digested_options.items()
        }
        return {
            "rows": {x: data.splits.compute_fingerprint(x) for x in settings["rows"]},
            "data": {"batch_size": data.batch_size, "distortion": data.distortion},
            "model": model | digests["model"],
            "trainer": digests["trainer"],
            "run": {},
        }

    def _find_codebooks(self, spec: DataSpec, create_codes: CodeFactory) -> dict[str, Any]:
        """Return `codebooks` and `num_outputs` for the stored runs whose code can be rebuilt."""
        table_path = self.directory / "runs.csv"
        table = table_path.read_text("utf-8") if table_path.is_file() else ""
        lengths = sorted({int(length) for length in re.findall(r"(?m)^max_distance_(\d+),", table)})
        unmatched_digests, choices = {run["code"] for run in self._parse_run_keys()}, []
        for choice in *CODES, *sorted(self.directory.glob("codebook_*.csv")):
            with suppress(ValueError):  # the code does not support the data's classes
                codes = create_codes([choice], lengths if has_free_length(choice) else [], spec)
                if digests := unmatched_digests & {code.digest for code in codes}:
                    choices.append(choice)
                    unmatched_digests -= digests
        if unmatched_digests:
            warnings.warn(
                f"{self.directory} also has runs of "
                f"{pluralize(len(unmatched_digests), 'codebook file')}; to report them, list all "
                "of the study's codebooks in `codebooks`",
                stacklevel=1,
            )
        return {"codebooks": choices, "num_outputs": lengths}

    def _parse_run_keys(self) -> list[re.Match[str]]:
        paths = self.directory.glob("runs/*.json")
        return [match for path in paths if (match := _RUN_KEY_PATTERN.fullmatch(path.stem))]

    def _load_data_options(self) -> dict[str, Any]:
        """Return the data options of recommended.yaml, the only file that records the source."""
        path = self.directory / "recommended.yaml"
        config = yaml.safe_load(path.read_bytes()) if path.is_file() else None
        return dict((config or {}).get("data", {}))


def _digest_object(value: Any) -> Any:
    """Return a JSON value: a scalar unchanged, or "ClassName digest" of an object's state."""
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return list(map(_digest_object, value))
    if isinstance(value, torch.nn.Module):
        digest = hashlib.sha256(repr(value).encode())
        for weights in value.state_dict().values():
            digest.update(weights.detach().cpu().double().numpy().tobytes())
    else:
        digest = hashlib.sha256(_format_state(value).encode())
    return f"{type(value).__name__} {digest.hexdigest()[:16]}"


def _format_state(value: Any, max_depth: int = 4) -> str:
    """Return a recursive `repr` without memory addresses, which differ between processes."""
    if inspect.isroutine(value) or inspect.isclass(value):
        return str(value.__qualname__)
    members = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    if members is None or isinstance(value, torch.Tensor) or not max_depth:
        return re.sub(" at 0x[0-9a-fA-F]+", "", repr(value))
    return repr({name: _format_state(member, max_depth - 1) for name, member in members.items()})


_BOOLEANS = {"true": 1, "false": 0}


class Format2Migration(StudyMigration):
    """Format 2 one-hot encoded every non-binary column of an attributes file."""

    split_rules = Format2Rules()

    def migrate_inputs(
        self, options: Mapping[str, Any], data: ClassificationDataModule, create_codes: CodeFactory
    ) -> dict[str, Any]:
        choices = options["codebooks"]
        return {"codebooks": choices and [self._resolve_codebook(choice) for choice in choices]}

    def _resolve_codebook(self, choice: Any) -> Any:
        """Return the stored codebook that was encoded from the file `choice`, or else `choice`."""
        if isinstance(choice, Codebook) or not is_codebook_file(choice):
            return choice
        source = Path(choice).expanduser()
        for path in sorted(self.directory.glob("codebooks/*/*.csv")):
            with suppress(ValueError, OSError):  # the current reader reports an invalid `source`
                if path.stem == source.stem and path != source and _is_encoded_from(path, source):
                    return path
        return choice


def _is_encoded_from(path: Path, source: Path) -> bool:
    codebook = Codebook.from_csv(path)
    class_names, bits = _encode_attributes(read_attributes(source))
    row_indices = match_class_names(codebook.class_names or (), class_names, str(path), str(source))
    return np.array_equal(bits[row_indices], codebook.representation.unpack_bits())


def _encode_attributes(table: Table) -> tuple[list[str], np.ndarray]:
    blocks = []
    for column in range(1, len(table.names)):
        values, codes = table.read_texts(column)
        bits = [_BOOLEANS.get(x.lower(), canonicalize_label(x.replace(",", "."))) for x in values]
        if all(bit in (0, 1) for bit in bits):
            blocks.append(np.array([bit == 1 for bit in bits])[codes, None])
            continue
        spellings = {canonicalize_label(x): x for x in sorted(values, reverse=True) if x}
        by_casefold = {value.casefold(): value for value in spellings.values()}
        categories = [canonicalize_label(by_casefold[x]) for x in sort_labels(list(by_casefold))]
        output_indices = {category: index for index, category in enumerate(categories)}
        indices = np.array([output_indices.get(canonicalize_label(value), -1) for value in values])
        blocks.append(indices[codes, None] == np.arange(len(categories)))
    values, codes = table.read_texts(0)
    return [unescape_formula(values[code]) for code in codes], np.concatenate(blocks, axis=1)
