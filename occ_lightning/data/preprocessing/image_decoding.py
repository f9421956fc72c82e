"""Decodes one image file or PIL image to a uint8 array of a fixed shape."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from occ_lightning.data.preprocessing import handwriting
from occ_lightning.data.spec import ImagePreprocessor

ImageFile = Path | Image.Image
PixelRange = tuple[float, float]
# The channel count, height, width and, for a bit depth above 8, the pixel range.
ImageHeader = tuple[int, int, int, PixelRange | None]

MAX_PIXELS = 150_000_000
_FORMAT_SUFFIXES = {
    "PNG": [".png"],
    "JPEG": [".jpg", ".jpeg", ".jfif"],
    "BMP": [".bmp"],
    "GIF": [".gif"],
    "TIFF": [".tif", ".tiff"],
    "WEBP": [".webp"],
    "PPM": [".ppm", ".pgm"],
    "AVIF": [".avif"],
}
IMAGE_SUFFIXES = frozenset(suffix for suffixes in _FORMAT_SUFFIXES.values() for suffix in suffixes)
# Keyed by EXIF orientation. ImageOps.exif_transpose rewrites all tags and fails on malformed tags.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
_HOT_PIXEL_FRACTION = 0.002
_MIN_LEVELS = 32  # out of 256; with fewer levels, truncation to 8 bits loses too much contrast


def read_header(file: ImageFile) -> ImageHeader:
    with _open_image(file) as image:
        # Check `image.info` first: `getexif` decodes all the pixels of a PNG.
        is_transposed = (
            "exif" in image.info and _get_orientation(image) in _AXIS_SWAPPING_ORIENTATIONS
        )
        channel_count = 1 if Image.getmodebase(image.mode) == "L" else 3
        actual_range = (
            _compute_pixel_range(np.asarray(image)) if _has_high_bit_depth(image) else None
        )
        return channel_count, *(image.size if is_transposed else image.size[::-1]), actual_range


def select_pixel_range(ranges: Sequence[PixelRange]) -> PixelRange | None:
    """Return the pixel values that map to 0 and 256.

    This is a standard range if the images span at least 1/8 of it, or else their actual range.
    """
    if not ranges:
        return None
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    for upper_bound in 1, 256, 65536:
        if (
            low >= 0
            and high <= upper_bound
            and (low == high or high - low >= upper_bound * _MIN_LEVELS / 256)
        ):
            return 0.0, float(upper_bound)
    return low, low + (high - low or 1) * 256 / 255


def read_image(file: ImageFile, shape: Sequence[int], preprocessor: ImagePreprocessor) -> Any:
    """Decode `file`, apply its orientation, remove its alpha channel and resize it to `shape`.

    If `preprocessor.handwriting` is set, also normalize the character to that style.
    """
    (channel_count, height, width), style = shape, preprocessor.handwriting
    with _open_image(file) as source_image:
        working_size = handwriting.MAX_WORKING_SIZE if style else 2 * max(height, width)
        if isinstance(file, Path):  # `draft` would mutate the caller's PIL image
            # Decode a JPEG at reduced resolution.
            source_image.draft(None, (working_size, working_size))
        is_16_bit_color = source_image.mode in ("RGB", "RGBA") and ";16" in str(
            getattr(source_image, "tile", "")
        )
        image = _apply_orientation(source_image)
        if _has_high_bit_depth(image):
            image = _convert_to_uint8(np.asarray(image), preprocessor.pixel_range)
        elif is_16_bit_color and np.ptp(np.asarray(image)[..., :3]) < _MIN_LEVELS // 2:
            # Pillow reads only the top 8 bits of 16-bit color.
            raise ValueError(
                f"its 16-bit color values span fewer than {_MIN_LEVELS // 2} of 256 levels; "
                "save it as 8-bit color or as grayscale"
            )
        image = _remove_alpha(image, is_handwriting=bool(style))
    if style:
        image = image.convert("L")
        image.thumbnail((working_size, working_size))
        image = Image.fromarray(
            handwriting.normalize_character(np.asarray(image), (height, width), style)
        )
    image = image.convert("L" if channel_count == 1 else "RGB")
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    return pixels.reshape(height, width, channel_count).transpose(2, 0, 1)


@contextmanager
def _open_image(file: ImageFile) -> Iterator[Image.Image]:
    try:
        with (
            Image.open(file, formats=list(_FORMAT_SUFFIXES))
            if isinstance(file, Path)
            else nullcontext(file) as image
        ):
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise ValueError(f"{file} has more than the limit of {MAX_PIXELS:,} pixels") from error
    except (OSError, SyntaxError, ValueError, RuntimeError) as error:  # libavif: RuntimeError
        raise ValueError(f"cannot read the image {file}: {error}") from error


def _get_orientation(image: Image.Image) -> Any:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except SyntaxError, ValueError, struct.error:  # a malformed EXIF block
        return None


def _apply_orientation(image: Image.Image) -> Image.Image:
    image.load()  # for a TIFF, `load` applies the orientation and removes the orientation tag
    transposition = _TRANSPOSITIONS.get(_get_orientation(image))
    return image if transposition is None else image.transpose(transposition)


def _has_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _compute_pixel_range(pixels: Any) -> PixelRange:
    """Return the minimum and maximum, excluding `_HOT_PIXEL_FRACTION` of `pixels` at each end."""
    if not np.isfinite(pixels).all():
        raise ValueError("its pixels contain NaN or infinity")
    trim_count = min(1 + int(_HOT_PIXEL_FRACTION * pixels.size), pixels.size // 2)
    ranks = [trim_count, -1 - trim_count]
    low, high = np.partition(pixels.ravel(), ranks)[ranks]
    return (float(low), float(high)) if low < high else (float(pixels.min()), float(pixels.max()))


def _convert_to_uint8(pixels: Any, training_range: PixelRange | None) -> Image.Image:
    """Scale `pixels` to uint8. `Image.convert` would clip the values instead."""
    actual_range = _compute_pixel_range(pixels)
    low, high = training_range or select_pixel_range([actual_range]) or actual_range
    if actual_range[0] < actual_range[1] and (
        actual_range[0] > high + (high - low) or actual_range[1] < low - (high - low)
    ):
        raise ValueError(
            f"its pixel values range from {actual_range[0]:g} to {actual_range[1]:g}, but those "
            f"of the training images range from {low:g} to {high:g}"
        )
    scaled_pixels = (pixels.astype(np.float64) - low) * (256 / (high - low))
    return Image.fromarray(scaled_pixels.clip(0, 255).astype(np.uint8))


def _remove_alpha(image: Image.Image, is_handwriting: bool) -> Image.Image:
    """Composite `image` on white, or on black if it is light handwriting with no background."""
    if not image.has_transparency_data:
        return image
    image, background = image.convert("RGBA"), "white"
    if is_handwriting:
        gray, alpha = np.asarray(image.convert("LA"), np.float32).reshape(-1, 2).T
        background = "black" if gray @ alpha > 128 * alpha.sum() and alpha.mean() < 128 else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image)
