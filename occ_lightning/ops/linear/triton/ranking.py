"""Launches the kernels that compute the target's rank and the top k classes."""

import math

import torch
from torch import Tensor

from occ_lightning.ops.linear.query import Query, Sum, TopK
from occ_lightning.ops.linear.triton import launch, statistics, tiles
from occ_lightning.ops.options import Layer

_SORT_BYTES = 40  # for each candidate: its score, and the results and workspace of `sort`
_SLOT_BLOCK = 1024


def compute_target_scores(layer: Layer, target: Tensor, dtype: torch.dtype) -> Tensor:
    launcher = launch.Launcher(layer, Query(target), dtype)
    scores = launcher.allocate(launcher.row_count).zero_()
    for chunk in launcher.iterate_chunks():
        statistics.store_target_scores(launcher, chunk, scores)
    return scores


def count_preceding_classes(
    layer: Layer,
    target: Tensor,
    target_scores: Tensor | None,
    excluded: Tensor | None,
    row_mask: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    if target_scores is None:
        target_scores = compute_target_scores(layer, target, dtype)
    target_scores = launch.convert_tensor(target_scores, torch.float32)
    launcher = launch.Launcher(layer, Query(target, excluded, row_mask=row_mask), dtype)
    tile = launcher.tiles.scores
    counts = launcher.allocate(launcher.row_count, dtype=torch.int64).zero_()
    grid = launcher.get_row_grid(tile)
    for chunk in launcher.iterate_chunks():
        launcher.launch_kernel("count_preceding_classes", grid, chunk, tile, target_scores, counts)
    return counts


def compute_top_k(layer: Layer, k: int, excluded: Tensor | None, dtype: torch.dtype) -> TopK:
    tile = tiles.get_tiles(dtype, layer.input.shape[1]).scores
    tile_count = launch.divide_up(len(layer.weight), tile.block_classes)
    row_bytes = 4 * tile_count + _SORT_BYTES * min(k, tile_count) * tile.block_classes
    chunk_size = max(1, 2 * launch.get_buffer_bytes(layer, dtype) // row_bytes)
    if chunk_size > tile.block_rows:
        chunk_size -= chunk_size % tile.block_rows
    shape = len(layer.input), k
    log_probs = layer.input.new_empty(shape, dtype=torch.float32)
    classes = layer.input.new_empty(shape, dtype=torch.int64)
    for start in range(0, len(layer.input), chunk_size):
        rows = slice(start, start + chunk_size)
        query = Query(excluded=None if excluded is None else excluded[rows])
        launcher = launch.Launcher(layer._replace(input=layer.input[rows]), query, dtype)
        _select_top_k(launcher, k, tile_count, TopK(log_probs[rows], classes[rows]))
    return TopK(log_probs, classes)


def _select_top_k(launcher: launch.Launcher, k: int, tile_count: int, result: TopK) -> None:
    """Fill `result`. The top `k` classes are in the `k` tiles with the highest maxima.

    The first pass computes `tile_maxima`, and the second stores the selected tiles' scores.
    """
    row_count, tile, slot_count = launcher.row_count, launcher.tiles.scores, min(k, tile_count)
    tile_maxima = launcher.allocate(row_count, tile_count)
    sums = statistics.run_statistics_pass(launcher, tile_maxima=tile_maxima)[0].sums
    slots = tile_maxima.view(torch.int32)
    slot_tiles = launcher.allocate(row_count, slot_count, dtype=torch.int64)
    launch.run_kernel(
        "assign_slots",
        slots.device,
        (row_count,),
        slots,
        tile_maxima.topk(slot_count, sorted=False).values.amin(1),
        slot_tiles,
        tile_count,
        slot_count,
        BLOCK=_SLOT_BLOCK,
    )
    candidates = launcher.allocate(row_count, slot_count * tile.block_classes)
    grid = launcher.get_row_grid(tile)
    for chunk in launcher.iterate_chunks():
        launcher.launch_kernel(
            "store_candidates", grid, chunk, tile, slots, candidates, tile_count, slot_count
        )
    # The candidates are in index order, which a stable sort keeps among ties.
    scores, positions = (x[:, :k] for x in candidates.sort(descending=True, stable=True))
    logsumexp = sums[Sum.LOG_EXPONENTIALS, :, None]
    torch.sub(scores, logsumexp.nan_to_num(math.nan, math.nan, -math.inf), out=result.log_probs)
    class_tiles = slot_tiles.gather(1, positions // tile.block_classes)
    offsets = positions % tile.block_classes
    torch.add(offsets, class_tiles, alpha=tile.block_classes, out=result.classes)
    result.classes.masked_fill_(logsumexp.isnan(), -1)
