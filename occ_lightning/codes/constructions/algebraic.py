"""Classical code families, shortened to the minimum length for a given number of codewords."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from occ_lightning.codes.constructions.hadamard import (
    create_conference_matrix,
    create_hadamard_codewords,
)
from occ_lightning.codes.packed import Bits, compute_min_length

# Primitive polynomials over GF(2), by degree; bit i is the coefficient of x^i.
_PRIMITIVE_POLYNOMIALS = {3: 0o13, 4: 0o23, 5: 0o45, 6: 0o103, 7: 0o211, 8: 0o435}
_MAX_LEXICODE_CHECKS = 20  # the syndrome table has 2**checks entries


class ComponentCode(NamedTuple):
    """A lazily built code with `length` bits and a minimum distance of at least `distance`."""

    length: int
    distance: int
    factory: Callable[[], Bits]


def iter_component_codes(num_classes: int, max_length: int) -> Iterator[ComponentCode]:
    """Yield codes with at least `num_classes` codewords, up to about `max_length` bits."""
    dimension = compute_min_length(num_classes)
    yield ComponentCode(
        dimension, 1, partial(span_codewords, np.eye(dimension, dtype=np.bool_), num_classes)
    )
    yield from _iter_lexicodes(num_classes)
    for degree in _PRIMITIVE_POLYNOMIALS:
        yield from _iter_bch_codes(degree, num_classes)
        if degree % 2 and num_classes <= 4 ** (degree + 1) and 1 << degree <= max_length:
            yield _shorten_code(
                _create_kerdock_code(degree), (1 << degree) - (1 << degree // 2), num_classes
            )
    for order in range(2, max_length + 5, 2):
        if 2 * order >= num_classes and (codewords := create_hadamard_codewords(order)) is not None:
            # Appending the complements doubles the codeword count and adds one bit to the length.
            if order < num_classes:
                codewords = np.pad(codewords, ((0, 0), (1, 0)))
                codewords = np.concatenate([codewords, ~codewords])
            yield ComponentCode(codewords.shape[1], order // 2, codewords.copy)
    for field_size in range(9, max_length + 3, 4):
        if (
            2 * field_size + 2 >= num_classes
            and (matrix := create_conference_matrix(field_size)) is not None
        ):
            core, constant_rows = matrix[1:, 1:], np.repeat([[False], [True]], field_size, axis=1)
            codewords = np.concatenate([core >= 0, core <= 0, constant_rows])  # Sloane-Seidel code
            yield ComponentCode(field_size, field_size // 2, codewords.copy)


def span_codewords(generator: Bits, codeword_count: int) -> Bits:
    """Return the first `codeword_count` linear combinations of the rows of `generator`."""
    codewords = np.zeros((1, generator.shape[1]), np.bool_)
    for row in generator[: compute_min_length(codeword_count)]:
        codewords = np.concatenate([codewords, codewords[: codeword_count - len(codewords)] ^ row])
    return codewords


def _unpack_integers(numbers: list[int], length: int) -> Bits:
    return np.array([[number >> j & 1 for j in range(length)] for number in numbers], np.bool_)


def _append_parity_bit(generator: Bits, distance: int, num_classes: int) -> ComponentCode:
    """Extend a linear code with a parity bit, which increases an odd `distance` by 1."""
    generator = np.column_stack([generator, generator.sum(axis=1) % 2 == 1])
    return ComponentCode(
        generator.shape[1], distance + 1, partial(span_codewords, generator, num_classes)
    )


def _iter_lexicodes(num_classes: int) -> Iterator[ComponentCode]:
    """Yield lexicodes, which include the Hamming and Golay codes.

    Each parity-check column is the smallest that is not a sum of `distance - 2` or fewer earlier
    columns.
    """
    dimension = compute_min_length(num_classes)
    for distance in range(1, _MAX_LEXICODE_CHECKS, 2):
        syndrome_weights = np.zeros(1, np.uint8)  # minimum column count per syndrome
        parity_checks: list[int] = []
        while len(parity_checks) < dimension:
            if (is_allowed := syndrome_weights >= distance - 1).any():
                parity_checks.append(int(is_allowed.argmax()))
                syndrome_weights = np.minimum(
                    syndrome_weights,
                    syndrome_weights[np.arange(len(syndrome_weights)) ^ parity_checks[-1]] + 1,
                )
            elif len(syndrome_weights) < 1 << _MAX_LEXICODE_CHECKS:
                syndrome_weights = np.concatenate([syndrome_weights, syndrome_weights + 1])
            else:
                return
        parity = _unpack_integers(parity_checks, compute_min_length(len(syndrome_weights)))
        generator = np.hstack([np.eye(dimension, dtype=np.bool_), parity])
        yield _append_parity_bit(generator, distance, num_classes)


def _iter_bch_codes(degree: int, num_classes: int) -> Iterator[ComponentCode]:
    """Yield the extended BCH codes over GF(2**`degree`), in order of designed distance."""
    period, dimension = (1 << degree) - 1, compute_min_length(num_classes)
    powers = [1]
    while len(powers) < period:
        powers.append(min(powers[-1] << 1, powers[-1] << 1 ^ _PRIMITIVE_POLYNOMIALS[degree]))
    logarithms = {power: exponent for exponent, power in enumerate(powers)}
    roots: set[int] = set()
    polynomial, designed_distance = [1], 1
    while True:
        for root in {(designed_distance << i) % period for i in range(degree)}:
            roots.add(root)
            scaled = [c and powers[(logarithms[c] + root) % period] for c in polynomial]
            polynomial = [a ^ b for a, b in zip([0, *polynomial], [*scaled, 0], strict=True)]
        if period - len(roots) < dimension:
            return
        designed_distance = min(set(range(1, period + 1)) - roots)
        number = sum(c << i for i, c in enumerate(polynomial))
        generator = _unpack_integers(
            [number << i for i in range(dimension)], len(roots) + dimension
        )
        yield _append_parity_bit(generator, designed_distance, num_classes)
        if designed_distance == period:
            return


def _create_kerdock_code(degree: int) -> Bits:
    """Return the Gray image of a cyclic code over Z4. `degree=3` gives Nordstrom-Robinson."""
    coefficients = _unpack_integers([_PRIMITIVE_POLYNOMIALS[degree]], degree + 1)[0].astype(
        np.int64
    )
    alternating = coefficients * (-1) ** np.arange(degree + 1)
    lifted = -np.convolve(coefficients, alternating)[::2] % 4  # Graeffe's method
    messages = np.indices((4,) * (degree + 1), np.uint8).reshape(degree + 1, -1)
    symbols: list[Any] = list(messages[1:])
    while len(symbols) < (1 << degree) - 1:
        terms = zip((-lifted[:-1] % 4).tolist(), symbols[-degree:], strict=True)
        symbols.append(np.sum([c * symbol for c, symbol in terms], axis=0, dtype=np.uint8) % 4)
    codewords = (np.stack([0 * messages[0], *symbols], axis=1) + messages[0][:, None]) % 4
    return np.hstack([codewords >= 2, (codewords == 1) | (codewords == 2)])


def _shorten_code(codewords: Bits, distance: int, num_classes: int) -> ComponentCode:
    """Shorten the code repeatedly, while at least `num_classes` codewords remain.

    Each step selects the codewords whose first bit has the majority value, and removes that bit.
    """
    while True:
        is_majority = codewords[:, 0] == (2 * codewords[:, 0].sum() > len(codewords))
        if is_majority.sum() < num_classes:
            return ComponentCode(codewords.shape[1], distance, codewords.copy)
        codewords = codewords[is_majority, 1:]
