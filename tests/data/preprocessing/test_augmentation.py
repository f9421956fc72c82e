"""Random affine augmentation of image batches."""

import torch
from helpers.digit_directories import load_sample_digits

from occ_lightning.data.preprocessing.augmentation import apply_random_warp


def test_random_warp_differs_per_image_and_preserves_total_intensity():
    images = torch.from_numpy(load_sample_digits("train", 1)[0]).expand(8, 1, 28, 28)
    torch.testing.assert_close(apply_random_warp(images, 0, torch.Generator()), images / 255)
    warped_images = apply_random_warp(images, 0.1, torch.Generator().manual_seed(0))
    assert len(warped_images.unique(dim=0)) == 8
    torch.testing.assert_close(warped_images.sum(), images.sum() / 255, rtol=0.2, atol=0)
