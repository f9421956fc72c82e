"""Validation and timing of the implementations of one cell."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from occ_lightning.bench.peers import Variants
from occ_lightning.bench.timing import Call, measure_peak_bytes, time_calls, time_interleaved

BASELINES = ("eager", "compiled")


@dataclass
class Comparison:
    """The implementations of one cell, each as a function of no arguments.

    Attributes:
        ours: This package's implementation.
        eager: Plain PyTorch formulations by name. The fastest is the eager baseline.
        compiled: The `torch.compile` baseline, or None to skip it.
        references: Calls that are timed but excluded from the speedup, such as a memory copy.
        is_correct: A predicate on an implementation's result.
        peers: The variants of each third-party library.
    """

    ours: Call
    eager: dict[str, Call]
    compiled: Call | None
    references: dict[str, Call]
    is_correct: Callable[[Any], bool]
    peers: Variants = field(default_factory=dict)

    def run_benchmark(
        self, device: torch.device, min_seconds: float, pause: float = 0.0
    ) -> dict[str, Any]:
        """Validate and time every implementation, and return the cell's report entries."""
        if not self.is_correct(self.ours()):
            raise RuntimeError(
                "The result of occ_lightning differs from the plain PyTorch reference "
                f"by more than the tolerance on device {device}"
            )
        baselines: Variants = {"eager": self.eager}
        if self.compiled is not None:
            baselines["compiled"] = {"default": self.compiled}
        implementations = {"ours": self.ours}
        variant_names, peer_errors, inexact_names = {}, {}, []
        for name, variants in (baselines | self.peers).items():
            try:
                correctness = {key: self.is_correct(call()) for key, call in variants.items()}
            except Exception as error:
                if name not in self.peers:
                    raise
                peer_errors[name] = f"{type(error).__name__}: {error}"
                continue
            variant_name = _find_fastest_variant(variants, device)
            variant_names[name] = variant_name
            implementations[name] = variants[variant_name]
            # An inexact variant, such as one that accumulates in 16 bits, is flagged and timed.
            if not correctness[variant_name]:
                inexact_names.append(name)

        for call in self.references.values():
            call()  # Warm up, because the first call may trigger compilation.
        timings = time_interleaved(implementations | self.references, device, min_seconds, pause)
        speedups = {name: timings[name].seconds / timings["ours"].seconds for name in variant_names}
        peer_names = [name for name in self.peers if name in speedups]
        return {
            "speedup": min(speedups[name] for name in BASELINES if name in speedups),
            "peer_speedups": {name: speedups[name] for name in peer_names},
            "seconds": {name: timing.seconds for name, timing in timings.items()},
            "spread": {name: timing.spread for name, timing in timings.items()},
            "peak_bytes": {
                name: measure_peak_bytes(call, device) for name, call in implementations.items()
            },
            "eager_formulation": variant_names["eager"],
            "peer_variants": {name: variant_names[name] for name in peer_names},
            "peer_errors": peer_errors,
            "inexact": inexact_names,
            "pause": pause,
        }


def get_tolerance(dtype: torch.dtype) -> float:
    """Return the relative error allowed in a result computed from `dtype` inputs."""
    return max(1e-3, 4 * torch.finfo(dtype).eps)


def is_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """Return whether the L2 error of `actual`, relative to `expected`, is at most `tolerance`."""
    actual, expected = actual.detach(), expected.detach()
    return bool((actual - expected).norm() <= tolerance * expected.norm())


def _find_fastest_variant(variants: Mapping[str, Call], device: torch.device) -> str:
    def measure_min_seconds(name: str) -> float:
        samples = [time_calls(variants[name], device)]
        repeat_count = min(20, int(0.1 / samples[0]))
        samples += [time_calls(variants[name], device) for _ in range(repeat_count)]
        return min(samples)

    return min(variants, key=measure_min_seconds) if len(variants) > 1 else next(iter(variants))
