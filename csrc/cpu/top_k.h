// Selection of each row's `top_k` classes in descending order of score. Ties go to the lowest class
// index. The result is unspecified for a row that contains NaN.
#pragma once

#include <algorithm>

#include "cpu/vec_row.h"

namespace occ {
namespace {

// Maintains the sorted top-k classes of each SIMD lane by insertion.
template <class Row>
class TopK {
 public:
  using Value = typename Row::Value;
  using Index = typename Row::Index;

  Value* const scores;
  Index* const classes;

  OCC_INLINE static bool is_suitable(const Problem& problem) {
    constexpr int kMaxInsertionTopK = 16, kMaxInsertionClassCount = 256;
    return Row::kIsTile &&
           (problem.top_k <= kMaxInsertionTopK || problem.class_count <= kMaxInsertionClassCount);
  }

  OCC_INLINE TopK(const Row& row, Value* scratch)
      : scores(scratch),
        classes(reinterpret_cast<Index*>(scratch + row.problem.top_k)),
        top_k_(row.problem.top_k) {
    for (int rank = 0; rank < top_k_; ++rank) {
      scores[rank] = NAN;  // replaced by any score, including -inf
      classes[rank] = 0;
    }
    // Earlier slots almost always update some lane, so `can_improve` is not worth testing there.
    const int first_checked_slot = Row::kLaneCount * top_k_;
    const auto visit = [&](const typename Row::Entry& element) OCC_LAMBDA {
      if (element.slot < first_checked_slot || can_improve(element.value)) {
        insert(element.value, element.index);
      }
    };
    row.for_each_score(visit, NoOp{});
  }

 private:
  OCC_INLINE bool can_improve(const Value& score) const {
    return to_bitmask(!(scores[top_k_ - 1] >= score));
  }

  OCC_INLINE void insert(const Value& score, const Index& index) {
    int rank = top_k_ - 1;
    auto keeps_current = scores[rank] >= score;
    for (; rank > 0; --rank) {
      const auto keeps_previous = scores[rank - 1] >= score;
      scores[rank] =
          select(keeps_current, scores[rank], select(keeps_previous, score, scores[rank - 1]));
      classes[rank] =
          select(keeps_current, classes[rank], select(keeps_previous, index, classes[rank - 1]));
      keeps_current = keeps_previous;
    }
    scores[0] = select(keeps_current, scores[0], score);
    classes[0] = select(keeps_current, classes[0], index);
  }

  const int top_k_;
};

// Sorts only the classes whose score reaches a threshold. Classes are assigned round-robin to
// `2 * top_k` groups, and the threshold is the `top_k`-th highest group maximum. At least `top_k`
// classes reach it, and usually not many more.
template <class Row>
class TopKCandidates {
 public:
  using T = typename Row::Scalar;
  using Value = typename Row::Value;

  struct Candidate {
    T score;
    int32_t index;

    bool operator<(const Candidate& other) const {
      return score > other.score || (score == other.score && index < other.index);
    }
  };
  static_assert(sizeof(Candidate) + sizeof(T) == kTopKVectorsPerSlot * sizeof(T));

  OCC_INLINE TopKCandidates(const Row& row, int slot_count, Value* scratch)
      : top_k_(row.problem.top_k),
        capacity_(int64_t{slot_count} * Row::kColumnsPerSlot),
        candidates_(reinterpret_cast<Candidate*>(scratch + slot_count)) {
    const Value threshold = find_threshold(row, slot_count, scratch);
    const auto append_candidates = [&](const typename Row::Entry& element) OCC_LAMBDA {
      const auto reaches_threshold = element.value >= threshold;
      for (uint32_t lane_mask = to_bitmask(reaches_threshold); lane_mask;
           lane_mask &= lane_mask - 1) {
        const int lane = __builtin_ctz(lane_mask), row_index = Row::kIsTile ? lane : 0;
        const int index = element.slot * Row::kColumnsPerSlot + (Row::kIsTile ? 0 : lane);
        get_candidates(row_index)[candidate_counts_[row_index]++] = {element.value[lane], index};
      }
    };
    row.for_each_score(append_candidates, NoOp{});
  }

  // Return the sorted candidates of row `row_index` of the tile. The row must not contain NaN.
  const Candidate* sort_candidates(int row_index) {
    Candidate *first = get_candidates(row_index), *last = first + candidate_counts_[row_index];
    if (candidate_counts_[row_index] > 2 * top_k_) {
      std::nth_element(first, first + top_k_, last);
      last = first + top_k_;
    }
    std::sort(first, last);
    return first;
  }

 private:
  OCC_INLINE Value find_threshold(const Row& row, int slot_count, Value* group_maxima) const {
    const int group_slot_count = (2 * top_k_ - 1) / Row::kColumnsPerSlot + 1;
    if (group_slot_count >= slot_count) return -INFINITY;
    for (int group_index = 0; group_index < group_slot_count; ++group_index) {
      group_maxima[group_index] = -INFINITY;
    }
    int group = 0;
    const auto update_group_max = [&](const typename Row::Entry& element) OCC_LAMBDA {
      group_maxima[group] = maximum(element.value, group_maxima[group]);
      group = group + 1 < group_slot_count ? group + 1 : 0;
    };
    row.for_each_score(update_group_max, NoOp{});

    Value threshold = 0;
    const int group_count = group_slot_count * Row::kColumnsPerSlot;
    for (int row_index = 0; row_index < Row::kRowCount; ++row_index) {
      Candidate* group_candidates = get_candidates(row_index);
      for (int group_index = 0; group_index < group_count; ++group_index) {
        group_candidates[group_index] = {
            group_maxima[group_index / Row::kColumnsPerSlot]
                        [row_index + group_index % Row::kColumnsPerSlot],
            group_index};
      }
      std::nth_element(group_candidates, group_candidates + top_k_ - 1,
                       group_candidates + group_count);
      threshold.set_lane(row_index, group_candidates[top_k_ - 1].score);
    }
    return Row::kIsTile ? threshold : Value(threshold[0]);
  }

  OCC_INLINE Candidate* get_candidates(int row_index) const {
    return candidates_ + row_index * capacity_;
  }

  int top_k_;
  int64_t capacity_;
  Candidate* candidates_;
  int candidate_counts_[Row::kRowCount] = {};
};

}  // namespace
}  // namespace occ
