"""Normalizes a photo or scan of one character to the format of MNIST or EMNIST."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

Pixels = NDArray[Any]


class Style(NamedTuple):
    box_size: int  # the longer side of the character's bounding box, in a 28 x 28 image
    centers_by_mass: bool  # if false, the bounding box is centered


STYLES = {"mnist": Style(20, True), "emnist": Style(24, False)}
MAX_WORKING_SIZE = 400  # a higher resolution is slower and no more accurate
_IMAGE_SIZE = 28
_FOREGROUND_THRESHOLD = 64  # gray level; above the amplitude of JPEG artifacts
_MIN_CONTRAST = 8  # gray levels
_NOISE_PEAK_RATIO = 10  # peak noise amplitude / median noise amplitude
_MAX_BLANK_CONTRAST = 25  # gray levels
_MIN_EXTENT = 0.015  # fraction of the image side; smaller components are noise
_BACKGROUND_THRESHOLD = 0.12  # fraction of the peak foreground intensity
_MIN_LINE_LENGTH, _MAX_LINE_SLOPE = 0.97, 0.03  # the length is a fraction of the image side
_MIN_BOX_FILL, _MIN_REMAINING_FRACTION = 0.88, 0.1
_MIN_STROKE_WIDTH = 0.09  # fraction of the character size; pen strokes are thinner than MNIST's


def detect_style(images: Pixels) -> str | None:
    """Return "mnist" if over 95% of `images` (N, C, H, W) match the MNIST style, or else None."""
    if images.dtype != np.uint8 or images.shape[1:] != (1, _IMAGE_SIZE, _IMAGE_SIZE):
        return None
    return "mnist" if _match_style(images[:, 0], STYLES["mnist"]).mean() > 0.95 else None


def normalize_character(gray: Pixels, shape: tuple[int, int], style_name: str) -> Pixels:
    """Crop, scale and center the character, light on black. A normalized image is unchanged."""
    style = STYLES[style_name]
    if gray.shape == shape == (_IMAGE_SIZE, _IMAGE_SIZE) and _match_style(gray[None], style)[0]:
        return gray
    canvas = Image.new("L", shape[::-1])
    image = gray.astype(np.float32)
    character = (
        None if _is_blank(image) else _crop_character(_remove_lines(_extract_foreground(image)))
    )
    if character is not None:
        scale = style.box_size / _IMAGE_SIZE * min(shape) / max(character.shape)
        height, width = (max(1, round(side * scale)) for side in character.shape)
        resized = np.asarray(
            Image.fromarray(character).resize((width, height), Image.Resampling.LANCZOS)
        )
        resized = np.clip(resized / min(1, resized.max()), 0, 1)
        y, x = ndimage.center_of_mass(resized) if style.centers_by_mass else (height / 2, width / 2)
        corner = round(shape[1] / 2 - x), round(shape[0] / 2 - y)
        canvas.paste(Image.fromarray((resized * 255).round().astype(np.uint8)), corner)
    return np.asarray(canvas)


def _match_style(images: Pixels, style: Style) -> NDArray[np.bool_]:
    """Return a mask of the `images` that are dark, centered and of the size `style.box_size`."""
    is_foreground, coordinates = images > _FOREGROUND_THRESHOLD, np.arange(_IMAGE_SIZE)
    is_match: NDArray[np.bool_] = images.mean((1, 2)) < 110
    box_sizes = np.zeros(len(images))
    for axis in 1, 2:
        is_occupied, mass = is_foreground.any(axis), images.sum(axis, dtype=np.float32)
        start, end = is_occupied.argmax(1), _IMAGE_SIZE - 1 - np.flip(is_occupied, 1).argmax(1)
        center = (
            mass @ coordinates / np.maximum(mass.sum(1), 1)
            if style.centers_by_mass
            else (start + end) / 2
        )
        is_match &= np.abs(center - _IMAGE_SIZE / 2) <= 1.5
        box_sizes = np.maximum(box_sizes, end - start + 1)
    return is_match & (style.box_size - 5 <= box_sizes) & (box_sizes <= style.box_size + 2)


def _is_blank(gray: Pixels) -> bool:
    """Return whether `gray` is only noise after a band-pass filter removes uneven illumination."""
    size = 1 + 2 * (1 + max(gray.shape) // 200)
    margin = 3 * size
    detail = ndimage.uniform_filter(gray, size) - ndimage.uniform_filter(gray, 2 * margin + 1)
    detail = np.abs(detail[margin:-margin, margin:-margin])  # exclude the filters' edge artifacts
    if detail.size < gray.size / 2:
        return False
    noise_peak = max(_MIN_CONTRAST / 2, _NOISE_PEAK_RATIO * np.median(detail))
    return bool(detail.max() < min(noise_peak, _MAX_BLANK_CONTRAST))


def _extract_foreground(gray: Pixels) -> Pixels:
    """Map the background to 0 and the strokes to 1, for either polarity and any illumination."""
    window = max(3, min(gray.shape) // 2)
    detail = gray - ndimage.uniform_filter(gray, 2 * window)
    detail -= np.median(detail)
    if (detail**3).mean() < 0:  # negative skewness means dark strokes on a light background
        gray = 255 - gray
    foreground = ndimage.white_tophat(gray, window)
    foreground = foreground - np.median(foreground[foreground <= foreground.max() / 2])
    peak = ndimage.uniform_filter(foreground, 1 + max(gray.shape) // 150).max()
    foreground = (
        np.clip(foreground / peak, 0, 1) if peak >= _MIN_CONTRAST else np.zeros_like(foreground)
    )
    return np.asarray(np.where(foreground > _BACKGROUND_THRESHOLD, foreground, 0), np.float32)


def _remove_lines(foreground: Pixels) -> Pixels:
    """Remove lines that span the image, as on ruled paper, and a box around the character."""
    cleaned, in_line_band = foreground, np.zeros(foreground.shape, np.bool_)
    for axis in 0, 1:
        strokes, length = foreground > _BACKGROUND_THRESHOLD, foreground.shape[axis]
        band_width = 1 + 2 * round(_MAX_LINE_SLOPE * length / 2)
        is_long = ndimage.minimum_filter1d(
            ndimage.maximum_filter1d(strokes, band_width, 1 - axis),
            round(_MIN_LINE_LENGTH * length),
            axis,
            mode="constant",
        )
        if not is_long.any():
            continue
        band = ndimage.maximum_filter1d(is_long.any(axis), band_width)
        lines = strokes & np.expand_dims(band, axis)
        in_line_band |= lines
        # Keep pixels where the line exceeds its median thickness, since a stroke crosses there.
        runs, _ = ndimage.label(strokes, np.outer(*np.roll([[0, 1, 0], [1, 1, 1]], axis, 0)))
        thickness = np.bincount(runs.ravel())
        is_thin = thickness[runs] <= np.median(thickness[np.unique(runs[lines])]) * 1.5 + 1
        cleaned = np.where(lines & is_thin, 0, cleaned)

    components, component_count = ndimage.label(cleaned > _BACKGROUND_THRESHOLD, np.ones((3, 3)))
    for label, box in enumerate(ndimage.find_objects(components) if component_count > 1 else (), 1):
        mask = components[box] == label
        if in_line_band[box][mask].all():  # the intersection of two lines
            cleaned[box][mask] = 0
            continue
        is_large = min(mask.shape) > min(foreground.shape) / 4
        filled_mask = ndimage.binary_fill_holes(mask) if is_large else mask
        if (
            filled_mask.mean() > _MIN_BOX_FILL
            and (cleaned[box][filled_mask & ~mask] > 0.5).sum() > mask.sum() / 10
        ):
            cleaned = np.where(components == label, 0, cleaned)
    # A tightly cropped 1 or 7 also spans the image, so undo a removal that leaves too few pixels.
    has_character = (cleaned > 0.5).sum() > _MIN_REMAINING_FRACTION * (foreground > 0.5).sum()
    return cleaned / cleaned.max() if has_character and cleaned is not foreground else foreground


def _crop_character(foreground: Pixels) -> Pixels | None:
    """Crop to the large components and dilate to `_MIN_STROKE_WIDTH`; None without a component."""
    components, _ = ndimage.label(foreground > 0.35, np.ones((3, 3)))
    areas = np.bincount(components.ravel())
    areas[0] = 0
    if areas.max() < (_MIN_EXTENT * min(foreground.shape)) ** 2:
        return None
    strokes = (areas >= 0.03 * areas.max())[components]
    (box,) = ndimage.find_objects(strokes.astype(np.uint8))
    character: Pixels = foreground[box]
    strokes = strokes[box]
    perimeter = np.count_nonzero(strokes & ~ndimage.binary_erosion(strokes))
    stroke_width = 2 * np.count_nonzero(strokes) / perimeter
    dilation_radius = int((_MIN_STROKE_WIDTH * max(character.shape) - stroke_width) / 2 + 0.5)
    if dilation_radius > 0:
        distances = ndimage.distance_transform_edt(~np.pad(strokes, dilation_radius))
        character = (distances <= dilation_radius).astype(np.float32)
    return character
