"""Training one run of a study."""

import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging

from occ_lightning import ClassificationDataModule, CodeClassifier, training
from occ_lightning.study.execution.cross_fitting import EpochRecorder


def test_recorded_weights_are_the_validated_ones_under_weight_averaging(tmp_path):
    features = torch.randn(400, 5)
    data = ClassificationDataModule.from_datasets((features, features.argmax(1)), batch_size=32)
    model, recorder = CodeClassifier(), EpochRecorder()
    options = {"default_root_dir": tmp_path, "enable_progress_bar": False}
    callbacks = [WeightAveraging(), recorder]
    training.fit(model, data, test=False, max_epochs=2, callbacks=callbacks, **options)
    epoch = recorder.selected_epochs["ce"]
    model.load_state_dict(epoch.state_dict)
    actual = training.evaluate(model, data, "validate", **options)["val_ce"]
    assert actual == pytest.approx(recorder.curve[epoch.validation_index]["val_ce"])
