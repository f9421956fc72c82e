"""Measurement of the wall time and peak memory of a call."""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch

Call = Callable[[], object]

_MIN_SAMPLE_SECONDS = 0.002
_MIN_ROUND_COUNT = 5
_MATMUL_SIZES = (256, 512, 1024, 2048, 4096, 8192)
# A matmul of at least this duration is large enough to reach the peak FLOP rate.
_MIN_MATMUL_SECONDS = 0.008


class Timing(NamedTuple):
    seconds: float  # Per call: the median, or the mean if `pause` is nonzero.
    spread: float  # The interquartile range divided by the median.


def time_calls(call: Call, device: torch.device, call_count: int = 1) -> float:
    """Return the mean seconds per call over `call_count` consecutive calls."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start_time = time.perf_counter()
    for _ in range(call_count):
        call()
    synchronize(device)
    return (time.perf_counter() - start_time) / call_count


def time_interleaved(
    calls: Mapping[str, Call], device: torch.device, min_seconds: float, pause: float = 0.0
) -> dict[str, Timing]:
    """Time `calls` round-robin for at least `min_seconds`, so that system load affects all equally.

    In a real training loop, other work between two calls evicts caches and lets the operating
    system reclaim freed memory. To model that, each round sleeps for a total of `pause` seconds,
    divided equally among its calls.
    """
    call_counts = {
        name: 1 if pause else int(_MIN_SAMPLE_SECONDS / time_calls(call, device)) + 1
        for name, call in calls.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + min_seconds
    for round_count in itertools.count():
        if round_count >= _MIN_ROUND_COUNT and time.perf_counter() > deadline:
            break
        for name, call in calls.items():
            if pause:
                time.sleep(pause / len(calls))
            samples[name].append(time_calls(call, device, call_counts[name]))

    timings = {}
    for name, durations in samples.items():
        lower_quartile, median, upper_quartile = statistics.quantiles(durations)
        seconds = statistics.mean(durations) if pause else median
        timings[name] = Timing(seconds, (upper_quartile - lower_quartile) / median)
    return timings


def measure_matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Return the peak floating-point operations per second of torch's square matrix products.

    A 16-bit `dtype` gets the float32 rate if that is higher, as on a CPU that emulates 16 bits.
    """
    rates = [measure_matmul_rate(device, torch.float32)] if dtype.itemsize == 2 else []
    generator = torch.Generator(device).manual_seed(0)
    for size in _MATMUL_SIZES:
        matrix = torch.randn(size, size, generator=generator, dtype=dtype, device=device)
        call = partial(torch.mm, matrix, matrix.clone().T, out=torch.empty_like(matrix))
        seconds = min(time_calls(call, device) for _ in range(_MIN_ROUND_COUNT))
        rates.append(2 * size**3 / seconds)
        # Never stop at the smallest `size`, where a stall can exceed `_MIN_MATMUL_SECONDS`.
        if seconds >= _MIN_MATMUL_SECONDS and size > _MATMUL_SIZES[0]:
            break
    return max(rates)


def measure_peak_bytes(call: Call, device: torch.device) -> int:
    """Return the peak number of bytes that `call` allocates through torch's allocator."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - initial_bytes
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Suppress the profiler's start and stop logs.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))
