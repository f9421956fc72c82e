"""The Triton kernels. Importing this package imports Triton.

The kernels that compute scores start with the same parameters: the `Operands`, `row_count`,
`feature_count`, and the chunk's `class_count` and `first_class`. Class indices are relative to the
chunk, except in stored results. Most options are run-time branches that are uniform across a
program, which limits the number of compiled variants.
"""

from occ_lightning.ops.linear.triton.kernels.gradients import (
    accumulate_input_gradient,
    store_class_gradients,
)
from occ_lightning.ops.linear.triton.kernels.ranking import (
    assign_slots,
    count_preceding_classes,
    store_candidates,
)
from occ_lightning.ops.linear.triton.kernels.scores import set_exclusion_bits, store_target_scores
from occ_lightning.ops.linear.triton.kernels.statistics import (
    accumulate_statistics,
    merge_statistics,
)

__all__ = [
    "accumulate_input_gradient",
    "accumulate_statistics",
    "assign_slots",
    "count_preceding_classes",
    "merge_statistics",
    "set_exclusion_bits",
    "store_candidates",
    "store_class_gradients",
    "store_target_scores",
]
