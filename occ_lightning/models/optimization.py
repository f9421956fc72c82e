"""The default optimizer, learning-rate schedule and number of epochs."""

import math
from functools import cache
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning, Timer
from torch import nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from occ_lightning.data import DataSpec
from occ_lightning.models.config import is_large_table
from occ_lightning.models.pretrained import PretrainedBackbone

_PRETRAINED_LR_FACTOR = 1 / 80  # a higher `lr` overwrites the pretrained features
_WARM_UP_FRACTION = 0.2
_INITIAL_LR_FACTOR = 0.02
_UNBOUNDED_WARM_UP_STEPS = 100
_MAX_EPOCHS = 100


def get_default_epoch_count(row_count: int, spec: DataSpec) -> int:
    """Target a fixed number of training samples, so a smaller `row_count` gives more epochs."""
    if spec.for_pretrained:
        return min(max(math.ceil(20_000 / row_count), 2), 10)
    if spec.is_tabular and not is_large_table(spec):
        return min(math.ceil(400_000 / row_count), 40)
    if len(spec.input_shape) != 3:
        sample_count, min_epochs = 800_000, 2
    elif spec.handwriting and not spec.has_many_classes:
        sample_count, min_epochs = 150_000, 4
    else:
        sample_count, min_epochs = 270_000, 3 if spec.has_many_classes else 4
    return min(max(math.ceil(sample_count / row_count), min_epochs), _MAX_EPOCHS)


def create_optimizer(model: Any, resumed_parameter_count: int | None) -> AdamW:
    """Create the optimizer of a `CodeClassifier`, with a `backbone_lr` group if applicable.

    Frozen parameters are included, so that they train once they are unfrozen. They are left out if
    a finetuning callback adds them itself, or if the resumed optimizer did not hold them.
    """
    trainer, hparams = model.trainer, model.hparams
    parameters: list[nn.Parameter] = list(model.parameters())
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    is_finetuned = any(isinstance(callback, BaseFinetuning) for callback in trainer.callbacks)
    if is_finetuned or len(trainable) == resumed_parameter_count:
        parameters = trainable
    backbone_lr = hparams["backbone_lr"]
    if backbone_lr is None and isinstance(model.backbone, PretrainedBackbone):
        backbone_lr = hparams["lr"] * _PRETRAINED_LR_FACTOR
    backbone_parameters = set() if backbone_lr is None else set(model.backbone.parameters())
    groups = [
        {"params": [x for x in parameters if x not in backbone_parameters]},
        {"params": [x for x in parameters if x in backbone_parameters], "lr": backbone_lr},
    ]
    return AdamW(
        [group for group in groups if group["params"]],
        lr=hparams["lr"],
        weight_decay=hparams["weight_decay"],
        eps=1e-3 if model.dtype is torch.float16 else 1e-8,  # small squared gradients underflow
        fused=not trainer.gradient_clip_val,  # Lightning cannot clip a fused step under autocast
    )


class WarmUpAndDecay(LambdaLR):
    """Schedules `lr` over the fit's steps, or else `max_time`. An unbounded fit has no decay."""

    def __init__(self, optimizer: Optimizer, trainer: Trainer) -> None:
        @cache
        def count_steps() -> float:
            # Skip at step 0: it would start the dataloader before a resume restores the epoch.
            return trainer.estimated_stepping_batches

        def compute_factor(step: int) -> float:
            if step == 0 or 0 < count_steps() < math.inf:
                return compute_lr_factor(step and step / count_steps())
            for timer in (x for x in trainer.callbacks if isinstance(x, Timer)):  # type: ignore[attr-defined]
                if (remaining_seconds := timer.time_remaining()) is not None:
                    progress = timer.time_elapsed() / (timer.time_elapsed() + remaining_seconds)
                    return compute_lr_factor(trainer.strategy.broadcast(progress))
            return compute_lr_factor(_WARM_UP_FRACTION * min(step / _UNBOUNDED_WARM_UP_STEPS, 1))

        self._groups = len(optimizer.param_groups)  # a key of the stored scheduler state
        super().__init__(optimizer, compute_factor)

    def get_lr(self) -> list[Any]:
        """Schedule the initial groups. A finetuning callback sets `lr` for the groups it adds."""
        factor = self.lr_lambdas[0](self.last_epoch)
        scheduled = [base_lr * factor for base_lr in self.base_lrs[: self._groups]]
        return scheduled + [group["lr"] for group in self.optimizer.param_groups[len(scheduled) :]]


def compute_lr_factor(progress: float) -> float:
    """Return the fraction of the peak `lr`: linear warm-up, then decay to 0 at `progress == 1`."""
    if progress < _WARM_UP_FRACTION:
        return _INITIAL_LR_FACTOR + (1 - _INITIAL_LR_FACTOR) * progress / _WARM_UP_FRACTION
    return max(1 - progress, 0) / (1 - _WARM_UP_FRACTION)
