"""Renders MNIST digits as simulated photos and drawings, and writes image directories."""

import numpy as np
from PIL import ExifTags, Image


def render_photo(digit, generator, background=235, foreground=20, shade=0.0, noise=0.0):
    """Return `digit` enlarged and off-center, with an illumination gradient of `shade`."""
    size = int(generator.randint(80, 200))
    height, width = (size + int(generator.randint(20, 200)) for _ in range(2))
    canvas = Image.new("L", (width, height))
    corner = int(generator.randint(width - size)), int(generator.randint(height - size))
    canvas.paste(Image.fromarray(digit).resize((size, size), Image.Resampling.BICUBIC), corner)
    gray = background + (foreground - background) * (np.asarray(canvas) / 255)
    gray = gray * np.linspace(1 - shade, 1, width) + generator.normal(0, noise, gray.shape)
    return Image.fromarray(gray.clip(0, 255).astype(np.uint8)).convert("RGB")


def save_with_exif_rotation(image, path):
    """Save `image` rotated by 90 degrees, with the EXIF orientation that undoes the rotation."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def render_transparent_digit(digit, color):
    """Return an image of uniform `color` whose alpha channel is `digit`."""
    image = Image.new("RGBA", (112, 112), color)
    image.putalpha(Image.fromarray(digit).resize((112, 112), Image.Resampling.BICUBIC))
    return image


def write_class_directories(directory, images, labels, suffix=".png"):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / str(label) / f"{index}{suffix}")
    return directory
