"""Hadamard matrices, by the constructions of Sylvester and Paley."""

from math import isqrt

import numpy as np
from numpy.typing import NDArray

from occ_lightning.codes.packed import Bits

_SYLVESTER = np.array([[1, 1], [1, -1]], np.int8)
_PALEY_DIAGONAL = np.array([[1, -1], [-1, -1]], np.int8)


def create_hadamard_codewords(order: int) -> Bits | None:
    """Return `order` codewords of `order - 1` bits with pairwise distance `order / 2`.

    Return None if neither construction gives a matrix of that order.
    """
    if (signs := _create_hadamard_matrix(order)) is None:
        return None
    signs = signs * signs[:1] * signs[:, :1] * signs[0, 0]  # normalize row 0 and column 0 to 1
    return np.asarray(signs[:, 1:] < 0)


def _create_hadamard_matrix(order: int) -> NDArray[np.int8] | None:
    if order == 2:
        return _SYLVESTER
    if order % 4:
        return None
    if (half_matrix := _create_hadamard_matrix(order // 2)) is not None:
        return np.kron(_SYLVESTER, half_matrix)
    if (conference := create_conference_matrix(order - 1)) is not None:
        return conference + np.eye(order, dtype=np.int8)
    if order % 8 and (conference := create_conference_matrix(order // 2 - 1)) is not None:
        diagonal = np.kron(np.eye(order // 2, dtype=np.int8), _PALEY_DIAGONAL)
        return (np.kron(conference, _SYLVESTER) + diagonal).astype(np.int8)
    return None


def create_conference_matrix(field_size: int) -> NDArray[np.int8] | None:
    """Return Paley's conference matrix over GF(`field_size`).

    Return None unless `field_size` is an odd prime or the square of one.
    """
    root = isqrt(field_size)
    prime = root if root * root == field_size else field_size
    if prime < 3 or any(prime % factor == 0 for factor in range(2, isqrt(prime) + 1)):
        return None
    character = np.full(prime, -1, np.int8)
    character[np.arange(prime) ** 2 % prime] = 1
    character[0] = 0
    # a + b sqrt(n) is a square if and only if its norm, a^2 - n b^2, is a square.
    b, a = np.divmod(np.arange(field_size), prime)
    element_characters = character[
        a if prime == field_size else (a * a - character.argmin() * b * b) % prime
    ]
    matrix = np.zeros((field_size + 1, field_size + 1), np.int8)
    matrix[0, 1:], matrix[1:, 0] = 1, 1 if field_size % 4 == 1 else -1
    for row in range(field_size):
        matrix[row + 1, 1:] = element_characters[
            (a[row] - a) % prime + (b[row] - b) % prime * prime
        ]
    return matrix
