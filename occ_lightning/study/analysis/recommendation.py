"""Selection of a configuration: the baseline, unless a significance test favors a challenger."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from occ_lightning.study.analysis.statistics import ConfigurationRuns, Estimate

_SEED_COUNTS = (3, 5, 10, 20, 50)
_ROW_FACTORS = [factor * 10**power for power in range(4) for factor in (1.5, 2, 3, 5, 10)]


@dataclass(frozen=True)
class Recommendation:
    """The recommended configuration and the evidence for it.

    Attributes:
        group: The runs of the recommended configuration.
        reason: "better" or "shorter"; or, for the baseline, "undecided" or "no_challenger".
        challenger: `group`; or, if that is the baseline, the group closest to replacing it, if any.
        difference: The challenger's difference from the baseline on
            `Findings.recommendation_split`. Positive is worse.
        required_seed_count: The approximate seed count that would resolve an undecided case, if
            more seeds are required.
        row_factor: The factor by which the row count must grow, if more seeds do not suffice.
    """

    group: ConfigurationRuns
    reason: str
    challenger: ConfigurationRuns | None = None
    difference: Estimate | None = None
    required_seed_count: int | None = None
    row_factor: float | None = None


def recommend_configuration(
    baseline: ConfigurationRuns,
    differences: Mapping[ConfigurationRuns, Estimate],
    margin: float,
    alpha: float,
) -> Recommendation:
    """Apply the rule in docs/compare.md. `alpha` is each comparison's false-positive rate."""
    lengths = {group: group.configuration.code.num_outputs for group in (baseline, *differences)}
    # A code shorter than the baseline's may be worse by up to `margin`. A code of equal or greater
    # length must be better than the baseline.
    limits = {group: margin if lengths[group] < lengths[baseline] else 0 for group in differences}

    if accepted := {x: d for x, d in differences.items() if d.is_below(limits[x], alpha)}:
        best_mean = min(difference.mean for difference in accepted.values())
        candidates = [group for group in accepted if accepted[group].mean <= best_mean + margin]
        selected = min(candidates, key=lambda group: (lengths[group], accepted[group].mean))
        reason = "better" if accepted[selected].is_below(0, alpha) else "shorter"
        return Recommendation(selected, reason, selected, accepted[selected])

    undecided = [
        group
        for group, difference in differences.items()
        if not difference.mean - difference.compute_bound(alpha) > limits[group]
        and difference.get_verdict(margin, alpha) != "equivalent"
    ]
    if not undecided:
        return Recommendation(baseline, "no_challenger")
    challenger = min(undecided, key=lambda group: differences[group].mean - limits[group])
    difference = differences[challenger]
    # Floor `max_bound` at `margin / 2`, so that the required size is finite even if
    # `difference.mean` equals `limits[challenger]`.
    max_bound = max(abs(difference.mean - limits[challenger]), margin / 2)
    required_size = _estimate_required_size(difference, max_bound, alpha)
    return Recommendation(baseline, "undecided", challenger, difference, *required_size)


def _estimate_required_size(
    difference: Estimate, max_bound: float, alpha: float
) -> tuple[int | None, float | None]:
    """Return the smallest (seed count, row factor) with a bound under `max_bound`.

    More seeds are preferred to more rows. None means no increase, or that no size suffices.
    """
    current_count = difference.seed_count
    if math.isnan(difference.compute_bound(alpha)):
        return (_SEED_COUNTS[0], None) if current_count < _SEED_COUNTS[0] else (None, None)
    larger_counts = [count for count in _SEED_COUNTS if count > current_count]
    sizes = [(count, 1.0) for count in larger_counts]
    sizes += [(count, x) for x in _ROW_FACTORS for count in (current_count, *larger_counts[:2])]
    for seed_count, row_factor in sizes:
        if difference.extrapolate_size(seed_count, row_factor).compute_bound(alpha) < max_bound:
            return (
                seed_count if seed_count > current_count else None,
                row_factor if row_factor > 1 else None,
            )
    return None, None
