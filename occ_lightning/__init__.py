"""Classifiers with any output code, on one fused loss kernel.

Public names are imported lazily, so that using only a loss does not import Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from occ_lightning import functional, metrics, study, training
    from occ_lightning.codes import Codebook
    from occ_lightning.data import ClassificationDataModule, ExactDistributedSampler
    from occ_lightning.head import CodeHead
    from occ_lightning.loss import CodeLoss
    from occ_lightning.models import CodeClassifier

__version__ = "0.2.0"
__all__ = [
    "ClassificationDataModule",
    "CodeClassifier",
    "CodeHead",
    "CodeLoss",
    "Codebook",
    "ExactDistributedSampler",
    "functional",
    "metrics",
    "study",
    "training",
]

_DEFINING_MODULES = {
    "ClassificationDataModule": "data",
    "CodeClassifier": "models",
    "CodeHead": "head",
    "CodeLoss": "loss",
    "Codebook": "codes",
    "ExactDistributedSampler": "data",
}


if not TYPE_CHECKING:  # A visible `__getattr__` would make type checkers accept any attribute.

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = import_module(f"{__name__}.{_DEFINING_MODULES.get(name, name)}")
        globals()[name] = getattr(module, name) if name in _DEFINING_MODULES else module
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
