"""Fits the preprocessor of image files, and decodes them eagerly or once per batch."""

import hashlib
import math
import statistics
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occ_lightning.data.hashing import Hashes, hash_rows
from occ_lightning.data.preprocessing import handwriting
from occ_lightning.data.preprocessing.array_values import validate_mask, validate_value_range
from occ_lightning.data.preprocessing.image_decoding import (
    ImageFile,
    ImageHeader,
    read_header,
    read_image,
    select_pixel_range,
)
from occ_lightning.data.spec import ArrayPreprocessor, DataSpec, ImagePreprocessor

MAX_BYTES_IN_MEMORY = 2 << 30
DEFAULT_IMAGE_SIZE = 64
_DECODE_BATCH_SIZE = 256
_MIN_BYTES_FOR_THREADS = 20_000  # for smaller files, thread overhead exceeds the decoding time


@dataclass(frozen=True, eq=False)
class ImageFiles:
    """The `Inputs` of image files or PIL images.

    Attributes:
        size: The training resolution, in the format of `compute_scaled_size`.
        stream: Whether to decode per batch. If None, true above `MAX_BYTES_IN_MEMORY`.
    """

    files: Sequence[ImageFile]
    size: int | Sequence[int] | None = None
    stream: bool | None = None
    _encoder_cache: list[ImageEncoder] = field(default_factory=list)  # at most one entry

    def __len__(self) -> int:
        return len(self.files)

    @cached_property
    def hashes(self) -> Hashes:
        """Hashes of the decoded pixels, so that a copy in another file format matches."""
        return self._get_encoder(*self.fit_preprocessor(torch.arange(len(self)))).hashes

    def iter_feature_columns(self) -> Iterable[NDArray[Any]]:
        return ()

    def fit_preprocessor(self, rows: Tensor) -> tuple[tuple[int, ...], ImagePreprocessor]:
        """Fit to `rows`: maximum channel count, and median size up to `DEFAULT_IMAGE_SIZE`."""
        indices = rows.tolist()
        channel_counts, heights, widths, pixel_ranges = zip(
            *(self._headers[row] for row in indices), strict=True
        )
        height, width = statistics.median_low(heights), statistics.median_low(widths)
        size = self.size or min(DEFAULT_IMAGE_SIZE, max(height, width))
        shape = (max(channel_counts), *compute_scaled_size(size, height, width))
        pixel_range = select_pixel_range(list(filter(None, pixel_ranges)))
        base_preprocessor = ImagePreprocessor(pixel_range=pixel_range)
        sample_files = [self.files[row] for row in indices[:: len(indices) // 100 + 1]]
        sample = np.stack(_decode_images(sample_files, shape, base_preprocessor))
        is_binary = sample.max() == 1 and all(
            read_image(file, shape, base_preprocessor).max() <= 1 for file in self.files
        )
        return shape, ImagePreprocessor(
            "binary" if is_binary else "bytes", handwriting.detect_style(sample), pixel_range
        )

    def create_encoder(self, spec: DataSpec, training: bool = False) -> ImageEncoder:
        preprocessor, shape = spec.preprocessor, spec.input_shape
        if isinstance(preprocessor, ArrayPreprocessor) and spec.storage_dtype == torch.uint8:
            preprocessor = ImagePreprocessor(preprocessor.values)  # trained on a uint8 Dataset
        if (
            not isinstance(preprocessor, ImagePreprocessor)
            or len(shape) != 3
            or shape[0] not in (1, 3)
        ):
            raise ValueError(
                f"{self.files[0]} is an image, but the model was trained on other inputs, of shape "
                f"{shape}, and has no image preprocessor; pass inputs in the training format"
            )
        validate_value_range("bytes", spec, str(self.files[0]))
        return self._get_encoder(shape, preprocessor)

    @cached_property
    def checksums(self) -> NDArray[np.uint8]:
        """SHA-256 of each file. Decoded pixels may differ between decoder versions."""
        digests = (hashlib.sha256(Path(str(file)).read_bytes()).digest() for file in self.files)
        return np.frombuffer(b"".join(digests), np.uint8).reshape(len(self), -1)

    @cached_property
    def _headers(self) -> list[ImageHeader]:
        return [read_header(file) for file in self.files]

    def _get_encoder(self, shape: tuple[int, ...], preprocessor: ImagePreprocessor) -> ImageEncoder:
        cache = self._encoder_cache
        if not cache or (cache[0].shape, cache[0].preprocessor) != (shape, preprocessor):
            cache[:] = [ImageEncoder(self, shape, preprocessor)]
        return cache[0]


class ImageEncoder:
    """Decodes all images into `pixels` on construction, or per batch if they are streamed."""

    def __init__(
        self, images: ImageFiles, shape: tuple[int, ...], preprocessor: ImagePreprocessor
    ) -> None:
        self.images, self.shape, self.preprocessor = images, shape, preprocessor
        self.pixels: Tensor | None = None
        is_too_large = len(images) * math.prod(shape) > MAX_BYTES_IN_MEMORY
        if not (is_too_large if images.stream is None else images.stream):
            pixels = torch.empty(len(images), *shape, dtype=torch.uint8)
            for rows in torch.arange(len(images)).split(_DECODE_BATCH_SIZE):
                pixels[rows] = self(rows)
            self.pixels = pixels

    def __call__(self, rows: Tensor) -> Tensor:
        if self.pixels is not None:
            return self.pixels.index_select(0, rows)
        files = [self.images.files[row] for row in rows.tolist()]
        images = _decode_images(files, self.shape, self.preprocessor)
        batch = torch.from_numpy(np.array(images, np.uint8).reshape(len(rows), *self.shape))
        if self.preprocessor.values == "binary":
            for file, image in zip(files, batch, strict=True):
                validate_mask(image, "binary", str(file))
        return batch

    @cached_property
    def hashes(self) -> Hashes:
        batches = torch.arange(len(self.images)).split(_DECODE_BATCH_SIZE)
        return np.concatenate([hash_rows(self(rows).numpy()) for rows in batches])

    @property
    def checksums(self) -> NDArray[np.uint8]:
        return self.images.checksums


def compute_scaled_size(size: int | Sequence[int], height: int, width: int) -> tuple[int, int]:
    """Return the resized (height, width). `size` is the longer side, or (height, width)."""
    if not isinstance(size, int):
        return size[0], size[1]
    scale = size / max(height, width)
    return max(1, round(height * scale)), max(1, round(width * scale))


def _decode_images(
    files: Sequence[ImageFile], shape: tuple[int, ...], preprocessor: ImagePreprocessor
) -> list[Any]:
    decode_image = partial(read_image, shape=shape, preprocessor=preprocessor)
    first_file = files[0] if files else None
    if not isinstance(first_file, Path) or first_file.stat().st_size < _MIN_BYTES_FOR_THREADS:
        return list(map(decode_image, files))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(decode_image, files))
