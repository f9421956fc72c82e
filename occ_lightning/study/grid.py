"""The grid of configurations that a study compares."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count, product
from pathlib import Path
from typing import Any

import numpy as np

from occ_lightning.codes import (
    LEARNT,
    Codebook,
    has_free_length,
    is_codebook_file,
    validate_code_name,
)
from occ_lightning.data import DataSpec
from occ_lightning.models.config import LEARNT_OUTPUTS, check_code_order
from occ_lightning.names import match_class_names
from occ_lightning.ops.options import ACTIVATIONS, LOSSES
from occ_lightning.validation import validate_choice, validate_integer

CodeChoice = str | Path | Codebook
_DEFAULT_BASELINE = ("one_hot", "ce", "softmax")


@dataclass(frozen=True)
class Code:
    """One value of the grid's codebook axis.

    Attributes:
        label: The display name, which is unique within the study.
        codebook: The codewords, in the data's class order; a placeholder for a learnt code.
        digest: Identifies the codewords in stored file names, so its definition must not change.
        standard_name: The name from which `CodeClassifier` can build this code, if there is one.
        path: The file that the codebook was read from, if any.
        learnt_options: The `CodeClassifier` options of a learnt code; otherwise empty.
    """

    label: str
    codebook: Codebook
    digest: str
    standard_name: str | None
    path: Path | None = None
    learnt_options: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def num_outputs(self) -> int:
        learnt_length = self.learnt_options.get("bits") or self.learnt_options.get("num_outputs")
        return learnt_length or self.codebook.num_outputs


@dataclass(frozen=True)
class Configuration:
    """One cell of the grid.

    With `is_median`, it scores the runs of the otherwise equal cell with the median decoder.
    """

    code: Code
    loss: str
    activation: str
    is_median: bool = False

    @property
    def columns(self) -> dict[str, Any]:
        """The columns that identify this configuration in runs.csv and summary.csv."""
        return {
            "codebook": self.code.label,
            "loss": self.loss,
            "activation": self.activation,
            "decoder": "median" if self.is_median else "default",
        }

    @property
    def names(self) -> tuple[str, ...]:
        return self.code.label, self.loss, self.activation, *(["median"] if self.is_median else [])

    def __str__(self) -> str:
        return " ".join(self.names)


def to_unique_list(values: Any) -> list[Any]:
    """Convert a scalar or an iterable to a list without duplicates, preserving order."""
    is_collection = isinstance(values, Iterable) and not isinstance(values, str)
    return list(dict.fromkeys(values)) if is_collection else [values]


def get_listed_classes(choices: Sequence[Any]) -> tuple[str, ...]:
    """Return the longest `class_names` in `choices`, which must be a superset of every other.

    Every run is trained with these classes, including runs whose codebook lists none.
    """
    codebooks = (Codebook.from_file(x) if is_codebook_file(x) else x for x in choices)
    name_lists = [x.class_names for x in codebooks if isinstance(x, Codebook) and x.class_names]
    longest_list = max(name_lists, key=len, default=())
    for class_names in name_lists:
        match_class_names(longest_list, class_names, "one codebook", "another")
    return longest_list


def create_codes(
    choices: Sequence[CodeChoice], lengths: Sequence[int], spec: DataSpec, bits: int | None = None
) -> list[Code]:
    """Create a code for each of `choices`, and for each of `lengths` if it takes `num_outputs`."""
    if bits is not None and LEARNT not in choices:
        raise ValueError(
            f"`model.bits` is {bits}, which requires learnt among `codebooks`, got {choices}"
        )
    if lengths and not any(map(has_free_length, choices)):
        raise ValueError(
            f"`num_outputs` is {lengths}, which requires max_distance or learnt among "
            f"`codebooks`, got {choices}"
        )
    codes: dict[str, Code] = {}
    for choice in choices:
        for length in lengths if lengths and has_free_length(choice) else [None]:
            if choice == LEARNT:
                code = _create_learnt_code(length or LEARNT_OUTPUTS, bits, len(spec.class_names))
            else:
                code = _create_fixed_code(choice, length, spec)
            label = _get_unique_label(code, codes)
            codes[label] = replace(code, label=label)
    return list(codes.values())


def _get_unique_label(code: Code, codes_by_label: dict[str, Code]) -> str:
    """Return a label that is absent from `codes_by_label`, or maps to the codewords of `code`."""
    qualified_labels = [f"{code.path.parent.name}/{code.label}"] if code.path else []
    numbered_labels = (f"{code.label} ({number})" for number in count(2))
    labels = chain([code.label], qualified_labels, numbered_labels)
    return next(label for label in labels if codes_by_label.get(label, code).digest == code.digest)


def _create_learnt_code(length: int, bits: int | None, class_count: int) -> Code:
    suffix = f"_to_{bits}_bits" if bits else ""
    label = f"{LEARNT}_{validate_integer('num_outputs', length, 1)}{suffix}"
    digest = hashlib.sha256(f"{class_count} {label}".encode()).hexdigest()[:16]
    options = {"codebook": LEARNT, "num_outputs": length, "bits": bits}
    return Code(label, Codebook.one_hot(class_count), digest, LEARNT, learnt_options=options)


def _create_fixed_code(choice: CodeChoice, length: int | None, spec: DataSpec) -> Code:
    class_count, is_standard, path = len(spec.class_names), False, None
    if isinstance(choice, Codebook):
        label, codebook = choice.name, choice
        is_standard = choice.name == "one_hot" and choice.is_one_hot
    elif is_codebook_file(choice):
        label, codebook, path = Path(choice).stem, Codebook.from_file(choice), _resolve_path(choice)
    else:
        check_code_order(validate_code_name(choice), spec)
        codebook = Codebook.named(str(choice), class_count, spec.class_names, num_outputs=length)  # type: ignore[arg-type]
        is_standard = True
        label = f"{choice}_{length}" if length else str(choice)
    try:
        codebook = codebook.for_classes(spec.class_names)
    except ValueError as error:
        raise ValueError(f"{path or label}: {error}") from error
    if codebook.num_classes != class_count:
        raise ValueError(
            f"The codebook {label} has {codebook.num_classes} classes, but the data has {spec}"
        )
    digest = hashlib.sha256(f"{class_count}x{codebook.num_outputs}".encode())
    if not codebook.is_one_hot:
        digest.update(np.packbits(codebook.representation.unpack_bits()).tobytes())
    standard_name = codebook.name if is_standard else None
    return Code(label, codebook, digest.hexdigest()[:16], standard_name, path)


def _resolve_path(path: str | Path) -> Path:
    return Path(path).expanduser().resolve()


def create_grid(
    codes: Sequence[Code], losses: Sequence[str], activations: Sequence[str]
) -> list[Configuration]:
    """Return all combinations except sigmoid with target_mse or a learnt code.

    The excluded combinations are undefined.
    """
    grid = [
        Configuration(
            code,
            validate_choice("loss", loss, LOSSES),
            validate_choice("activation", activation, ACTIVATIONS),
        )
        for code, loss, activation in product(codes, losses, activations)
        if activation != "sigmoid" or not (loss == "target_mse" or code.learnt_options)
    ]
    if not grid:
        raise ValueError(
            f"`codebooks` {[code.label for code in codes]}, `losses` {losses} and `activations` "
            f"{activations} have no valid combination; sigmoid excludes target_mse and learnt"
        )
    return grid


def find_baseline(grid: Sequence[Configuration], names: Sequence[str]) -> Configuration:
    """Return the configuration that matches all `names` and is closest to the default baseline."""
    candidates = [
        candidate
        for candidate in grid
        if all(x in candidate.names or _resolve_path(x) == candidate.code.path for x in names)
    ]
    if not candidates:
        raise ValueError(
            f"`baseline` {' '.join(map(str, names))} matches no configuration; "
            f"expected one of {', '.join(map(str, grid))}"
        )
    return max(
        candidates, key=lambda x: [a == b for a, b in zip(x.names, _DEFAULT_BASELINE, strict=False)]
    )
