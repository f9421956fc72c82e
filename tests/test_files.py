"""Atomic writes."""

import errno
import resource
import signal
import subprocess
import sys

import pytest

from occ_lightning.files import write_atomically, write_text


def test_failed_write_reports_its_path(tmp_path):
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        with pytest.raises(OSError, match=r"/large\.csv'") as error_info:
            write_text(tmp_path / "large.csv", "x" * 100)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert error_info.value.errno == errno.EFBIG
    assert not list(tmp_path.iterdir())


def test_write_removes_stale_partial_files_but_not_active_ones(tmp_path):
    program = (
        "import os, sys, pathlib; from occ_lightning.files import write_atomically\n"
        "with write_atomically(pathlib.Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "killed"], check=False)
    assert len(list(tmp_path.glob(".*.partial"))) == 1
    with write_atomically(tmp_path / "first"):
        write_text(tmp_path / "second", "")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "second"]
