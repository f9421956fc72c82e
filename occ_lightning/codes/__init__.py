"""`Codebook`, its storage formats, and the constructions of the standard and learned codes."""

from occ_lightning.codes.codebook import Codebook
from occ_lightning.codes.registry import (
    CODE_NAMES,
    CODES,
    LEARNT,
    has_free_length,
    is_codebook_file,
    validate_code_name,
)
from occ_lightning.codes.validation import (
    MAX_OUTPUTS,
    validate_assignment_size,
    validate_code_length,
)

__all__ = [
    "CODES",
    "CODE_NAMES",
    "LEARNT",
    "MAX_OUTPUTS",
    "Codebook",
    "has_free_length",
    "is_codebook_file",
    "validate_assignment_size",
    "validate_code_length",
    "validate_code_name",
]
