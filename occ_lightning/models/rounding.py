"""Rounds a `CodeClassifier`'s learnt codewords to `bits`, in the model or in a checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from occ_lightning.data import EVALUATION_BATCH_SIZE, ClassificationDataModule
from occ_lightning.models.calibration import TemperatureFit
from occ_lightning.models.modes import use_eval_mode

_MAX_SAMPLED_TRAINING_ROWS = 8192


class CodewordRounding(Callback):
    """Rounds the codewords when a fit ends, and before an unrounded model is evaluated.

    Args:
        at_fit_end: False if the caller rounds the best epoch's weights after the fit instead.
    """

    def __init__(self, at_fit_end: bool = True) -> None:
        self.at_fit_end = at_fit_end

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.at_fit_end and (data := _get_rounding_data(trainer, pl_module)):
            round_codewords(pl_module, data)

    def on_test_start(self, trainer: Trainer, pl_module: Any) -> None:
        data = _get_rounding_data(trainer, pl_module) if trainer.state.fn != "fit" else None
        if data and pl_module.is_trained and not pl_module.keeps_real_codewords:
            round_codewords(pl_module, data)

    on_validation_start = on_predict_start = on_test_start


def round_codewords(model: Any, data: ClassificationDataModule) -> bool:
    """Replace the head if `model.has_unrounded_codewords`, and return whether it was replaced."""
    if not model.has_unrounded_codewords:
        return False
    _replace_with_rounded_head(model, data)
    model.has_stale_optimizer_state = True
    return True


def compute_rounded_head_state(
    model: Any, data: ClassificationDataModule, state: Mapping[str, Any]
) -> dict[str, Tensor]:
    """Return the `head.*` entries of `state` after rounding, and leave `model` unchanged.

    `state` differs from the model's current weights under weight averaging.
    """
    tensors = {
        f"model.{name}": state[name].to(tensor.device)
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if name in state
    }
    return dict(torch.func.functional_call(_Rounding(model), tensors, (data,)))


class _Rounding(nn.Module):
    """Wraps the rounding in `forward`, the only method that `functional_call` can run."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, data: ClassificationDataModule) -> Any:
        head = self.model.head
        try:
            _replace_with_rounded_head(self.model, data)
            return self.model.head.state_dict(prefix="head.")
        finally:
            self.model.use_head(head)


def _get_rounding_data(trainer: Any, model: Any) -> ClassificationDataModule | None:
    is_unrounded = getattr(model, "has_unrounded_codewords", False)
    data = trainer.datamodule
    return data if is_unrounded and isinstance(data, ClassificationDataModule) else None


def _replace_with_rounded_head(model: Any, data: ClassificationDataModule) -> None:
    """Round on a sample of the training rows, then fit the temperature to the validation rows.

    The datasets are indexed directly, so that every process computes the same head.
    """
    train, val, device = data.train_rows, data.val_rows, model.device
    with torch.inference_mode(False), torch.no_grad(), isolate_rng(include_cuda=False):
        permutation = torch.randperm(len(train), generator=torch.Generator().manual_seed(0))
        batches = permutation[:_MAX_SAMPLED_TRAINING_ROWS].split(EVALUATION_BATCH_SIZE)
        features = torch.cat([model.features(train[indices][0].to(device)) for indices in batches])
        model.use_head(model.head.to_bits(model.hparams["bits"], features))
        temperature_fit = TemperatureFit(model.codebook, sync_on_compute=False).to(device)
        with use_eval_mode(model):
            for indices in torch.arange(len(val)).split(EVALUATION_BATCH_SIZE):
                inputs, targets = val[indices[temperature_fit.sample_rows(len(indices))]]
                temperature_fit.add_batch(model(inputs.to(device)).float(), targets.to(device))
        model.temperature = temperature_fit.compute_temperature()
