"""A Linear layer fused with its loss, log-sum-exp, rank or top-k, with no rows x classes tensor.

`dispatch` validates the arguments, `local` defines the autograd functions, `operators` registers
the torch operators, and `backends` selects a back end. `query` defines the back-end interface.
For a weight that is sharded by class, `sharded` runs `local` on each process, using
`placement` and `class_scores`.
"""

from occ_lightning.ops.linear.cpu import MIN_FUSED_CLASSES
from occ_lightning.ops.linear.dispatch import (
    compute_logsumexp,
    compute_target_ranks,
    compute_top_k,
    evaluate,
)

__all__ = [
    "MIN_FUSED_CLASSES",
    "compute_logsumexp",
    "compute_target_ranks",
    "compute_top_k",
    "evaluate",
]
