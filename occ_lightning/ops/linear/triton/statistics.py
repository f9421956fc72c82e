"""Launches the kernels that compute `RowStatistics`."""

import torch
from torch import Tensor

from occ_lightning.ops.linear.query import Query, RowStatistics, Sum
from occ_lightning.ops.linear.triton import launch, tiles
from occ_lightning.ops.linear.triton.arguments import Partials
from occ_lightning.ops.options import Layer

_MERGE_ROWS = 16
# A Jacobian is saved if it has at most `_MAX_JACOBIAN_ELEMENTS` elements, or if the layer has at
# least `_MIN_CLASSES_PER_FEATURE` classes per feature, which limits the Jacobian to 0.4% of the
# memory of 16-bit scores.
_MAX_JACOBIAN_ELEMENTS, _MIN_CLASSES_PER_FEATURE = 4 << 20, 512


def compute_statistics(layer: Layer, query: Query, dtype: torch.dtype) -> RowStatistics:
    return run_statistics_pass(launch.Launcher(layer, query, dtype))[0]


def should_compute_jacobian(layer: Layer, query: Query) -> bool:
    """Return whether a Jacobian determines the input's gradient, and is small enough to save."""
    (row_count, feature_count), class_count = layer.input.shape, layer.weight.shape[0]
    return launch.is_plain_query(query) and (
        class_count >= _MIN_CLASSES_PER_FEATURE * feature_count
        or row_count * feature_count <= _MAX_JACOBIAN_ELEMENTS
    )


def compute_statistics_with_jacobian(
    layer: Layer, query: Query, dtype: torch.dtype
) -> tuple[RowStatistics, Tensor]:
    """Return the statistics, and the Jacobian of `Sum.LOG_EXPONENTIALS` with respect to the input.

    The Jacobian has shape (rows, features). It adds one matmul to the forward pass, and removes two
    from the backward pass.
    """
    return run_statistics_pass(launch.Launcher(layer, query, dtype), has_jacobian=True)


def run_statistics_pass(
    launcher: launch.Launcher, has_jacobian: bool = False, tile_maxima: Tensor | None = None
) -> tuple[RowStatistics, Tensor]:
    """Return the statistics and the Jacobian, and fill `tile_maxima` of shape (rows, tiles)."""
    row_count, query = launcher.row_count, launcher.query
    tile = launcher.tiles.input_gradient if has_jacobian else launcher.tiles.scores
    jacobian_width = launcher.feature_count if has_jacobian else 0
    padded_width = launcher.width if has_jacobian else 0
    grid = launcher.get_row_grid(tile, 4 * row_count * (padded_width + len(Partials._fields)))
    shape = grid[1], row_count
    sums = launcher.allocate(len(Sum), row_count).zero_()
    jacobian = launcher.allocate(row_count, jacobian_width).zero_()
    partials = Partials._make(
        [
            *(launcher.allocate(*shape) for _ in range(4)),
            launcher.allocate(*shape, dtype=torch.int32),
            launcher.allocate(*shape, padded_width),
        ]
    )
    tile_maxima = launcher.allocate(0, 0) if tile_maxima is None else tile_maxima
    for chunk in launcher.iterate_chunks():
        arguments = partials, tile_maxima, tile_maxima.shape[1]
        launcher.launch_kernel(
            "accumulate_statistics", grid, chunk, tile, *arguments, HAS_JACOBIAN=has_jacobian
        )
        if query.target is not None:
            store_target_scores(launcher, chunk, sums[Sum.TARGET_SCORE])
    max_scores = launcher.allocate(row_count * query.needs_argmax).zero_()
    classes = torch.zeros_like(max_scores, dtype=torch.int64)
    launch.run_kernel(
        "merge_statistics",
        sums.device,
        (launch.divide_up(row_count, _MERGE_ROWS),),
        partials,
        launcher.row_indices,
        launcher.target,
        sums,
        max_scores,
        classes,
        jacobian,
        row_count,
        launcher.class_count,
        jacobian_width,
        grid[1],
        int(query.needs_squares),
        int(query.needs_argmax),
        FEATURES=tiles.MAX_FEATURES,
        BLOCK_ROWS=_MERGE_ROWS,
    )
    return RowStatistics(sums, max_scores, classes), jacobian


def store_target_scores(
    launcher: launch.Launcher, chunk: launch.ClassChunk, scores: Tensor
) -> None:
    """Set `scores` in the rows whose target is in `chunk`."""
    tile = launcher.tiles.scores
    grid = (launch.divide_up(launcher.row_count, min(tile.block_rows, tile.block_classes)),)
    launcher.launch_kernel("store_target_scores", grid, chunk, tile, scores)
