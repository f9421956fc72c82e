"""Executes the Python code blocks of a documentation page."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python_blocks(page):
    """Run the blocks of `page`, a path relative to the repository, and return their globals."""
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(block, namespace)
    return namespace
