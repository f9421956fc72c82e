"""Tuning of glibc's allocator. It is process-wide, so only the command line applies it."""

import ctypes
import os
import platform

# Environment variable: (parameter number in malloc.h, size in bytes).
# 32 MiB is the largest mmap threshold that glibc accepts.
_THRESHOLDS = {"MALLOC_MMAP_THRESHOLD_": (-3, 32 << 20), "MALLOC_TRIM_THRESHOLD_": (-1, 512 << 20)}


def configure_allocator() -> None:
    """Raise glibc's mmap and trim thresholds, so that freed memory stays mapped.

    With the defaults, glibc unmaps each step's activations and the next step page-faults on them.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for variable, (parameter, size) in _THRESHOLDS.items():
            mallopt(parameter, size)
            os.environ.setdefault(variable, str(size))  # Inherited by child processes.
