"""Converts a layer to the kernels' operands, in chunks of classes, and launches the kernels."""

import importlib
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from occ_lightning.ops.linear.query import Query
from occ_lightning.ops.linear.triton import tiles
from occ_lightning.ops.linear.triton.arguments import FEATURE_MULTIPLE, WORD_BITS, Operands
from occ_lightning.ops.options import Layer

# Each temporary buffer is limited to `max(_BUFFER_BYTES, _BUFFER_FRACTION * score_bytes)` bytes.
_BUFFER_BYTES, _BUFFER_FRACTION = 16 << 20, 1 / 400
_PROGRAMS_PER_PROCESSOR, _MAX_SPLITS, _MIN_SPLIT_TILES = 4, 256, 4
_EXCLUSION_BLOCK = 1024
COMPILER_OPTIONS = {"enable_fp_fusion": True}  # the default depends on the Triton version


class ClassChunk(NamedTuple):
    operands: Operands
    class_slice: slice

    @property
    def class_count(self) -> int:
        return len(self.operands.weight)


class Launcher:
    """Launches kernels on one layer and query.

    The classes form one chunk, unless a converted copy of the weight or the bit mask of the
    exclusions would exceed `buffer_bytes`.
    """

    def __init__(self, layer: Layer, query: Query, dtype: torch.dtype) -> None:
        self.layer, self.query, self.dtype = layer, query, dtype
        self.row_count, self.feature_count = layer.input.shape
        self.class_count = len(layer.weight)
        self.tiles = tiles.get_tiles(dtype, self.feature_count)
        self.buffer_bytes = get_buffer_bytes(layer, dtype)
        self.width = round_up(self.feature_count, FEATURE_MULTIPLE)
        self._input = convert_tensor(layer.input, dtype, self.width)
        if query.row_mask is None:
            self.row_indices = torch.arange(self.row_count, device=layer.input.device)
        else:
            self.row_indices = query.row_mask.nonzero_static(size=self.row_count).view(-1)
        if query.target is None:
            self.target = torch.full_like(self.row_indices, -1)
        else:
            self.target = convert_tensor(query.target, torch.int64)
        class_bytes = 0 if query.excluded is None else divide_up(self.row_count, 8)
        if not _is_converted(layer.weight, dtype, self.width):
            class_bytes += self.width * dtype.itemsize
        if self.width != self.feature_count:  # the weight's gradient is padded too, in float32
            class_bytes += 4 * self.width
        max_classes = self.buffer_bytes // class_bytes + 1 if class_bytes else self.class_count
        self.chunk_size = min(round_up(max_classes, WORD_BITS), self.class_count)

    def allocate(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._input.new_empty(shape, dtype=dtype)

    def iterate_chunks(self) -> Iterator[ClassChunk]:
        """Yield the chunks in order. Each chunk overwrites the previous chunk's buffers."""
        (_, weight, bias), query, dtype = self.layer, self.query, self.dtype
        weight_buffer = None
        if not _is_converted(weight, dtype, self.width):
            weight_buffer = self._input.new_zeros(self.chunk_size, self.width)
        word_count = 0 if query.excluded is None else divide_up(self.chunk_size, WORD_BITS)
        exclusion_bits = self.allocate(word_count, self.row_count, dtype=torch.int64)
        padded_count = round_up(self.class_count, WORD_BITS)
        if bias is None:
            bias = self.allocate(0)
        else:
            bias = convert_tensor(bias.detach().to(dtype), torch.float32, padded_count)
        if query.class_weight is None:
            class_weight = self.allocate(padded_count * query.needs_score_sum).fill_(1)
        else:
            class_weight = convert_tensor(query.class_weight, torch.float32, padded_count)
        for first_class in range(0, self.class_count, self.chunk_size):
            class_slice = slice(first_class, first_class + self.chunk_size)
            chunk_weight = weight.detach()[class_slice]
            if weight_buffer is not None:
                weight_buffer[: len(chunk_weight), : self.feature_count] = chunk_weight
                chunk_weight = weight_buffer[: len(chunk_weight)]
            if query.excluded is not None:
                _set_exclusion_bits(query.excluded, exclusion_bits, first_class, len(chunk_weight))
            operands = Operands(
                self._input,
                self.row_indices,
                self.target,
                chunk_weight,
                bias[first_class:],
                class_weight[first_class:],
                exclusion_bits,
                float(query.softcap),
                self.layer.bias is not None,
                query.excluded is not None,
                bool(query.needs_squares),
                bool(query.needs_score_sum),
                bool(query.needs_argmax),
            )
            yield ClassChunk(operands, class_slice)

    def get_row_grid(self, tile: tiles.Tile, split_bytes: int = 1) -> tuple[int, int]:
        """Return (row block count, class split count). Each split allocates `split_bytes`."""
        block_count = divide_up(self.row_count, tile.block_rows)
        tile_count = divide_up(self.chunk_size, tile.block_classes)
        return block_count, self._get_split_count(block_count, tile_count, split_bytes)

    def get_class_grid(self, chunk: ClassChunk, tile: tiles.Tile) -> tuple[int, int]:
        """Return (class block count, row split count) for a weight gradient."""
        block_count = divide_up(chunk.class_count, tile.block_classes)
        tile_count = divide_up(self.row_count, tile.block_rows)
        split_bytes = 4 * chunk.class_count * self.width
        return block_count, self._get_split_count(block_count, tile_count, split_bytes)

    def _get_split_count(self, block_count: int, tile_count: int, split_bytes: int) -> int:
        program_count = _PROGRAMS_PER_PROCESSOR * _get_processor_count(self._input.device)
        limits = (
            program_count // block_count,
            tile_count // _MIN_SPLIT_TILES,
            self.buffer_bytes // split_bytes,
            _MAX_SPLITS,
        )
        return max(1, min(limits))

    def launch_kernel(
        self,
        name: str,
        grid: tuple[int, ...],
        chunk: ClassChunk,
        tile: tiles.Tile,
        *arguments: Any,
        **constants: Any,
    ) -> None:
        """Launch the score kernel `name`, with `arguments` after the common parameters."""
        run_kernel(
            name,
            self._input.device,
            grid,
            chunk.operands,
            self.row_count,
            self.feature_count,
            chunk.class_count,
            chunk.class_slice.start,
            *arguments,
            FEATURES=tiles.get_feature_block(self.feature_count),
            BLOCK_ROWS=tile.block_rows,
            BLOCK_CLASSES=tile.block_classes,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            **constants,
        )


def run_kernel(
    name: str, device: torch.device, grid: tuple[int, ...], *arguments: Any, **options: Any
) -> None:
    """Launch the kernel `name` on the current stream of `device`."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        getattr(import_kernels(), name)[grid](*arguments, **options, **COMPILER_OPTIONS)


@cache
def import_kernels() -> ModuleType:
    return importlib.import_module(f"{__package__}.kernels")


def is_plain_query(query: Query) -> bool:
    """Return whether `query` sets none of `softcap`, `needs_squares` and `needs_score_sum`."""
    return not (query.softcap or query.needs_squares or query.needs_score_sum)


def get_buffer_bytes(layer: Layer, dtype: torch.dtype) -> int:
    score_bytes = len(layer.input) * len(layer.weight) * dtype.itemsize
    return max(_BUFFER_BYTES, int(score_bytes * _BUFFER_FRACTION))


def convert_tensor(tensor: Tensor, dtype: torch.dtype, width: int | None = None) -> Tensor:
    """Return `tensor` as contiguous and aligned `dtype`, padded with zeros to `width` columns."""
    tensor, column_count = tensor.detach(), tensor.shape[-1]
    width = width or column_count
    if _is_converted(tensor, dtype, width):
        return tensor
    allocate = tensor.new_empty if width == column_count else tensor.new_zeros
    result = allocate((*tensor.shape[:-1], width), dtype=dtype)
    result[..., :column_count] = tensor
    return result


def divide_up(count: int, divisor: int) -> int:
    return -(-count // divisor)


def round_up(count: int, multiple: int) -> int:
    return divide_up(count, multiple) * multiple


def _is_converted(tensor: Tensor, dtype: torch.dtype, width: int) -> bool:
    return (
        (tensor.dtype, tensor.shape[-1]) == (dtype, width)
        and tensor.is_contiguous()
        and tensor.data_ptr() % 16 == 0
    )


def _set_exclusion_bits(excluded: Tensor, bits: Tensor, first_class: int, class_count: int) -> None:
    run_kernel(
        "set_exclusion_bits",
        bits.device,
        (divide_up(excluded.numel(), _EXCLUSION_BLOCK),),
        excluded,
        bits.zero_(),
        *excluded.shape,
        *excluded.stride(),
        class_count,
        first_class,
        BLOCK=_EXCLUSION_BLOCK,
    )


@cache
def _get_processor_count(device: torch.device) -> int:
    """Return the multiprocessor count of `device`, or 1 for Triton's sequential interpreter."""
    is_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 1
