"""The length, distance and distance bound of each standard code for a class count."""

from collections.abc import Iterator, Sequence

from occ_lightning.codes import CODES, Codebook, validation
from occ_lightning.codes.constructions import max_distance
from occ_lightning.codes.constructions.bounds import compute_distance_bound
from occ_lightning.codes.packed import compute_min_length

_MAX_CLASSES_FOR_DEFAULT_LENGTHS = 20_000
_DEFAULT_LENGTHS = (8, 16, 32, 64)


def summarize_codes(
    num_classes: int, num_outputs: int | None, seed: int
) -> Iterator[tuple[str, int, int, int]]:
    """Yield the name, length, distance and distance bound of each code for `num_classes`.

    `max_distance` is built with `num_outputs` outputs, or if that is None at default lengths.
    """
    min_length = compute_min_length(validation.validate_class_count(num_classes))
    lengths: Sequence[int | None] = ()
    if num_outputs is not None:
        lengths = [validation.validate_code_length(num_outputs, num_classes)]
        max_distance.validate_code_size(num_classes, num_outputs)
    elif num_classes <= _MAX_CLASSES_FOR_DEFAULT_LENGTHS:
        lengths = [k for k in _DEFAULT_LENGTHS if min_length + 1 < k <= 8 * min_length]
    for name, code in CODES.items():
        if num_classes <= code.max_classes:
            for length in lengths if code.has_free_length else [None]:
                codebook = Codebook.named(name, num_classes, num_outputs=length, seed=seed)  # type: ignore[arg-type]
                bound = compute_distance_bound(num_classes, codebook.num_outputs)
                yield name, codebook.num_outputs, codebook.min_distance, bound
