"""Fits, evaluates and predicts with a Trainer, and manages run directories."""

from occ_lightning.exporting import export
from occ_lightning.training.evaluation import evaluate, load
from occ_lightning.training.fitting import Run, fit
from occ_lightning.training.predict import predict
from occ_lightning.training.similarity import class_means, class_similarity

__all__ = ["Run", "class_means", "class_similarity", "evaluate", "export", "fit", "load", "predict"]
