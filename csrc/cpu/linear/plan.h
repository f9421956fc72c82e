// Work partitioning of the fused output layer. It depends only on the problem, so results are
// bitwise identical for any thread count.
#pragma once

#include <algorithm>
#include <bit>

#include "cpu/linear/matmul.h"

namespace occ {
namespace {

constexpr int kClassesPerBlock = 96;  // one tile of scores fits in the L1 cache
constexpr int kMaxSliceCount = 32, kMaxRowsPerChunk = 256;
constexpr int64_t kMaxExpCacheBytes = 44 << 20, kMaxSliceGradientBytes = 12 << 20,
                  kMaxExclusionsPerChunk = 4 << 20;

// Rows are split into chunks. For each chunk, classes are split into slices, the unit of parallel
// work, and slices into blocks. The first `cached_blocks_per_slice` blocks of each slice cache
// their exponentials for the gradient; the other blocks recompute them.
struct LinearPlan {
  int feature_count, feature_vector_count;
  int rows_per_chunk, vectors_per_chunk;
  int class_stride;  // in vectors; odd, to avoid cache set conflicts
  int block_count, slice_count, cached_blocks_per_slice;

  LinearPlan(const Problem& problem, int64_t selected_row_count)
      : feature_count(problem.output_count),
        feature_vector_count(int(ceil_div(feature_count, kLaneCount))),
        block_count(int(ceil_div(problem.class_count, kClassesPerBlock))) {
    const StatisticsQuery* query = problem.linear.query;
    const bool has_cache = problem.has_linear_gradient() && !query;
    // Each chunk reads the weight once, so a large `feature_count` favors more rows per chunk. With
    // few features, limit the rows so that the exponentials stay in cache.
    const int64_t score_bytes_per_row = int64_t{block_count} * kClassesPerBlock * sizeof(float);
    int64_t row_count =
        std::clamp<int64_t>(std::max<int64_t>(2 * feature_count, (1 << 20) / score_bytes_per_row),
                            64, kMaxRowsPerChunk);
    const int64_t max_cached_rows = kMaxExpCacheBytes / score_bytes_per_row - kLaneCount;
    if (has_cache && max_cached_rows >= 128) row_count = std::min(row_count, max_cached_rows);
    row_count = std::min(row_count, std::max<int64_t>(64, (1 << 18) / feature_count)) / 64 * 64;
    if (query && query->excluded_count > 0) {
      const int64_t max_vector_count = kMaxExclusionsPerChunk / query->excluded_count / kLaneCount;
      row_count = std::min(row_count, std::max<int64_t>(max_vector_count, 1) * kLaneCount);
    }
    vectors_per_chunk =
        int(ceil_div(std::min(row_count, std::max<int64_t>(selected_row_count, 1)), kLaneCount));
    rows_per_chunk = vectors_per_chunk * kLaneCount;
    class_stride = vectors_per_chunk | 1;

    const int64_t slice_bytes = get_packed_input_size() * sizeof(FloatVec);
    const int64_t max_slice_count =
        problem.gradient ? kMaxSliceGradientBytes / slice_bytes : kMaxSliceCount;
    slice_count = int(std::bit_floor(uint64_t(std::clamp<int64_t>(
        std::min<int64_t>(block_count / 2, max_slice_count), 1, kMaxSliceCount))));
    const int64_t max_cached_blocks =
        kMaxExpCacheBytes / (get_block_size() * sizeof(FloatVec)) / slice_count;
    cached_blocks_per_slice =
        has_cache ? int(std::min(max_cached_blocks, ceil_div(block_count, slice_count))) : 0;
  }

  // Return the vectors of a chunk's input, or of its gradient, in whole tiles.
  int64_t get_packed_input_size() const {
    return ceil_div(vectors_per_chunk, kTileVectorCount) * kTileVectorCount * feature_count;
  }

  // Return the vectors per block: one row of exponentials per class, plus one row for the shift
  // that was subtracted from the scores.
  int64_t get_block_size() const { return int64_t{kClassesPerBlock + 1} * class_stride; }
};

}  // namespace
}  // namespace occ
