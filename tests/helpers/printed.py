"""Parsing of the console output of `occ`."""

import re


def parse_metrics(output):
    """Return the `val_*` and `test_*` metrics printed in `output`, by name."""
    pairs = re.findall(r"^  ((?:val|test)_\w+) +(\S+)$", output, re.MULTILINE)
    assert len(pairs) == len(dict(pairs)), f"duplicate metric names in {pairs}"
    return {name: float(value) for name, value in pairs}
