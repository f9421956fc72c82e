"""The tile of each kernel variant. A tile is the block of scores that a program holds at once.

The tiles are selected to compile without register spills, and are not tuned on a GPU.
"""

from typing import NamedTuple

import torch

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FEATURE_BLOCKS = (32, 64, 128)
MAX_FEATURES = FEATURE_BLOCKS[-1]


class Tile(NamedTuple):
    block_rows: int
    block_classes: int
    num_warps: int
    num_stages: int


class Tiles(NamedTuple):
    scores: Tile  # shared by the statistics, rank and top-k, so scores round identically
    input_gradient: Tile  # also for the statistics with a Jacobian
    plain_weight_gradient: Tile  # for `launch.is_plain_query`
    weight_gradient: Tile


_LARGE, _MEDIUM = Tile(128, 64, 8, 3), Tile(128, 32, 8, 3)
_SMALL, _SHORT = Tile(64, 32, 4, 2), Tile(16, 64, 8, 2)
# Indexed by the bytes of an operand element and by the feature block.
_TILES = {
    (2, 32): Tiles(_LARGE, _LARGE, _LARGE, _MEDIUM),
    (2, 64): Tiles(_LARGE, _LARGE, _LARGE, _MEDIUM),
    (2, 128): Tiles(_LARGE, _MEDIUM, _LARGE, _MEDIUM),
    (4, 32): Tiles(_SMALL, _SMALL, _SHORT, _SHORT),
    (4, 64): Tiles(_SMALL, Tile(64, 16, 4, 2), _SHORT, _SHORT),
    (4, 128): Tiles(_SMALL, _SHORT, _SHORT, _SHORT),
}


def get_feature_block(feature_count: int) -> int:
    """Return the width of the tiles that hold `feature_count` features."""
    for feature_block in FEATURE_BLOCKS:
        if feature_count <= feature_block:
            return feature_block
    raise ValueError(f"`feature_count` must be at most {MAX_FEATURES}, got {feature_count}")


def get_tiles(dtype: torch.dtype, feature_count: int) -> Tiles:
    return _TILES[dtype.itemsize, get_feature_block(feature_count)]
