"""The options of `CodeClassifier`, and their resolution against a `DataSpec`."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from occ_lightning import names
from occ_lightning.codes import (
    CODES,
    LEARNT,
    MAX_OUTPUTS,
    Codebook,
    has_free_length,
    is_codebook_file,
    validate_code_length,
    validate_code_name,
)
from occ_lightning.config import Config, declare_option
from occ_lightning.data import DataSpec
from occ_lightning.head import HEAD_DECODERS, HeadDecoder
from occ_lightning.models.backbones import BACKBONE_NAMES, get_default_channels
from occ_lightning.models.pretrained import (
    MIN_ROWS_TO_FINE_TUNE,
    is_pretrained_name,
    resolve_pretrained_name,
)
from occ_lightning.ops import Options, checks
from occ_lightning.ops.options import ACTIVATIONS, LOSSES, Activation, Loss
from occ_lightning.validation import (
    validate_boolean,
    validate_choice,
    validate_integer,
    validate_real,
)

LEARNT_OUTPUTS = 64
BIT_DECODERS = ("euclidean", "hamming")
_MIN_LARGE_ROW_COUNT = 100_000
_MIN_CLASSES_FOR_DEEP_MLP = 10
# These options may differ from a checkpoint's values when it is evaluated or refitted.
CHANGEABLE_AFTER_TRAINING = (
    "backbone_lr",
    "freeze_backbone",
    "decoder",
    "lr",
    "weight_decay",
    "label_smoothing",
    "class_weight",
    "bits",
    "dropout",
    "num_bins",
)
# If one of these options is None, the data or the checkpoint determines its value.
DATA_DEPENDENT_OPTIONS = (
    "num_outputs",
    "channels",
    "hidden",
    "num_bins",
    "dropout",
    "freeze_backbone",
    "head_width",
    "head_depth",
    "weight_decay",
    "label_smoothing",
)


def _validate_codebook(_name: str, codebook: Any) -> str | Codebook:
    if is_codebook_file(codebook):
        return Codebook.from_file(codebook)
    return codebook if isinstance(codebook, Codebook) else validate_code_name(codebook)


def _validate_backbone(name: str, backbone: Any) -> str | nn.Module:
    if isinstance(backbone, nn.Module):
        return backbone
    if is_pretrained_name(backbone):
        return resolve_pretrained_name(str(backbone))
    return validate_choice(name, backbone, (*BACKBONE_NAMES, "timm/NAME"))


def _validate_sizes(name: str, sizes: Any, maximum: int) -> list[int]:
    return [validate_integer(name, size, 1, maximum) for size in sizes]


def _validate_shape(name: str, shape: Any) -> tuple[int, ...]:
    sizes = [shape] if isinstance(shape, int) else shape
    return tuple(validate_integer(name, size, 1) for size in sizes)


def _validate_class_weight(name: str, weights: Any) -> Any:
    if isinstance(weights, str):
        return validate_choice(name, weights, ["balanced"])
    if isinstance(weights, Mapping):
        return {str(label): validate_real(name, float(x), 0) for label, x in weights.items()}
    return [validate_real(name, float(weight), 0) for weight in weights]


@dataclass(frozen=True)
class ModelConfig(Config):
    """Options for the network, its loss and its optimizer.

    Args:
        codebook: one_hot, binary, constant_weight, ordinal, hadamard, max_distance or learnt; a
            CSV file of the classes' bits or attributes; or a Codebook.
        loss: ce, mse or target_mse.
        activation: softmax over the class scores, or sigmoid on each output.
        backbone: auto, cnn, mlp, a pretrained model such as timm/resnet18.a1_in1k, or any module.
        num_outputs: The length of max_distance, or of learnt codewords (by default 64).
        bits: Rounds learnt codewords to this many bits.
        decoder: likelihood; median, for ordered classes; or, with sigmoid, euclidean or hamming.
        channels: Channels in each stage of the cnn.
        convs_per_stage: Convolutions in each stage.
        hidden: Units in each layer of the mlp.
        num_bins: Quantile bins for each numeric feature of a table, or 0. By default up to 48.
        dropout: The dropout probability. By default 0.3 for a small table, 0.1 for a large one,
            and otherwise 0.
        head_width: Units in each layer between the backbone and the outputs. By default 128, or
            512 from 500 classes.
        head_depth: The number of those layers. By default 0 to 2.
        lr: AdamW's peak learning rate.
        backbone_lr: The backbone's learning rate. By default lr, or lr / 80 if it is pretrained.
        freeze_backbone: Whether to fix the backbone's weights and batch-norm statistics. By
            default, only for a pretrained one on under 1,000 rows.
        weight_decay: AdamW's weight decay. By default 0.05 to 0.3, depending on the data.
        label_smoothing: The share of each target that is spread over all classes. By default 0,
            or 0.1 from 500 classes.
        class_weight: balanced, a list in class order, or a dict by label.
        num_classes: The number of classes. By default, that of the data.
        input_shape: The shape of one input row. By default, that of the data.
    """

    codebook: str | Codebook | Path = declare_option("one_hot", _validate_codebook)
    loss: Loss = declare_option("ce", validate_choice, LOSSES)
    activation: Activation = declare_option("softmax", validate_choice, ACTIVATIONS)
    backbone: nn.Module | str = declare_option("auto", _validate_backbone)
    _: KW_ONLY
    num_outputs: int | None = declare_option(None, validate_integer, minimum=1)
    bits: int | None = declare_option(None, validate_integer, minimum=1, maximum=MAX_OUTPUTS)
    decoder: HeadDecoder = declare_option("likelihood", validate_choice, HEAD_DECODERS)
    channels: Sequence[int] | None = declare_option(None, _validate_sizes, maximum=2**12)
    convs_per_stage: int = declare_option(1, validate_integer, minimum=1, maximum=8)
    hidden: Sequence[int] | None = declare_option(None, _validate_sizes, maximum=2**14)
    num_bins: int | None = declare_option(None, validate_integer, minimum=0, maximum=256)
    dropout: float | None = declare_option(None, validate_real, minimum=0, maximum=0.95)
    head_width: int | None = declare_option(None, validate_integer, minimum=1, maximum=2**14)
    head_depth: int | None = declare_option(None, validate_integer, minimum=0, maximum=64)
    lr: float = declare_option(8e-3, validate_real, minimum=0)
    backbone_lr: float | None = declare_option(None, validate_real, minimum=0)
    freeze_backbone: bool | None = declare_option(None, validate_boolean)
    weight_decay: float | None = declare_option(None, validate_real, minimum=0)
    label_smoothing: float | None = declare_option(None, validate_real, minimum=0, maximum=1)
    class_weight: Sequence[float] | dict[int | str, float] | str | None = declare_option(
        None, _validate_class_weight
    )
    num_classes: int | None = declare_option(None, validate_integer, minimum=2)
    input_shape: Sequence[int] | int | None = declare_option(None, _validate_shape)

    def __post_init__(self) -> None:
        super().__post_init__()
        smoothing = self.label_smoothing or 0.0
        checks.check_options(Options(self.loss, self.activation, label_smoothing=smoothing))
        if self.freeze_backbone and self.backbone_lr is not None:
            raise ValueError(
                f"`backbone_lr` is {self.backbone_lr}, but it has no effect with `freeze_backbone`"
            )
        if self.bits is not None and not self.is_learnt:
            raise ValueError(
                f"`bits` applies only to codebook='learnt', but `codebook` is {self.codebook!r}"
            )
        if self.is_learnt and self.activation != "softmax":
            raise ValueError(
                "learnt codewords are real-valued, so they require activation='softmax', not "
                f"{self.activation!r}"
            )
        if self.decoder in BIT_DECODERS and self.activation != "sigmoid":
            raise ValueError(
                f"decoder {self.decoder} requires activation='sigmoid', not {self.activation!r}, "
                "since it reads each output as a bit"
            )

    @property
    def is_learnt(self) -> bool:
        return self.codebook == LEARNT

    def to_hparams(self) -> dict[str, Any]:
        """Return the options to save, omitting objects, which stock LightningCLI cannot parse."""
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(value, Codebook | nn.Module)
            and name not in ("num_classes", "input_shape")
        }


def resolve_model_config(config: ModelConfig, spec: DataSpec) -> ModelConfig:
    """Return `config` with a value for each data-dependent option that applies to `spec`."""
    defaults = _get_backbone_defaults(config, spec) | _get_training_defaults(config, spec)
    return replace(
        config, **{name: value for name, value in defaults.items() if getattr(config, name) is None}
    )


def resolve_codebook(config: ModelConfig, spec: DataSpec, current: Codebook | None) -> Codebook:
    """Return `current` in the class order of `spec`, or else the code that `config` names."""
    class_count = len(spec.class_names)
    if config.decoder == "median":
        require_ordered_classes("the median decoder", spec)
    codebook = current and current.for_classes(spec.class_names)
    for name, expected, actual in (
        ("`input_shape`", config.input_shape, spec.input_shape),
        ("`num_classes`", config.num_classes, class_count),
        ("the codebook's class count", codebook and codebook.num_classes, class_count),
    ):
        if expected and expected != actual:
            raise ValueError(f"{name} is {expected}, but the data has {spec}")
    if config.is_learnt:
        if config.bits is not None:
            validate_code_length(config.bits, class_count, maximum=MAX_OUTPUTS)
        return codebook or Codebook.one_hot(class_count).with_name(LEARNT)
    if isinstance(config.codebook, str):
        check_code_order(config.codebook, spec)
        length = config.num_outputs if has_free_length(config.codebook) else None
        codebook = codebook or Codebook.named(
            cast(Any, config.codebook), class_count, num_outputs=length
        )
    assert codebook is not None
    codebook.validate_num_outputs(config.num_outputs)
    return codebook


def check_code_order(code_name: str, spec: DataSpec) -> None:
    if code_name in CODES and CODES[code_name].needs_order:
        require_ordered_classes(f"the {code_name} code", spec)


def require_ordered_classes(subject: str, spec: DataSpec) -> None:
    if not spec.is_ordered:
        raise ValueError(
            f"{subject} requires the order of the classes {names.format_list(spec.class_names)}; "
            "list them in `classes`, the lowest first"
        )


def is_large_table(spec: DataSpec) -> bool:
    """Return whether a table has enough rows and classes to need less regularization."""
    has_several_classes = len(spec.class_names) >= _MIN_CLASSES_FOR_DEEP_MLP
    return spec.num_rows >= (10_000 if has_several_classes else _MIN_LARGE_ROW_COUNT)


def compute_class_weights(
    class_weight: Any, class_names: Sequence[str], targets: Tensor | None
) -> Tensor:
    """Convert a validated `class_weight` to a tensor. "balanced" needs the training `targets`."""
    if isinstance(class_weight, str):
        if targets is None:
            raise ValueError(
                "class_weight='balanced' requires a ClassificationDataModule; with custom loaders, "
                "pass a list"
            )
        class_sizes = targets.bincount(minlength=len(class_names))
        mean_size = len(targets) / class_sizes.count_nonzero()
        return torch.where(class_sizes > 0, mean_size / class_sizes, 0)
    if isinstance(class_weight, Mapping):
        order = names.match_class_names(class_names, list(class_weight), "the data", "class_weight")
        class_weight = np.array(list(class_weight.values()))[order]
    if len(class_weight) != len(class_names) or not any(class_weight):
        raise ValueError(
            f"`class_weight` requires a weight for each of the {len(class_names)} classes, not all "
            f"0; got {len(class_weight)} weights with sum {sum(class_weight):g}"
        )
    return torch.tensor(class_weight, dtype=torch.float32)


def _get_backbone_defaults(config: ModelConfig, spec: DataSpec) -> dict[str, Any]:
    is_image = len(spec.input_shape) == 3
    if config.backbone == "cnn" and not is_image:
        raise ValueError(
            f"backbone cnn requires inputs of (channels, height, width), not {spec.input_shape}"
        )
    architecture = "pretrained or custom"
    if config.backbone in BACKBONE_NAMES:
        architecture = "cnn" if is_image and config.backbone != "mlp" else "mlp"
    for name, required_architecture in ("channels", "cnn"), ("hidden", "mlp"):
        if getattr(config, name) is not None and architecture != required_architecture:
            raise ValueError(
                f"`{name}` applies to the {required_architecture} backbone, but for {spec} the "
                f"backbone is {architecture}"
            )
    if architecture == "cnn":
        return {"channels": get_default_channels(spec)}
    if architecture != "mlp":
        return {}
    if config.convs_per_stage != 1:
        raise ValueError(
            f"`convs_per_stage` applies to the cnn backbone, but for {spec} the backbone is mlp; "
            f"expected 1, got {config.convs_per_stage}"
        )
    is_small = spec.is_tabular and len(spec.class_names) < _MIN_CLASSES_FOR_DEEP_MLP
    return {"hidden": [256] if is_small else [256, 256]}


def _get_training_defaults(config: ModelConfig, spec: DataSpec) -> dict[str, Any]:
    defaults: dict[str, Any] = {
        "head_width": 128,
        "head_depth": 2,
        "weight_decay": 0.05,
        "label_smoothing": 0.0,
        "dropout": 0.0,
        "num_bins": 0,
        "freeze_backbone": False,
        "num_outputs": LEARNT_OUTPUTS if config.is_learnt else None,
    }
    if spec.is_tabular:
        defaults["head_depth"] = 1
        # No layer size may depend on `num_rows`, or a state_dict would not load without the data.
        if spec.num_rows:
            is_large = is_large_table(spec)
            defaults["dropout"], defaults["weight_decay"] = (0.1, 0.05) if is_large else (0.3, 0.3)
    elif spec.has_many_classes:  # needs a larger `head_width`, and more regularization
        is_softmax_ce = (config.loss, config.activation) == ("ce", "softmax")
        defaults |= {
            "head_width": 512,
            "head_depth": 1,
            "weight_decay": 0.1 if spec.num_rows >= _MIN_LARGE_ROW_COUNT else 0.3,
            "label_smoothing": 0.1 if is_softmax_ce else 0.0,
        }
    if is_pretrained_name(config.backbone):
        has_few_rows = 0 < spec.num_rows < MIN_ROWS_TO_FINE_TUNE
        defaults |= {
            "head_depth": 0,
            "weight_decay": 0.05,
            "freeze_backbone": has_few_rows and config.backbone_lr is None,
        }
    return defaults
