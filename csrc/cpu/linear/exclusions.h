// The excluded classes of one SIMD vector of rows, bucketed so that a block finds its own quickly.
#pragma once

#include "cpu/linear/block_row.h"

namespace occ {
namespace {

class ExclusionTable {
 public:
  struct Entry {
    int32_t class_index, lane;
  };

  // Return the capacity that `entries` needs.
  static int64_t get_max_entry_count(const StatisticsQuery& query) {
    return query.excluded_count * kLaneCount;
  }

  // Store the valid exclusions of the rows `get_row(0)` to `get_row(row_count - 1)` in `entries`,
  // by a counting sort.
  template <class RowGetter>
  void build(const Problem& problem, int row_count, RowGetter get_row, Entry* entries) {
    const StatisticsQuery& query = *problem.linear.query;
    const auto for_each_exclusion = [&](auto visit) {
      for (int lane = 0; lane < row_count; ++lane) {
        const int64_t* classes = query.excluded.get_row_pointer<int64_t>(get_row(lane));
        for (int64_t i = 0; i < query.excluded_count; ++i) {
          const int64_t class_index = classes[i * query.excluded.column_stride];
          if (problem.is_valid_class(class_index)) visit(Entry{int32_t(class_index), lane});
        }
      }
    };
    entries_ = entries;
    bucket_shift_ = kMinBucketShift;
    while (get_bucket(problem.class_count - 1) >= kMaxBucketCount) ++bucket_shift_;
    const int bucket_count = get_bucket(problem.class_count - 1) + 1;
    for (int bucket = 0; bucket <= bucket_count; ++bucket) bucket_starts_[bucket] = 0;
    for_each_exclusion([&](Entry entry) { ++bucket_starts_[get_bucket(entry.class_index)]; });
    for (int bucket = 0; bucket < bucket_count; ++bucket) {
      bucket_starts_[bucket + 1] += bucket_starts_[bucket];
    }
    // Each offset is now the end of its bucket, and moves to its start as the bucket is filled.
    for_each_exclusion(
        [&](Entry entry) { entries[--bucket_starts_[get_bucket(entry.class_index)]] = entry; });
  }

  // Set the scores of the excluded classes in `row` to -inf.
  OCC_INLINE void mask_scores(const BlockRow& row) const {
    const int64_t end = bucket_starts_[get_bucket(row.first_class + row.class_count - 1) + 1];
    for (int64_t i = bucket_starts_[get_bucket(row.first_class)]; i < end; ++i) {
      const int class_offset = entries_[i].class_index - row.first_class;
      if (class_offset < 0 || class_offset >= row.class_count) continue;
      row.values[class_offset * row.class_stride].set_lane(entries_[i].lane, -INFINITY);
    }
  }

 private:
  static constexpr int kMinBucketShift = 5, kMaxBucketCount = 2048;

  OCC_INLINE int get_bucket(int class_index) const { return class_index >> bucket_shift_; }

  const Entry* entries_;
  int bucket_shift_;
  int64_t bucket_starts_[kMaxBucketCount + 1];
};

}  // namespace
}  // namespace occ
