"""Checks of the Triton back end that need a process of their own, and no GPU."""

import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

DIRECTORY = Path(__file__).parent
ROOT = DIRECTORY.parents[2]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="requires Triton"),
]


@pytest.mark.parametrize(
    ("file_name", "selection"),
    [
        ("test_triton_kernels.py", "interpreter"),
        # The interpreter is too slow for 1201 classes, and the kernels do not take 130 features.
        ("test_linear_primitives.py", "interpreter and not 1201 and not 130 and not float64"),
    ],
)
def test_kernels_pass_in_the_interpreter(file_name, selection):
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", DIRECTORY / file_name, "-k", selection],
        env=os.environ | {"TRITON_INTERPRET": "1"},  # Triton reads it when it is imported
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_cpu_layer_does_not_import_triton():
    code = (
        "import sys, torch; from occ_lightning import functional;"
        "functional.linear_logsumexp(torch.ones(2, 3), torch.ones(4, 3));"
        "print('triton' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_compile_script_reports_each_kind_of_failure():
    script = runpy.run_path(ROOT / "scripts" / "compile-gpu-kernels")
    resources = script["Resources"](255, 0, 99 << 10, 2, 2)
    assert script["list_failures"](resources, 80) == []
    assert script["list_failures"](script["Resources"](255, 8, 100 << 10, 2, 1), 80) == [
        "spills 8 bytes",
        "exceeds 101376 bytes of shared memory",
        "has a product that does not use tensor cores",
    ]
