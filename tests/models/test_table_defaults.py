"""Defaults for tabular data: feature binning, scaling, dropout and the monitored metric."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import seed_everything
from sklearn.datasets import load_breast_cancer, load_wine

from occ_lightning import ClassificationDataModule, CodeClassifier, training
from occ_lightning.cli import main


def fit_model(datamodule, **model_options):
    seed_everything(0)
    model = CodeClassifier(**model_options)
    return model, training.fit(model, datamodule, max_epochs=3, enable_progress_bar=False)


def test_binning_reduces_loss_on_step_function_and_is_restored():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"amount": rng.random(12_000), "level": rng.integers(5, size=12_000)})
    frame["label"] = (frame["amount"] * 14).astype(int) % 2
    datamodule = ClassificationDataModule.from_datasets(frame, test_size=0.1)
    model, run = fit_model(datamodule)
    assert list(model.input_encoding.bins) == [0]
    assert run.monitor == "ce"
    _, unbinned_run = fit_model(datamodule, num_bins=0)
    assert run.measures["test_ce"] < 0.7 * unbinned_run.measures["test_ce"]

    checkpoint_model = CodeClassifier.load_from_checkpoint(run.folder / "best.ckpt")
    state_dict_model = CodeClassifier(num_classes=2, input_shape=2)
    state_dict_model.load_state_dict(model.state_dict())
    for restored in checkpoint_model, state_dict_model:
        assert torch.equal(restored.log_probs(frame[:50]), model.log_probs(frame[:50]))


@pytest.mark.parametrize(
    ("load_dataset", "max_cross_entropy"), [(load_breast_cancer, 0.15), (load_wine, 0.2)]
)
def test_default_fit_does_not_overfit_small_table(
    load_dataset, max_cross_entropy, tmp_path, capsys
):
    path = tmp_path / "table.csv"
    load_dataset(as_frame=True).frame.to_csv(path, index=False)
    root_flag = f"--trainer.default_root_dir={tmp_path}"
    assert main(["fit", f"--data.source={path}", "--data.test_size=0.3", root_flag]) == 0
    assert "Always predicting the majority class, 1, gets" in capsys.readouterr().out
    metrics = training.evaluate(*training.load(tmp_path / "version_0" / "best.ckpt"))
    assert metrics["test_ce"] < max_cross_entropy
    assert main(["test", "--ckpt_path=best", root_flag]) == 0
    assert "Recall of each class:\n  0 " in capsys.readouterr().out


def test_array_fit_is_invariant_to_feature_scale():
    features, labels = load_wine(return_X_y=True)
    losses = []
    for scale in 1, np.geomspace(1e-4, 1e4, 13):
        inputs = features * scale
        datamodule = ClassificationDataModule.from_datasets(
            (inputs, labels), test_size=0.3, batch_size=16
        )
        model, run = fit_model(datamodule)
        losses.append(run.measures["test_ce"])
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)
    assert losses[0] < 0.3
    loaded = CodeClassifier.load_from_checkpoint(run.folder / "best.ckpt")
    assert torch.equal(loaded.log_probs(inputs), model.log_probs(inputs))
