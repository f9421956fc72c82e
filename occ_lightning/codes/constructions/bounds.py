"""Upper bounds on the minimum distance of a binary code."""

from itertools import accumulate
from math import comb

from scipy.optimize import linprog

_MAX_DELSARTE_LENGTH = 40  # for longer codes, the linear program exceeds float64 precision
_MAX_HAMMING_LENGTH = 1024  # for longer codes, Plotkin's bound is tighter


def compute_distance_bound(num_classes: int, length: int) -> int:
    """Return the tightest of the Plotkin, Hamming and Delsarte bounds on the minimum distance."""
    max_mean_distance = (
        length * (num_classes // 2) * ((num_classes + 1) // 2) // comb(num_classes, 2)
    )
    for distance in range(max_mean_distance, 1, -1):
        # Appending a parity bit increases an odd distance by 1.
        extended_length, even_distance = length + distance % 2, distance + distance % 2
        if (
            _satisfies_plotkin_bound(num_classes, extended_length, even_distance)
            and _satisfies_hamming_bound(num_classes, extended_length - 1, even_distance // 2 - 1)
            and (
                extended_length > _MAX_DELSARTE_LENGTH
                or _satisfies_delsarte_bound(num_classes, extended_length, even_distance)
            )
        ):
            return distance
    return 1


def _satisfies_plotkin_bound(codeword_count: int, length: int, distance: int) -> bool:
    """Return whether `distance` is at most the mean distance of the code and each shortening."""
    while codeword_count > 1:
        if distance * comb(codeword_count, 2) > length * (codeword_count // 2) * (
            (codeword_count + 1) // 2
        ):
            return False
        codeword_count, length = (codeword_count + 1) // 2, length - 1
    return True


def _satisfies_hamming_bound(codeword_count: int, length: int, radius: int) -> bool:
    """Return whether `codeword_count` disjoint Hamming balls of `radius` fit in the space."""
    if length > _MAX_HAMMING_LENGTH:
        return True
    sphere_sizes = accumulate(
        range(radius), lambda size, i: size * (length - i) // (i + 1), initial=1
    )
    return codeword_count * sum(sphere_sizes) <= 1 << length


def _satisfies_delsarte_bound(codeword_count: int, length: int, distance: int) -> bool:
    """Return whether a distance distribution with a nonnegative Krawtchouk transform exists."""
    distances = range(distance, length + 1, 2)
    constraints = [
        [-_evaluate_krawtchouk(length, degree, d) / comb(length, degree) for d in distances]
        for degree in range(1, length // 2 + 1)
    ]
    result = linprog([-1] * len(distances), constraints, [1] * len(constraints))
    return not result.success or codeword_count <= (1 - result.fun) * (1 + 1e-6)


def _evaluate_krawtchouk(length: int, degree: int, x: int) -> int:
    terms = (comb(x, i) * comb(length - x, degree - i) for i in range(degree + 1))
    return sum(-term if i % 2 else term for i, term in enumerate(terms))
