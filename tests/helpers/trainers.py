"""A stock Trainer for tests, and a filter for the warnings that Lightning emits on small runs."""

import pytest
from lightning.pytorch import Trainer

ignore_lightning_warnings = pytest.mark.filterwarnings(
    "ignore:.*does not have many workers",
    "ignore:.*smaller than the logging interval",
    "ignore:.*Checkpoint directory .* exists and is not empty",
    "ignore:GPU available but not used",
    r"ignore:.*isinstance\(treespec, LeafSpec\)",
)


def create_trainer(*callbacks, **overrides):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 4,
        "logger": False,
        "enable_progress_bar": False,
    }
    return Trainer(callbacks=list(callbacks), **(defaults | overrides))
