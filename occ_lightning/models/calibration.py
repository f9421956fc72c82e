"""Temperature scaling (Guo et al., 2017), which calibrates the probabilities with one scalar."""

from typing import Any

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

from occ_lightning import functional
from occ_lightning.codes import Codebook
from occ_lightning.metrics.sums import RunningSums
from occ_lightning.ops.options import get_widest_dtype

_TEMPERATURES = np.geomspace(0.01, 100, 33)
_PRIOR_STD = 0.3  # of a normal prior on log(temperature), for small validation splits
_MAX_SCORES_PER_CALL, _MIN_SAMPLED_ROWS = 1 << 19, 16


class TemperatureFit(RunningSums):
    """Sums the cross-entropy at a grid of temperatures, so that no outputs need to be stored."""

    def __init__(self, codebook: Codebook, **kwargs: Any) -> None:
        super().__init__(len(_TEMPERATURES) + 2, **kwargs)
        self.codebook = codebook

    def sample_rows(self, row_count: int) -> slice:
        """Return the batch slice to accumulate. Its stride limits the cost for many classes."""
        codebook = self.codebook
        width = codebook.num_outputs if codebook.has_trellis else codebook.num_classes
        sample_size = max(_MIN_SAMPLED_ROWS, _MAX_SCORES_PER_CALL // width)
        return slice(0, row_count, row_count // sample_size or 1)

    def add_batch(self, outputs: Tensor, targets: Tensor) -> None:
        def sum_losses(scales: Tensor, label_smoothing: float = 0.0) -> Tensor:
            losses = functional.cross_entropy(
                (outputs * scales[:, None, None]).flatten(0, 1),
                targets.repeat(len(scales)),
                codebook=self.codebook,
                reduction="none",
                label_smoothing=label_smoothing,
            )
            return losses.view(len(scales), -1).sum(1, dtype=get_widest_dtype(outputs.device))

        scales, unit_scale = outputs.new_tensor(1 / _TEMPERATURES), outputs.new_ones(1)
        chunk_size = _MAX_SCORES_PER_CALL // outputs.numel() or 1
        loss_sums = [sum_losses(chunk) for chunk in scales.split(chunk_size)]
        # The sum over rows of the target's score minus the mean score.
        margin_sum = sum_losses(unit_scale, 1.0) - sum_losses(unit_scale)
        self.update(torch.cat([*loss_sums, margin_sum, (targets >= 0).sum()[None]]))

    def compute_temperature(self) -> float:
        """Return the maximum a posteriori temperature, or 1 if the outputs are not finite."""
        *loss_sums, margin_sum, row_count = self.compute().tolist()
        # Platt's label smoothing. Without it, a split with no errors drives the temperature to 0.
        smoothed = np.array(loss_sums) + margin_sum / _TEMPERATURES / (row_count + 2)
        if not (np.isfinite(smoothed) & (smoothed > 0)).all():
            return 1.0
        candidates = np.geomspace(_TEMPERATURES[0], _TEMPERATURES[-1], 20_001)
        log_loss = CubicSpline(np.log(_TEMPERATURES), np.log(smoothed))
        log_candidates = np.log(candidates)
        objective = np.exp(log_loss(log_candidates)) + (log_candidates / _PRIOR_STD) ** 2 / 2
        return float(candidates[objective.argmin()])
