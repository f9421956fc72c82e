"""Runs the LightningModule of docs/metrics.md under a standard Trainer."""

import lightning
import pytest
import torch
import torchmetrics
from helpers.doc_pages import run_python_blocks
from torch.utils.data import DataLoader, TensorDataset

from occ_lightning import Codebook, functional, metrics


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_logged_values_match_full_dataset_values(precision):
    model, captured_outputs = run_python_blocks("docs/metrics.md")["Classifier"](), []
    inputs, target = torch.randn(1001, 20), torch.randint(10, (1001,))
    loader = DataLoader(TensorDataset(inputs, target), batch_size=64)
    options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=2, precision=precision, **options)
    trainer.fit(model, loader, loader)
    model.network.register_forward_hook(
        lambda module, inputs, outputs: captured_outputs.append(outputs)
    )
    (logged_metrics,) = trainer.validate(model, loader, verbose=False)

    outputs, codebook = torch.cat(captured_outputs).double(), model.criterion.codebook
    assert logged_metrics == pytest.approx(
        {
            "val_CrossEntropy": float(functional.cross_entropy(outputs, target, codebook=codebook)),
            "val_SoftmaxMSE": float(functional.mse(outputs, target, codebook=codebook)),
            "val_ClassificationError": int(
                (functional.decode(outputs, codebook=codebook) != target).sum()
            )
            / 1001,
        },
        rel=1e-6,
    )


def test_measures_can_be_logged_and_tracked():
    class MeasuresModule(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.measures = metrics.Measures(Codebook.binary(10))

        def validation_step(self, batch):
            self.measures.update(*batch)
            self.log_dict(self.measures)

    outputs, target = torch.randn(100, 4), torch.randint(10, (100,))
    loader = DataLoader(TensorDataset(outputs, target), batch_size=64)
    (logged_metrics,) = lightning.Trainer(logger=False).validate(
        MeasuresModule(), loader, verbose=False
    )
    tracker = torchmetrics.MetricTracker(MeasuresModule().measures)
    for scale in 1, 100:
        tracker.increment()
        tracker.update(scale * outputs, target)
    assert tracker.best_metric() == pytest.approx(logged_metrics)


def test_readme_losses_and_data_examples_run():
    assert run_python_blocks("README.md")["head"].linear.weight.grad.any()
    assert run_python_blocks("docs/losses.md")["emotions"].min_distance == 1
    assert run_python_blocks("docs/data.md")["data"].spec.input_shape == (1, 8, 8)
