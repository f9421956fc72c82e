"""High-precision running sums: float64 of shape (n,), or float32 (2, n) on devices without float64.

The float32 form is a compensated sum: row 0 holds the rounded sums, and row 1 the rounding errors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torchmetrics import Metric

from occ_lightning.ops import options


class RunningSums(Metric):
    """A vector of `size` sums over batches and processes, stored in the metric state `name`."""

    is_differentiable = False
    full_state_update = False
    plot_lower_bound = 0.0

    def __init__(self, size: int, name: str = "sums", **kwargs: Any) -> None:
        # Disable the cache: a dtype cast would round the cached value, and `compute` is cheap.
        super().__init__(**{"compute_with_cache": False, **kwargs})
        self._state_name = name
        # Every device supports a float32 default. `reset` casts the state to float64 if supported.
        self.add_state(name, torch.zeros(size, dtype=torch.float32), dist_reduce_fx="sum")
        self.reset()

    def update(self, terms: Tensor) -> None:
        setattr(self, self._state_name, _add_terms(getattr(self, self._state_name), terms))

    def compute(self) -> Any:
        return _collapse_sums(getattr(self, self._state_name))

    def reset(self) -> None:
        super().reset()
        setattr(self, self._state_name, _move_sums(getattr(self, self._state_name), self.device))

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot ``val``, one value or a list, on ``ax``. ``val`` defaults to ``compute()``."""
        return self._plot(val, ax)

    def __setattr__(self, name: str, value: Any) -> None:
        # Dynamo guards on torchmetrics' `_update_count`, so each increment would recompile.
        super().__setattr__(name, 1 if name == "_update_count" and is_dynamo_compiling() else value)

    def _apply(
        self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = ""
    ) -> torch.nn.Module:
        """Apply device moves to the sums, but not dtype casts. torch has no public hook for this.

        If torch stopped calling this method, the next float64 `terms` would promote the sums again.
        """
        name = self._state_name
        super()._apply(fn, exclude_state=[name])
        setattr(self, name, _move_sums(getattr(self, name), self.device))
        return self


def _add_terms(sums: Tensor, terms: Tensor) -> Tensor:
    """Return `sums + terms` out of place, because metrics in a compute group share `sums`."""
    if sums.dim() == 1:
        return sums + terms
    high, low = sums
    terms = terms + low
    total = high + terms
    rounded_terms = total - high
    rounding_error = (high - (total - rounded_terms)) + (terms - rounded_terms)  # Knuth's two-sum
    return torch.stack([total, rounding_error.nan_to_num(0.0)])


def _move_sums(sums: Tensor, device: torch.device) -> Tensor:
    """Return `sums` on `device`: as float64 if it is supported, otherwise compensated float32."""
    if sums.dtype is not torch.float64:
        sums = _collapse_sums(sums.cpu().double())
    if options.get_widest_dtype(device) is not torch.float64:
        high = sums.float()
        sums = torch.stack([high, (sums - high).float().nan_to_num(0.0)])
    return sums.to(device)


def _collapse_sums(sums: Tensor) -> Tensor:
    """Return `sums` as a vector, adding the rounding errors of the compensated form."""
    return sums if sums.dim() == 1 else sums.sum(0)
