"""The LightningModule, the networks that it builds, and its checkpoint format."""

from occ_lightning.models.classifier import CodeClassifier

__all__ = ["CodeClassifier"]
