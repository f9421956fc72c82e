// Matrix products with the codebook, by the Method of Four Russians. The outputs are partitioned
// into groups, and a lookup table per group holds all of its subset sums. A score costs one
// addition per group instead of one per output, and an infinite output is never multiplied by 0.
#pragma once

#include "cpu/vec.h"

namespace occ {
namespace {

constexpr int kMaxDirectClassCount = 12;  // up to this count, direct sums are faster than tables
constexpr int kMaxGroupCount = 8, kMaxGroupWidth = 8;
constexpr int kTableEntryCount = 32 / kMaxGroupWidth << kMaxGroupWidth;

// Partition into groups of the outputs in one 32-bit word of a packed codeword.
struct Grouping {
  int output_count, group_count = 0, width = 0;

  Grouping(int output_count, int class_count) : output_count(output_count) {
    constexpr int kMaxEntriesInCache = 400;
    int64_t min_cost = INT64_MAX;
    for (int candidate_count = 1; candidate_count <= kMaxGroupCount; ++candidate_count) {
      const int candidate_width = (output_count + candidate_count - 1) / candidate_count;
      if (candidate_width > kMaxGroupWidth) continue;
      const int entry_count = candidate_count << candidate_width;
      const int64_t cost = 4 * entry_count + int64_t{class_count} * candidate_count *
                                                 (entry_count > kMaxEntriesInCache ? 3 : 2);
      if (cost < min_cost) min_cost = cost, group_count = candidate_count, width = candidate_width;
    }
  }

  uint32_t get_mask() const { return ~0u >> (32 - output_count); }
  int get_group_width(int group) const {
    return maximum(0, minimum(width, output_count - group * width));
  }
};

// Call `callback` with `group_count` as a compile-time constant, so that loops over the groups
// unroll.
template <int kGroupCount = 1, class Callback>
OCC_INLINE void dispatch_group_count(int group_count, Callback callback) {
  if (group_count == kGroupCount) return callback(std::integral_constant<int, kGroupCount>{});
  if constexpr (kGroupCount < kMaxGroupCount) {
    dispatch_group_count<kGroupCount + 1>(group_count, callback);
  }
}

// `Value` is a SIMD vector with one lane per row, or a scalar for a single row.
template <class Value>
class CodeTables {
 public:
  CodeTables(const Problem& problem, void* tables)
      : packed_codebook_(problem.packed_codebook),
        word_count_(problem.get_word_count()),
        output_count_(problem.output_count),
        class_count_(problem.class_count),
        uses_direct_sums_(class_count_ <= kMaxDirectClassCount),
        tables_(static_cast<Value*>(tables)),
        full_word_grouping_(32, class_count_),
        last_word_grouping_((problem.output_count - 1) % 32 + 1, class_count_) {}

  // Compute scores = outputs @ codebook.T.
  __attribute__((noinline)) void compute_scores(const Value* outputs, Value* scores) const {
    if (uses_direct_sums_) {
      for (int class_index = 0; class_index < class_count_; ++class_index) {
        Value sum = 0;
        for_each_set_bit(class_index, [&](int j) OCC_LAMBDA { sum += outputs[j]; });
        scores[class_index] = sum;
      }
      return;
    }
    for (int word_index = 0; word_index < word_count_; ++word_index) {
      const Grouping grouping =
          word_index + 1 < word_count_ ? full_word_grouping_ : last_word_grouping_;
      for (int group = 0; group < grouping.group_count; ++group) {
        Value* table = tables_ + (group << grouping.width);
        table[0] = 0;
        for (int bit = 0; bit < grouping.get_group_width(group); ++bit) {
          const Value z = outputs[32 * word_index + group * grouping.width + bit];
          for (int i = 0; i < 1 << bit; ++i) table[(1 << bit) + i] = table[i] + z;
        }
      }
      for_each_class(word_index, grouping,
                     [&](int class_index, auto group_count, auto get_entry) OCC_LAMBDA {
                       Value score = get_entry(0);
                       for (int group = 1; group < group_count; ++group) score += get_entry(group);
                       scores[class_index] = word_index == 0 ? score : scores[class_index] + score;
                     });
    }
  }

  // Compute output_values = class_values @ codebook, by running the steps of `compute_scores` in
  // reverse.
  __attribute__((noinline)) void multiply_codebook(const Value* class_values,
                                                   Value* output_values) const {
    if (uses_direct_sums_) {
      for (int j = 0; j < output_count_; ++j) output_values[j] = 0;
      for (int class_index = 0; class_index < class_count_; ++class_index) {
        const Value class_value = class_values[class_index];
        for_each_set_bit(class_index, [&](int j) OCC_LAMBDA { output_values[j] += class_value; });
      }
      return;
    }
    for (int word_index = 0; word_index < word_count_; ++word_index) {
      const Grouping grouping =
          word_index + 1 < word_count_ ? full_word_grouping_ : last_word_grouping_;
      for (int i = 0; i < grouping.group_count << grouping.width; ++i) tables_[i] = 0;
      for_each_class(word_index, grouping,
                     [&](int class_index, auto group_count, auto get_entry) OCC_LAMBDA {
                       const Value class_value = class_values[class_index];
                       for (int group = 0; group < group_count; ++group) {
                         get_entry(group) += class_value;
                       }
                     });
      for (int group = 0; group < grouping.group_count; ++group) {
        Value* table = tables_ + (group << grouping.width);
        for (int bit = grouping.get_group_width(group) - 1; bit >= 0; --bit) {
          Value sum = 0;
          for (int i = 0; i < 1 << bit; ++i) {
            sum += table[(1 << bit) + i];
            table[i] += table[(1 << bit) + i];
          }
          output_values[32 * word_index + group * grouping.width + bit] = sum;
        }
      }
    }
  }

 private:
  template <class Visitor>
  OCC_INLINE void for_each_set_bit(int class_index, Visitor visit) const {
    for (int word_index = 0; word_index < word_count_; ++word_index) {
      uint32_t word = packed_codebook_[class_index * word_count_ + word_index] &
                      (word_index + 1 < word_count_ ? ~0u : last_word_grouping_.get_mask());
      for (; word; word &= word - 1) visit(32 * word_index + __builtin_ctz(word));
    }
  }

  // Call `visit` with each class index, the group count, and a function that returns the class's
  // entry in a group's table.
  template <class Visitor>
  OCC_INLINE void for_each_class(int word_index, const Grouping& grouping, Visitor visit) const {
    const int width = grouping.width, class_count = class_count_;
    const int64_t stride = word_count_;
    const uint32_t* words = packed_codebook_ + word_index;
    Value* tables = tables_;
    dispatch_group_count(grouping.group_count, [&](auto group_count) OCC_LAMBDA {
      for (int class_index = 0; class_index < class_count; ++class_index) {
        const uint64_t word = words[class_index * stride];
        visit(class_index, group_count, [&](int group) OCC_LAMBDA -> Value& {
          return (tables + (group << width))[word >> group * width & ((1u << width) - 1)];
        });
      }
    });
  }

  const uint32_t* packed_codebook_;
  int word_count_, output_count_, class_count_;
  bool uses_direct_sums_;
  Value* tables_;
  Grouping full_word_grouping_, last_word_grouping_;
};

}  // namespace
}  // namespace occ
