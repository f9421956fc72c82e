"""User-defined classes that a config can reference by `class_path`."""

from torch import nn

from occ_lightning import CodeClassifier


class Backbone(nn.Sequential):
    def __init__(self, width: int = 16):
        super().__init__(nn.Linear(5, width), nn.BatchNorm1d(width), nn.ReLU())


class Scaled(CodeClassifier):
    def __init__(self, scale: float = 1.0, **kwargs):
        super().__init__(**kwargs)
        self.save_hyperparameters()

    def forward(self, inputs):
        return super().forward(inputs) * self.hparams.scale
