"""Random affine and elastic augmentation of image batches."""

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate

from occ_lightning.data.spec import DataSpec

_ELASTIC_GRID_SIZE = 5  # control points per side


def to_float(inputs: Tensor) -> Tensor:
    """Divide uint8 `inputs` by 255, like torchvision's ToTensor. Other dtypes are unchanged."""
    return inputs / 255 if inputs.dtype == torch.uint8 else inputs


def get_default_distortion(spec: DataSpec) -> float:
    if spec.handwriting:
        return 0.1
    return 0.07 if spec.has_many_classes and len(spec.input_shape) == 3 else 0.0


def apply_random_warp(
    images: Tensor, strength: float, generator: torch.Generator, elastic: float = 0.0
) -> Tensor:
    """Apply an independent random affine transform to each of `images`, of shape (N, C, H, W).

    Each entry of the 2 x 3 matrix differs from the identity by at most `strength`. Coordinates
    span -1 to 1, so 0.1 scales by up to 10% and translates by up to 5% of the side. `elastic` is
    the maximum displacement of each control point of an elastic deformation, in the same units.
    """
    noise = torch.empty(len(images), 2, 3).uniform_(-strength, strength, generator=generator)
    images = to_float(images)
    dtype = torch.promote_types(images.dtype, torch.float32)  # a 16-bit grid is too imprecise
    matrices = (torch.eye(2, 3) + noise).to(images.device, dtype, non_blocking=True)
    grid = affine_grid(matrices, list(images.shape), align_corners=False)
    if elastic:
        shifts = torch.empty(len(images), 2, _ELASTIC_GRID_SIZE, _ELASTIC_GRID_SIZE)
        shifts = shifts.uniform_(-elastic, elastic, generator=generator).to(grid)
        shifts = interpolate(shifts, images.shape[2:], mode="bilinear", align_corners=True)
        grid += shifts.permute(0, 2, 3, 1)
    warped_images = grid_sample(
        images.to(dtype), grid.to(dtype), padding_mode="border", align_corners=False
    )
    return warped_images.to(images.dtype)
