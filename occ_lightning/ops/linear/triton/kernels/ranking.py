"""The kernels of the target's rank and of the top k classes."""

import triton.language as tl

from occ_lightning.ops.linear.triton.kernels.scores import (
    INFINITY,
    compute_scores,
    define_kernel,
    get_columns,
    get_split_range,
    load_row_indices,
    load_targets,
    load_vectors,
    load_weights,
    mask_classes,
)


@define_kernel
def count_preceding_classes(
    operands: tl.tuple,
    row_count: tl.int32,
    feature_count: tl.int32,
    class_count: tl.int32,
    first_class: tl.int32,
    target_scores: tl.tensor,
    counts: tl.tensor,
    FEATURES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> None:
    """Add `dense.count_preceding_classes` of a split of the chunk to `counts`."""
    first_position = tl.program_id(0) * BLOCK_ROWS
    if tl.load(operands.row_indices + first_position) < 0:
        return
    indices = load_row_indices(operands.row_indices, first_position, row_count, BLOCK_ROWS)
    input = load_vectors(operands.input, indices, indices >= 0, feature_count, FEATURES)
    rows = indices[:, None]
    targets = load_targets(operands, rows, class_count, first_class)
    thresholds = tl.load(target_scores + rows, rows >= 0, 0.0)
    row_counts = tl.full([BLOCK_ROWS], 0, tl.int32)
    begin, end = get_split_range(class_count, BLOCK_CLASSES)
    for start in range(begin, end, BLOCK_CLASSES):
        weight = load_weights(operands, start, class_count, feature_count, FEATURES, BLOCK_CLASSES)
        scores = compute_scores(operands, input, weight, indices, start, class_count, feature_count)
        columns, target_columns = get_columns(scores), targets - start
        follows = (scores < thresholds) | ((scores == thresholds) & (columns > target_columns))
        precedes = tl.where(follows | (columns == target_columns), 0, 1)
        precedes = mask_classes(operands, precedes, 0, rows, start, row_count, class_count)
        row_counts += tl.sum(precedes, 1)
    tl.atomic_add(counts + indices, row_counts.to(tl.int64), indices >= 0, "relaxed")


@define_kernel
def assign_slots(
    slots: tl.tensor,
    thresholds: tl.tensor,
    slot_tiles: tl.tensor,
    tile_count: tl.int32,
    slot_count: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Assign slots in index order to a row's top `slot_count` tiles, and -1 to all other tiles.

    On entry, `slots` holds the bits of the tiles' float32 maxima, and `thresholds` the lowest
    maximum to select. Ties at the threshold resolve to the lowest tile indices.
    """
    row = tl.program_id(0).to(tl.int64)
    row_slots, threshold = slots + row * tile_count, tl.load(thresholds + row)
    remaining_ties = slot_count
    for start in range(0, tile_count, BLOCK):
        tiles = start + tl.arange(0, BLOCK)
        maxima = tl.load(row_slots + tiles, tiles < tile_count, 0).to(tl.float32, bitcast=True)
        remaining_ties -= tl.sum(((maxima > threshold) & (tiles < tile_count)).to(tl.int32), 0)
    next_slot = 0
    for start in range(0, tile_count, BLOCK):
        tiles = start + tl.arange(0, BLOCK)
        is_tile = tiles < tile_count
        maxima = tl.load(row_slots + tiles, is_tile, 0).to(tl.float32, bitcast=True)
        is_tie = (maxima == threshold) & is_tile
        is_selected_tie = is_tie & (tl.cumsum(is_tie.to(tl.int32), 0) <= remaining_ties)
        is_selected = ((maxima > threshold) & is_tile) | is_selected_tie
        tile_slots = next_slot + tl.cumsum(is_selected.to(tl.int32), 0) - 1
        tl.store(row_slots + tiles, tl.where(is_selected, tile_slots, -1), is_tile)
        tl.store(slot_tiles + row * slot_count + tile_slots, tiles.to(tl.int64), is_selected)
        remaining_ties -= tl.sum(is_tie.to(tl.int32), 0)
        next_slot += tl.sum(is_selected.to(tl.int32), 0)


@define_kernel
def store_candidates(
    operands: tl.tuple,
    row_count: tl.int32,
    feature_count: tl.int32,
    class_count: tl.int32,
    first_class: tl.int32,
    slots: tl.tensor,
    candidates: tl.tensor,
    tile_count: tl.int32,
    slot_count: tl.int32,
    FEATURES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> None:
    """Store the scores of the tiles that have a slot in `candidates`."""
    first_position = tl.program_id(0) * BLOCK_ROWS
    indices = load_row_indices(operands.row_indices, first_position, row_count, BLOCK_ROWS)
    input = load_vectors(operands.input, indices, indices >= 0, feature_count, FEATURES)
    rows = indices.to(tl.int64)[:, None]
    begin, end = get_split_range(class_count, BLOCK_CLASSES)
    for start in range(begin, end, BLOCK_CLASSES):
        tile = (first_class + start) // BLOCK_CLASSES
        tile_slots = tl.load(slots + rows * tile_count + tile, rows >= 0, -1)
        weight = load_weights(operands, start, class_count, feature_count, FEATURES, BLOCK_CLASSES)
        scores = compute_scores(operands, input, weight, indices, start, class_count, feature_count)
        scores = mask_classes(operands, scores, -INFINITY, rows, start, row_count, class_count)
        offsets = (rows * slot_count + tile_slots) * BLOCK_CLASSES
        tl.store(candidates + offsets + get_columns(scores), scores, tile_slots >= 0)
