"""The output-layer back end whose Triton kernels keep the scores on chip.

Only `kernels` imports Triton, and `launch` imports `kernels` at first use.
"""

from occ_lightning.ops.linear.triton.gradients import (
    compute_input_gradient,
    compute_statistics_gradients,
)
from occ_lightning.ops.linear.triton.probe import get_output_layer_path, supports_layer
from occ_lightning.ops.linear.triton.ranking import (
    compute_target_scores,
    compute_top_k,
    count_preceding_classes,
)
from occ_lightning.ops.linear.triton.statistics import (
    compute_statistics,
    compute_statistics_with_jacobian,
    should_compute_jacobian,
)

__all__ = [
    "compute_input_gradient",
    "compute_statistics",
    "compute_statistics_gradients",
    "compute_statistics_with_jacobian",
    "compute_target_scores",
    "compute_top_k",
    "count_preceding_classes",
    "get_output_layer_path",
    "should_compute_jacobian",
    "supports_layer",
]
