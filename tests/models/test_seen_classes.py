"""The training softmax excludes classes with no training rows, even if the loss has a hook."""

import torch
from helpers.trainers import create_trainer, ignore_lightning_warnings

from occ_lightning import ClassificationDataModule, Codebook, CodeClassifier


@ignore_lightning_warnings
def test_hooked_loss_excludes_unseen_classes():
    model = CodeClassifier(Codebook.binary(4, list("abcd")), dropout=0)
    datamodule = ClassificationDataModule.from_datasets((torch.randn(60, 3), list("abd") * 20))
    create_trainer(max_steps=1).fit(model, datamodule)
    batch = datamodule.train_rows[torch.arange(20)]
    expected = 2 * model.training_step(batch)
    model.criterion.register_forward_hook(lambda module, arguments, loss: 2 * loss)
    torch.testing.assert_close(model.training_step(batch), expected)
