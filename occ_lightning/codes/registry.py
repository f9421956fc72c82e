"""The registry of named codes. To add one, extend `CodeName` and `CODES`."""

from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from occ_lightning.codes.constructions.hadamard import create_hadamard_codewords
from occ_lightning.codes.representations import (
    OneHot,
    Representation,
    create_family_representation,
    create_representation,
)
from occ_lightning.codes.validation import MAX_CLASSES, MAX_SQUARE_CLASSES
from occ_lightning.validation import validate_choice


class NamedCode(NamedTuple):
    # Takes `num_classes`, and with `has_free_length` also `num_outputs` and `seed`.
    factory: Callable[..., Representation]
    max_classes: int = MAX_CLASSES
    has_free_length: bool = False
    needs_order: bool = False  # whether the classes must be ordered


def _create_ordinal(num_classes: int) -> Representation:
    return create_representation(np.tri(num_classes, num_classes - 1, -1, dtype=np.bool_))


def _create_hadamard(num_classes: int) -> Representation:
    """Use the first rows of the smallest constructible Hadamard matrix."""
    candidates = map(create_hadamard_codewords, count(num_classes))
    codewords = next(candidate for candidate in candidates if candidate is not None)
    return create_representation(codewords[:num_classes])


def _create_max_distance(num_classes: int, num_outputs: int, seed: int) -> Representation:
    # Imported lazily, because no other code requires SciPy.
    from occ_lightning.codes.constructions.max_distance import create_max_distance_code

    return create_representation(*create_max_distance_code(num_classes, num_outputs, seed))


CodeName = Literal["one_hot", "binary", "constant_weight", "ordinal", "hadamard", "max_distance"]
CODES = {
    "one_hot": NamedCode(OneHot),
    "binary": NamedCode(partial(create_family_representation, "binary")),
    "constant_weight": NamedCode(partial(create_family_representation, "constant_weight")),
    "ordinal": NamedCode(_create_ordinal, MAX_SQUARE_CLASSES, needs_order=True),
    "hadamard": NamedCode(_create_hadamard, MAX_SQUARE_CLASSES),
    "max_distance": NamedCode(_create_max_distance, has_free_length=True),
}
LEARNT = "learnt"  # not in `CODES`, because its codewords exist only after training
CODE_NAMES = (*CODES, LEARNT)


def has_free_length(codebook: object) -> bool:
    """Return whether `codebook` names a code that takes `num_outputs`."""
    return codebook == LEARNT or (codebook in CODE_NAMES and CODES[str(codebook)].has_free_length)


def is_codebook_file(codebook: object) -> bool:
    """Return whether `codebook` is a path. A misspelled code name is not treated as a path."""
    if isinstance(codebook, str) and codebook not in CODE_NAMES:
        return bool(Path(codebook).suffix) or Path(codebook).is_file()
    return isinstance(codebook, Path)


def validate_code_name(name: object) -> str:
    try:
        return validate_choice("codebook", name, CODE_NAMES)
    except ValueError as error:
        raise ValueError(f"{error}; or a CSV file path") from None
