"""The built-in cnn and mlp. Checkpoints store their layers' indices, which must not change."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import nn

from occ_lightning.data import DataSpec, ImagePreprocessor
from occ_lightning.models.input_encoding import FeatureEncoder, InputEncoding

BACKBONE_NAMES = ("auto", "cnn", "mlp")


def get_default_channels(spec: DataSpec) -> list[int]:
    """Return fixed channels for handwriting, or else enough stages to downsample to 8 pixels."""
    if not isinstance(spec.preprocessor, ImagePreprocessor) or spec.handwriting:
        return [16, 32, 64]
    if spec.has_many_classes and spec.input_shape[0] == 1:  # such as a script's characters
        stage_count = max(2, math.ceil(math.log2(min(spec.input_shape[1:]) / 4)))
        return [min(16 << stage, 128) for stage in range(stage_count)]
    stage_count = max(2, math.ceil(math.log2(max(spec.input_shape[1:]) / 8)))
    return [min(32 << stage, 128) for stage in range(stage_count)]


def build_cnn(
    input_shape: Sequence[int], channels: Sequence[int], convs_per_stage: int
) -> nn.Sequential:
    """Build one stage for each entry of `channels`. Each stage halves the height and width."""
    in_channels, min_side = input_shape[0], min(input_shape[1:])
    layers: list[nn.Module] = []
    for stage, out_channels in enumerate(channels):
        kernel_size = 5 if stage == 0 else 3
        layers.append(
            nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
        )
        if min_side >= 2:
            # Pooling first leaves a quarter of the values for batch norm and ReLU.
            layers.append(nn.MaxPool2d(2))
            min_side //= 2
        layers += [nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
        for _ in range(convs_per_stage - 1):
            layers.append(nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False))
            layers += [nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
        in_channels = out_channels
    return nn.Sequential(*layers)


def build_mlp(
    widths: Sequence[int], dropout: float | None, input_layer: nn.Module | None = None
) -> nn.Sequential:
    layers: list[nn.Module] = [input_layer or nn.Flatten()]
    for in_features, out_features in pairwise(widths):
        # ReLU and dropout share one entry, so that `dropout` changes no state_dict key.
        activation = nn.Sequential(nn.ReLU(True), nn.Dropout(dropout)) if dropout else nn.ReLU(True)
        linear = nn.Linear(in_features, out_features, bias=False)
        layers += [linear, nn.BatchNorm1d(out_features), activation]
    return nn.Sequential(*layers)


def build_mlp_backbone(
    input_shape: Sequence[int],
    encoding: InputEncoding,
    hidden: Sequence[int],
    dropout: float | None,
) -> nn.Sequential:
    in_features = math.prod(input_shape) + encoding.bin_count
    return build_mlp([in_features, *hidden], dropout, _build_input_layer(encoding))


def replace_mlp_encoding(mlp: Any, input_shape: Sequence[int], encoding: InputEncoding) -> None:
    """Resize `mlp` before a load, keeping the Parameter object that an optimizer may hold."""
    linear = mlp[1]
    mlp[0] = _build_input_layer(encoding).to(linear.weight)
    linear.in_features = math.prod(input_shape) + encoding.bin_count
    linear.weight.data = linear.weight.new_zeros(linear.out_features, linear.in_features)


def _build_input_layer(encoding: InputEncoding) -> nn.Module:
    return FeatureEncoder(encoding) if encoding.bins or encoding.scaling else nn.Flatten()
