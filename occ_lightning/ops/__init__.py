"""`evaluate`, the operation behind every loss, decoder and metric, with its routing and back ends.

No module imports from an earlier item of this list:

- `dispatch` validates a call, and routes it to `wide_codes` or `rowwise`.
- `wide_codes` expresses a code with many outputs as a Linear layer.
- `linear` fuses a Linear layer with the operation, and has separate back ends.
- `ranking` and `rowwise` select a back end for outputs that are already in memory.
- `eager` and `custom_ops` (which call `native`), `reference` and `sharded` are the back ends.
"""

from occ_lightning.ops.dispatch import evaluate
from occ_lightning.ops.native import get_kernel_info
from occ_lightning.ops.options import Options, Results, Total

__all__ = ["Options", "Results", "Total", "evaluate", "get_kernel_info"]
