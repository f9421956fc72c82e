"""Metrics, confidence intervals, verdicts and the recommendation of a study."""
