"""Assignment of codewords to classes, such that similar classes have close codewords."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import quadratic_assignment

from occ_lightning.codes.packed import Bits

_RESTART_BUDGET, _MAX_RESTARTS = 1 << 17, 64
_MAX_CLASSES_FOR_SWAPS = 300


def assign_codewords(bits: Bits, similarity: NDArray[np.float64], seed: int) -> NDArray[np.intp]:
    """Return each class's row of `bits`, approximately minimizing sum(similarity * distance).

    The diagonal of `similarity` must be 0.
    """
    class_count, signs = len(bits), np.where(bits, 1.0, -1.0)
    distances = (bits.shape[1] - signs @ signs.T) / 2
    similarity = (similarity + similarity.T) / 2
    similarity /= np.abs(similarity).max() or 1

    options = {"P0": "randomized", "rng": np.random.default_rng(seed)}
    orders = [np.arange(class_count)]
    for _ in range(np.clip(_RESTART_BUDGET // class_count**2, 1, _MAX_RESTARTS)):
        order = quadratic_assignment(similarity, distances, options=options).col_ind
        if class_count <= _MAX_CLASSES_FOR_SWAPS:
            _swap_pairs(order, similarity, distances)
        orders.append(order)
    return min(orders, key=lambda order: np.vdot(similarity, distances[np.ix_(order, order)]))


def _swap_pairs(
    order: NDArray[np.intp], similarity: NDArray[np.float64], distances: NDArray[np.float64]
) -> None:
    """Apply the best pairwise swap to `order`, in place, until no swap lowers the cost.

    SciPy's `2opt` method is slower, because it evaluates one pair at a time in Python.
    """
    for _ in range(4 * len(order)):
        assigned_distances = distances[np.ix_(order, order)]
        costs = similarity @ assigned_distances  # [i, j]: class i with the codeword of class j
        move_deltas = costs - costs.diagonal()[:, None]
        swap_deltas = move_deltas + move_deltas.T + 2 * similarity * assigned_distances
        first, second = np.unravel_index(swap_deltas.argmin(), swap_deltas.shape)
        if swap_deltas[first, second] > -1e-9:
            return
        order[[first, second]] = order[[second, first]]
