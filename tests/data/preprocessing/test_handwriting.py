"""Handwriting normalization removes ruled lines, boxes and borders."""

import numpy as np
import pytest
from helpers.digit_directories import load_sample_digits
from helpers.photos import render_photo
from PIL import ImageDraw

from occ_lightning.data.preprocessing.handwriting import normalize_character


def draw_ruled_lines(draw, width, height):
    for y in range(15, height, 70):
        draw.line([(0, y), (width, y + 3)], fill=60, width=2)


def draw_grid(draw, width, height):
    draw_ruled_lines(draw, width, height)
    for x in range(25, width, 70):
        draw.line([(x, 0), (x, height)], fill=60, width=2)


def draw_box(draw, width, height):
    draw.rectangle([2, 2, width - 3, height - 3], outline=30, width=3)


def draw_inset_box(draw, width, height):
    draw.rectangle([7, 7, width - 8, height - 8], outline=30, width=2)


def draw_bottom_border(draw, width, height):
    draw.rectangle([0, height - 9, width, height], fill=50)


def normalize_image(image):
    return normalize_character(np.asarray(image), (28, 28), "mnist").ravel().astype(float)


@pytest.mark.parametrize(
    "draw_lines", [draw_ruled_lines, draw_grid, draw_box, draw_inset_box, draw_bottom_border]
)
def test_lines_do_not_change_the_normalized_character(draw_lines):
    generator, similarities = np.random.RandomState(0), []
    for digit in load_sample_digits("test", 30)[0]:
        image = render_photo(digit, generator, noise=2).convert("L")
        expected = normalize_image(image)
        draw_lines(ImageDraw.Draw(image), *image.size)
        similarities.append(np.corrcoef(expected, normalize_image(image))[0, 1])
    assert np.quantile(similarities, 0.1) > 0.8


def test_tightly_cropped_character_keeps_its_strokes():
    plus_sign = np.full((100, 100), 240, np.uint8)
    plus_sign[44:56], plus_sign[:, 44:56] = 10, 10
    foreground = normalize_image(plus_sign).reshape(28, 28) > 128
    assert foreground.sum(0).max() >= 19
    assert foreground.sum(1).max() >= 19
