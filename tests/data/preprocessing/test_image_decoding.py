"""Decoding of EXIF orientations and AVIF files."""

import struct

import numpy as np
import pytest
from helpers.photos import write_class_directories
from PIL import Image, ImageOps

from occ_lightning import ClassificationDataModule
from occ_lightning.data.preprocessing.image_decoding import read_header, read_image
from occ_lightning.data.spec import ImagePreprocessor


def create_noise_image(seed=0):
    pixels = np.random.default_rng(seed).integers(256, size=(6, 10, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def assert_decodes_to(path, expected):
    pixels = read_image(path, (3, expected.height, expected.width), ImagePreprocessor())
    np.testing.assert_array_equal(pixels.transpose(1, 2, 0), expected.convert("RGB"))
    assert read_header(path)[1:3] == (expected.height, expected.width)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".avif"])
def test_each_exif_orientation_matches_pillow(tmp_path, suffix):
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        create_noise_image().save(path := tmp_path / f"image{suffix}", exif=exif)
        with Image.open(path) as image:
            assert_decodes_to(path, ImageOps.exif_transpose(image))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
@pytest.mark.parametrize("tag", [282, 296], ids=["x_resolution", "resolution_unit"])
def test_orientation_is_applied_when_a_numeric_exif_tag_is_text(tmp_path, suffix, tag):
    entries = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", tag, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    create_noise_image().save(path := tmp_path / f"image{suffix}", exif=exif)
    with Image.open(path) as image:
        assert_decodes_to(path, image.transpose(Image.Transpose.ROTATE_270))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
@pytest.mark.parametrize("exif", [b"II*\0\x08", b"x" * 16], ids=["truncated", "invalid"])
def test_unparseable_exif_is_ignored(tmp_path, suffix, exif):
    create_noise_image().save(path := tmp_path / f"image{suffix}", exif=b"Exif\0\0" + exif)
    with Image.open(path) as image:
        assert_decodes_to(path, image)


def test_avif_directory_is_read_and_a_truncated_file_is_rejected(tmp_path):
    pixels = [np.asarray(create_noise_image(seed)) for seed in range(10)]
    write_class_directories(tmp_path, pixels, ["oak", "elm"] * 5, suffix=".avif")
    assert ClassificationDataModule(tmp_path).spec.input_shape == (3, 6, 10)
    path = tmp_path / "oak" / "0.avif"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"cannot read the image .*0\.avif"):
        ClassificationDataModule(tmp_path).describe()
