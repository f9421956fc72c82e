// Work partitioning and scratch allocation of the ranking kernel.
#pragma once

#include "cpu/kernel.h"
#include "cpu/linear/matmul.h"
#include "cpu/linear/ranking.h"

namespace occ::ranking {
namespace {

constexpr int kPanelWidth = kTileVectorCount * kLaneCount;  // lanes of one matmul tile
constexpr int kWordWidth = 64;  // a row of a block's scores is padded to a multiple of this
constexpr int kMaxBlockSize = 384;
constexpr int kMaxSegmentCount = 64, kMaxGroupRows = 256;
constexpr int64_t kMaxRowScratchBytes = 24 << 20, kMaxTaskScratchBytes = 32 << 20;

OCC_INLINE int64_t round_up(int64_t count, int64_t multiple) {
  return ceil_div(count, multiple) * multiple;
}

OCC_INLINE int64_t clamp(int64_t value, int64_t lower, int64_t upper) {
  return maximum(lower, minimum(value, upper));
}

// Bump allocator. From address 0, it only measures the required size.
struct Arena {
  uintptr_t next_address;

  template <class T>
  T* allocate(int64_t count) {
    T* buffer = reinterpret_cast<T*>(next_address);
    next_address += round_up(count * sizeof(T), kScratchAlignment);
    return buffer;
  }
};

// Classes are split into blocks, and consecutive blocks form segments. Both depend only on the
// weight and fix the order of every floating-point sum, so a row's results depend on neither the
// thread count nor the other rows.
//
// A task processes one group of rows on one slice, a range of segments. A pass runs
// `group_count * slice_count` tasks in parallel.
struct Plan {
  bool can_read_weight_in_place;
  int block_size, segment_size, segment_count;  // sizes are in classes
  int packed_class_count;                       // capacity of a task's transposed weight
  int slice_count = 1, group_count, rows_per_group;

  Plan(const Query& query, int worker_count) {
    partition_classes(query);
    partition_rows(query, worker_count);
  }

  int get_first_segment(int slice) const { return segment_count * slice / slice_count; }

 private:
  // Size the blocks so that their transposed weight fits in the L2 cache.
  void partition_classes(const Query& query) {
    can_read_weight_in_place =
        query.weight.dtype == DType::kFloat32 && query.weight.column_stride == 1;
    block_size = packed_class_count = query.feature_count <= 64 ? kMaxBlockSize : kMaxBlockSize / 2;
    if (query.feature_count > 512) {
      if (can_read_weight_in_place) {
        packed_class_count = kPanelWidth;
      } else {
        block_size = packed_class_count = kWordWidth;
      }
    }
    const int64_t block_count = ceil_div(query.class_count, block_size);
    segment_size = block_size *
                   maximum(int(ceil_div(block_count, kMaxSegmentCount)), 512 / query.feature_count);
    segment_count = int(ceil_div(query.class_count, segment_size));
  }

  void partition_rows(const Query& query, int worker_count) {
    // Upper bounds on the scratch memory of a task: a fixed part, and a part for each row.
    const int64_t feature_count = query.feature_count,
                  list_bytes = 16 * int64_t{query.k} + 4 * int64_t{query.excluded_count};
    const int64_t task_bytes = 4 * (packed_class_count + kLaneCount) * feature_count +
                               2048 * kPanelWidth + 4 * list_bytes,
                  task_row_bytes = list_bytes + (query.k ? 5700 : 64);
    const int task_count = int(clamp(kMaxTaskScratchBytes / task_bytes, 1, worker_count));
    const auto get_max_rows = [&] {
      const int64_t row_bytes =
          task_count * task_row_bytes + group_count * 8 * (feature_count + kLaneCount);
      return clamp(kMaxRowScratchBytes / row_bytes, 1, kMaxGroupRows);
    };

    // Each group reads the whole weight, and each slice repeats the search for a top-k threshold.
    // Use the fewest slices that leave enough rows in each group.
    const int64_t min_group_rows = clamp(query.class_count / (8 * int64_t{query.k} + 1), 16, 128);
    const int max_slice_count = query.target_scores ? 1 : minimum(task_count, segment_count);
    group_count = task_count;
    for (int count = 2; count <= max_slice_count; ++count) {
      if (minimum(query.row_count / group_count, get_max_rows()) >= min_group_rows) break;
      if (task_count / count * count > task_count * 7 / 8 || query.row_count <= kLaneCount) {
        slice_count = count;
        group_count = task_count / count;
      }
    }

    const int64_t row_multiple = get_max_rows() >= kLaneCount ? kLaneCount : 1;
    const int64_t max_rows = get_max_rows() / row_multiple * row_multiple;
    const int64_t pass_count = ceil_div(query.row_count, group_count * max_rows);
    const int64_t row_count = ceil_div(query.row_count, group_count * pass_count);
    rows_per_group = int(minimum(query.row_count, round_up(row_count, row_multiple)));
    group_count = int(minimum<int64_t>(group_count, ceil_div(query.row_count, rows_per_group)));
  }
};

}  // namespace
}  // namespace occ::ranking
