"""The inputs of `resolve_splits` that come from a model or a study."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from occ_lightning.data.record import DataRecord
from occ_lightning.data.spec import DataSpec
from occ_lightning.data.splitting.leakage import SeenRows
from occ_lightning.data.splitting.rules import SplitRules

# "load" restores a trained model's splits without reading or verifying them.
Stage = Literal["fit", "resume", "validate", "test", "predict", "load"]


@dataclass(frozen=True)
class DataRequirements:
    """A model's requirements for its data.

    Attributes:
        stage: What the splits are for.
        codebook_classes: The classes that a codebook lists, which may have no rows in the data.
        image_size: The input size of a pretrained backbone.
        rules: The splitting algorithms. A stored study or checkpoint may need older ones.
        is_shared: Whether later fits must reuse these splits, as the runs of a study do.
    """

    stage: Stage = "fit"
    codebook_classes: Sequence[str] = ()
    image_size: tuple[int, int] | None = None
    rules: SplitRules = field(default_factory=SplitRules)
    is_shared: bool = False


@dataclass(frozen=True)
class TrainingHistory:
    """The record of a model's earlier fits. The defaults describe a new model.

    Attributes:
        spec: The spec of the last fit.
        record: The data of the last fit; None if that used custom loaders.
        seen_rows: The rows of all fits, including the backbone's fits in other models.
    """

    spec: DataSpec | None = None
    record: DataRecord | None = None
    seen_rows: SeenRows = field(default_factory=SeenRows)
