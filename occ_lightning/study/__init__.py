"""Statistical comparison of output layers on one data set; the library behind `occ compare`."""

from occ_lightning.study.analysis.findings import Findings
from occ_lightning.study.study import Study, compare

__all__ = ["Findings", "Study", "compare"]
