"""Builds a classifier's layers from a resolved config, and provides placeholder parameters."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import nn

from occ_lightning.codes import Codebook
from occ_lightning.data import DataSpec
from occ_lightning.head import CodeHead, LearntHead
from occ_lightning.models.backbones import build_cnn, build_mlp, build_mlp_backbone
from occ_lightning.models.config import ModelConfig
from occ_lightning.models.input_encoding import InputEncoding
from occ_lightning.models.modes import use_eval_mode
from occ_lightning.models.pretrained import PretrainedBackbone


def build_network(
    config: ModelConfig,
    spec: DataSpec,
    codebook: Codebook,
    encoding: InputEncoding,
    backbone: nn.Module | None = None,
) -> tuple[nn.Module, nn.Sequential, CodeHead]:
    """Build the neck, the head and, if `backbone` is None, the backbone for a resolved `config`.

    The head is initialized last, so that for one seed all codes share the other layers' weights.
    """
    if config.channels is not None:
        backbone = build_cnn(spec.input_shape, config.channels, config.convs_per_stage)
    elif config.hidden is not None:
        backbone = build_mlp_backbone(spec.input_shape, encoding, config.hidden, config.dropout)
    assert backbone is not None
    feature_count = _count_features(backbone, spec.input_shape)
    widths = [feature_count, *[cast(int, config.head_width)] * cast(int, config.head_depth)]
    neck = build_mlp(widths, config.dropout)
    if isinstance(backbone, PretrainedBackbone):  # its features may have any scale
        neck[0] = nn.LayerNorm(feature_count, elementwise_affine=False)
    if not config.is_learnt:
        return backbone, neck, CodeHead(widths[-1], codebook, decoder=config.decoder)
    head = LearntHead(widths[-1], codebook.num_classes, cast(int, config.num_outputs))
    head.codebook, head.decoder = codebook, config.decoder
    return backbone, neck, head


def _count_features(backbone: nn.Module, input_shape: Sequence[int]) -> int:
    parameter = next(backbone.parameters(), torch.empty(0))
    try:
        with torch.no_grad(), use_eval_mode(backbone):
            features = backbone(parameter.new_zeros(2, *input_shape))
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise ValueError(
            f"the backbone does not accept inputs of shape {tuple(input_shape)}: {cause}"
        ) from error
    if not isinstance(features, torch.Tensor):
        raise TypeError(f"the backbone must return a tensor, not {type(features).__name__}")
    return features[0].numel()


class UnknownSizesError(ValueError, AttributeError):
    """Raised on access to an unbuilt layer. As an AttributeError, it keeps `hasattr` working."""

    def __init__(self, *_: object) -> None:
        super().__init__(
            "the model's layers are not built, since its sizes are unknown: pass num_classes and "
            "input_shape, or fit it on a ClassificationDataModule"
        )


class Placeholder(nn.UninitializedParameter):
    """A parameter that an optimizer can hold before the layers are built.

    Stock LightningCLI creates its optimizer before the data is read. torch's lazy modules are not
    enough, since the data also determines which layers exist.
    """

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__torch_function__(*args, **kwargs)
        except ValueError:
            raise UnknownSizesError from None


def create_placeholders(config: ModelConfig) -> nn.ParameterList:
    """Create at least as many placeholders as the network has parameters for any data."""
    stage_count = max(8, len(config.channels or ()), len(config.hidden or ()))
    layer_count = stage_count * config.convs_per_stage + max(2, config.head_depth or 0)
    return nn.ParameterList(Placeholder() for _ in range(3 * layer_count + 8))


def materialize_placeholders(layers: Iterable[nn.Module], placeholders: nn.ParameterList) -> None:
    """Make `placeholders` the parameters of `layers`. Unused placeholders become empty tensors."""
    unused = list(placeholders)
    for placeholder in unused:
        placeholder.materialize((0,))
    for module in nn.ModuleList(layers).modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            placeholder = unused.pop(0)
            placeholder.data = parameter.data
            setattr(module, name, placeholder)
