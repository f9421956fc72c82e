"""Construction of a code with a given length and the largest minimum distance found.

The searches use step budgets and integer arithmetic, so a seed gives the same code on any machine.
"""

from functools import lru_cache

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from occ_lightning.codes.constructions.algebraic import (
    ComponentCode,
    iter_component_codes,
    span_codewords,
)
from occ_lightning.codes.constructions.bounds import compute_distance_bound
from occ_lightning.codes.packed import Bits, compute_min_length
from occ_lightning.codes.validation import MAX_OUTPUTS

MAX_CLASSES, MAX_BITS = 2**20, 2**26
_MAX_CLASSES_FOR_FLIPS = 300
_LINEAR_BUDGET, _MAX_LINEAR_STEPS = 1 << 27, 3000
_FLIP_BUDGET, _MAX_FLIPS = 1 << 26, 12_000
# Codewords whose weight exceeds the minimum by this amount have a negligible penalty.
_MAX_WEIGHT_SLACK = 20


def validate_code_size(num_classes: int, length: int) -> None:
    if num_classes > MAX_CLASSES or length > MAX_OUTPUTS or num_classes * length > MAX_BITS:
        raise ValueError(
            f"max_distance supports at most {MAX_CLASSES:,} classes, {MAX_OUTPUTS:,} outputs and "
            f"{MAX_BITS:,} total bits, got {num_classes:,} classes and {length:,} outputs"
        )


@lru_cache(maxsize=4)  # every run of a study requests the same code
def create_max_distance_code(num_classes: int, length: int, seed: int) -> tuple[Bits, int]:
    """Return the codewords and a lower bound on their minimum distance.

    Start from the better of a concatenation of classical codes and a searched linear code, then
    improve it by bit flips.
    """
    validate_code_size(num_classes, length)
    generator, bound = RandomState(seed), compute_distance_bound(num_classes, length)
    bits, distance = _concatenate_codes(num_classes, length, generator)
    if distance < bound:
        linear_bits, linear_distance = _search_linear_code(num_classes, length, bound, generator)
        if linear_distance > distance:
            bits, distance = linear_bits[generator.permutation(num_classes)], linear_distance
        if num_classes <= _MAX_CLASSES_FOR_FLIPS:
            bits = _increase_min_distance(bits, bound, generator)
    # A constant column adds nothing to any distance, so replacing it cannot lower the minimum.
    for column in np.flatnonzero(bits.all(axis=0) | ~bits.any(axis=0)):
        bits[:, column] = generator.permutation(num_classes) % 2
    return bits, distance


def _concatenate_codes(num_classes: int, length: int, generator: RandomState) -> tuple[Bits, int]:
    """Return the best concatenation of classical codes, and a lower bound on its distance.

    Concatenation adds the distances, and puncturing one column subtracts at most 1.
    """
    available_codes = list(iter_component_codes(num_classes, length))
    best_by_length: list[tuple[int, tuple[ComponentCode, ...]]] = [
        (0, ())
    ]  # (distance, components)
    for prefix_length in range(1, length + 1):
        candidates = [best_by_length[-1]]
        for component in available_codes:
            distance, components = best_by_length[max(prefix_length - component.length, 0)]
            punctured_count = max(component.length - prefix_length, 0)
            candidates.append(
                (distance + component.distance - punctured_count, (*components, component))
            )
        best_by_length.append(max(candidates, key=lambda candidate: candidate[0]))
    distance, components = best_by_length[length]
    bits, start = np.zeros((num_classes, length), np.bool_), 0
    for component in reversed(components):
        codewords = component.factory()[:, : length - start]
        bits[:, start : start + component.length] = codewords[
            generator.permutation(len(codewords))[:num_classes]
        ]
        start += codewords.shape[1]
    return bits, distance


def _search_linear_code(
    num_classes: int, length: int, target_distance: int, generator: RandomState
) -> tuple[Bits, int]:
    """Return a linear code and its distance. Each step replaces one column's parity mask."""
    dimension = compute_min_length(num_classes)
    messages = np.arange(1 << dimension, dtype=np.uint32)

    def compute_column(parity: int) -> NDArray[np.int16]:
        return np.asarray(np.bitwise_count(messages[1:] & np.uint32(parity)) & 1, np.int16)

    parities = generator.randint(1, len(messages), length, dtype=np.int64)
    parities[:dimension] = 1 << np.arange(dimension)
    weights = sum(map(compute_column, parities), np.int16(0))
    best_parities, distance = parities.copy(), int(weights.min())
    for _ in range(min(_LINEAR_BUDGET // (len(messages) * (dimension + 4)), _MAX_LINEAR_STEPS)):
        if distance >= target_distance:
            break
        column = generator.randint(length)
        weights = weights - compute_column(parities[column])
        slack = np.minimum(weights - weights.min(), _MAX_WEIGHT_SLACK).astype(np.int64)
        # Penalize low-weight codewords, and select the parity mask that maximizes the total penalty
        # of the codewords in which it sets a 1.
        penalties = _compute_walsh_transform(np.append(0, 1 << 2 * (_MAX_WEIGHT_SLACK - slack)))
        if len(messages) > 2 and generator.randint(4) == 0:  # force a change to escape local optima
            penalties[parities[column]] = penalties[0]
        parities[column] = penalties[1:].argmin() + 1
        weights = weights + compute_column(parities[column])
        if weights.min() > distance:
            best_parities, distance = parities.copy(), int(weights.min())
    return span_codewords(
        best_parities >> np.arange(dimension)[:, None] & 1 == 1, num_classes
    ), distance


def _compute_walsh_transform(values: NDArray[np.int64]) -> NDArray[np.int64]:
    for _ in range(compute_min_length(len(values))):
        even, odd = values[::2], values[1::2]
        values = np.concatenate([even + odd, even - odd])
    return values


def _increase_min_distance(bits: Bits, target_distance: int, generator: RandomState) -> Bits:
    """Run tabu search over single-bit flips, raising the distance by 1 up to `target_distance`."""
    length = bits.shape[1]
    signs = np.where(bits, 1, -1)
    distances = (length - signs @ signs.T) // 2
    np.fill_diagonal(distances, 2 * length)
    tabu_until = np.zeros_like(signs)
    next_distance = distances.min() + 1
    for step in range(min(_FLIP_BUDGET // bits.size, _MAX_FLIPS)):
        if next_distance > target_distance:
            break
        violating_rows = np.flatnonzero(distances.min(axis=1) < next_distance)
        row = violating_rows[generator.randint(len(violating_rows))]
        # A flip adds 1 to the distance from rows with an equal bit, and subtracts 1 from the
        # distance from rows with a different bit.
        deficits = next_distance - distances[row]
        gain, loss = np.maximum(2 * deficits - 1, 0), np.maximum(2 * deficits + 1, 0)
        flip_scores = (gain + loss) @ signs * signs[row]
        bit = np.where(
            tabu_until[row] > step, -np.inf, flip_scores + generator.rand(length)
        ).argmax()
        distance_deltas = signs[:, bit] * signs[row, bit]
        distance_deltas[row] = 0
        signs[row, bit] *= -1
        distances[row] += distance_deltas
        distances[:, row] += distance_deltas
        tabu_until[row, bit] = step + 2 + generator.randint(2 * len(violating_rows))
        if distances.min() >= next_distance:
            bits, next_distance = signs > 0, distances.min() + 1
    return bits
