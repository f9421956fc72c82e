"""torchmetrics metrics for any codebook, on the fused kernel, and for ranks."""

from occ_lightning.metrics.classification import (
    BitErrorRate,
    ClassificationError,
    CodewordAccuracy,
    CrossEntropy,
    Measures,
    SoftmaxMSE,
    TargetMSE,
)
from occ_lightning.metrics.ranking import NDCG, HitRate, MeanReciprocalRank

__all__ = [
    "NDCG",
    "BitErrorRate",
    "ClassificationError",
    "CodewordAccuracy",
    "CrossEntropy",
    "HitRate",
    "MeanReciprocalRank",
    "Measures",
    "SoftmaxMSE",
    "TargetMSE",
]
