"""Estimates a column's center and scale with statistics that are robust to outliers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_SAMPLE_SIZE = 2048
_MAD_TO_STD = 1.4826  # standard deviation / median absolute deviation, for a normal distribution


def sample_rows(rows: NDArray[Any]) -> NDArray[Any]:
    """Sample at most `_SAMPLE_SIZE` of `rows` at random; a stride could alias with sorted data."""
    if len(rows) <= _SAMPLE_SIZE:
        return rows
    indices = np.sort(np.random.RandomState(0).randint(len(rows), size=_SAMPLE_SIZE))
    return np.asarray(rows[indices])


def compute_center_and_scale(
    column: NDArray[Any], rows: Any = slice(None), sample: Any = slice(None)
) -> tuple[float, float]:
    """Return the median and the scaled median absolute deviation, or (0, 0) for a constant column.

    Both come from `column[sample]`, or from `column[rows]` if the sample is constant. Deviations
    of 0 are excluded, so that a sparse column has a nonzero scale.
    """
    for indices in sample, rows:
        values = np.sort(column[indices].astype(np.float64))
        values = values[: np.searchsorted(values, np.nan)]
        if len(values) and values[0] < values[-1]:
            center = values[len(values) // 2]
            deviations = np.sort(np.abs(values[values != center] - center))
            return float(center), float(deviations[(len(deviations) - 1) // 2] * _MAD_TO_STD)
    return 0.0, 0.0
