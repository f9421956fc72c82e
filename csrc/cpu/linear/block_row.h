// Row implementation (see rows/row.h) for a block of classes, and the partial sums that combine the
// blocks into one softmax.
#pragma once

#include "cpu/linear/matmul.h"
#include "cpu/vec_math.h"
#include "rows/evaluate.h"

namespace occ {
namespace {

// One SIMD lane per row. `values` holds the scores, then their exponentials, then their gradient.
struct BlockRow {
  using Scalar = float;
  using Value = FloatVec;
  using Index = Vec<int32_t>;
  using Entry = Element<Value, Index>;
  static constexpr bool kSupportsCodebook = false;

  const Problem& problem;
  Index target;
  Value* values = nullptr;
  int class_stride = 0, first_class = 0, class_count = 0;
  int64_t next_block_offset = 0;  // vector offset of the next block, for prefetching
  Value rescale_factor = 1;       // factor that converts cached values to exp(score - max_score)
  Value z_loss_factor = 0;  // the z-loss has the gradient z_loss_factor * exp(score - max_score)

  template <class Visitor, class Flush>
  OCC_INLINE void for_each_score(Visitor visit, Flush flush) const {
    Index index = first_class;
    for (int class_offset = 0; class_offset < class_count; ++class_offset, index += 1) {
      visit(Entry{values[class_offset * class_stride], index, class_offset * class_stride});
    }
    flush();
  }

  OCC_INLINE void cache_exp(const Entry& element, const Value& exponential) const {
    values[element.slot] = exponential;
    __builtin_prefetch(values + element.slot + next_block_offset, 1, 2);
  }

  template <class Gradient>
  OCC_INLINE void backpropagate(const Value&, Gradient gradient) const {
    const auto visit = [&](const Entry& exponential) OCC_LAMBDA {
      const Value rescaled = exponential.value * rescale_factor;
      cache_exp(exponential, gradient(Entry{rescaled, exponential.index, exponential.slot}) +
                                 z_loss_factor * rescaled);
    };
    for_each_score(visit, NoOp{});
  }

  // Replace each value with `transform(element)`.
  template <class Transform>
  OCC_INLINE void map_values(Transform transform) const {
    for_each_score([&](const Entry& element)
                       OCC_LAMBDA { values[element.slot] = transform(element); },
                   NoOp{});
  }

  // Return this row with its values copied to `buffer`, which must hold `class_count` vectors.
  OCC_INLINE BlockRow copy_to(Value* buffer) const {
    for (int i = 0; i < class_count; ++i) buffer[i] = values[i * class_stride];
    return {problem, target, buffer, 1, first_class, class_count};
  }

  // Call `visit(lane, vector)` with the target's vector, for each lane whose target is in the
  // block.
  template <class Visitor>
  OCC_INLINE void for_each_target(Visitor visit) const {
    const auto is_in_block = (target >= first_class) & (target < first_class + class_count);
    for (uint32_t lane_mask = to_bitmask(is_in_block); lane_mask; lane_mask &= lane_mask - 1) {
      const int lane = __builtin_ctz(lane_mask);
      visit(lane, values[(target[lane] - first_class) * class_stride]);
    }
  }

  OCC_INLINE Value get_target_score() const {
    Value score = 0;
    for_each_target([&](int lane, const Value& scores)
                        OCC_LAMBDA { score.set_lane(lane, scores[lane]); });
    return score;
  }

  OCC_INLINE Value get_class_weight(const Entry& element) const {
    return static_cast<const float*>(problem.class_weights)[element.index[0]];
  }
  OCC_INLINE Value get_soft_target(const Entry&) const { return 0; }
  OCC_INLINE Index is_in_bounds(const Entry&) const { return -1; }
  OCC_INLINE Value reduce_sum(const Value& x) const { return x; }
  OCC_INLINE Value reduce_max(const Value& x) const { return x; }
  OCC_INLINE Index reduce_min(const Index& x) const { return x; }
};

// Softmax sums over a contiguous range of classes.
struct PartialSoftmax {
  NonPivotSums<BlockRow> non_pivot_sums;
  BlockRow::Index argmax_class;  // lowest class with the maximum score, or -1 if any score is NaN
  FloatVec target_score, weighted_gap_sum, target_weight, non_pivot_weight;

  // Compute the sums of `row` and replace its scores with their exponentials.
  OCC_INLINE static PartialSoftmax from_block(BlockRow row, bool needs_decoding) {
    const ArgMax<BlockRow> block_max =
        needs_decoding ? find_argmax(row) : ArgMax<BlockRow>{compute_max_score(row), 0};
    // Clamp the shift to a finite value; otherwise a block of -inf scores produces NaN.
    NonPivotSums<BlockRow> non_pivot_sums{row.target,
                                          maximum(block_max.score, FloatVec(kLowest<float>))};
    const FloatVec target_score = row.get_target_score();
    SoftTargetCrossEntropy<BlockRow> soft_target_loss(row);
    if (row.problem.is_soft_or_smoothed()) {
      soft_target_loss.accumulate_scores(row, non_pivot_sums.shift, row.target);
    }
    row.for_each_score([&](const auto& element) OCC_LAMBDA { non_pivot_sums.add(row, element); },
                       [&]() OCC_LAMBDA { non_pivot_sums.flush(); });
    return {non_pivot_sums,
            block_max.index,
            target_score,
            soft_target_loss.weighted_gap_sum,
            soft_target_loss.pivot_weight,
            soft_target_loss.non_pivot_weight};
  }

  // Merge the sums of `next`, whose classes must follow this range.
  OCC_INLINE void merge(PartialSoftmax next) {
    const FloatVec max_score = maximum(next.non_pivot_sums.shift, non_pivot_sums.shift);
    const auto is_invalid = (argmax_class < 0) | (next.argmax_class < 0);
    argmax_class = select(
        is_invalid, is_invalid,
        select(next.non_pivot_sums.shift > non_pivot_sums.shift, next.argmax_class, argmax_class));
    for (PartialSoftmax* partial : {this, &next}) {
      partial->weighted_gap_sum +=
          partial->non_pivot_weight * (max_score - partial->non_pivot_sums.shift);
    }
    non_pivot_sums.merge(next.non_pivot_sums);
    target_score += next.target_score;
    weighted_gap_sum += next.weighted_gap_sum;
    target_weight += next.target_weight;
    non_pivot_weight += next.non_pivot_weight;
  }

  // Return the loss and write the gradient of the block in `row`. The sums must cover all classes.
  OCC_INLINE FloatVec compute_loss(BlockRow& row, const Softmax<BlockRow>& softmax,
                                   const GradScale<BlockRow>& scale) const {
    if (!row.problem.is_soft_or_smoothed()) return compute_hard_target_loss(row, softmax, scale);
    SoftTargetCrossEntropy<BlockRow> soft_target_loss(row);
    soft_target_loss.weighted_gap_sum = weighted_gap_sum;
    soft_target_loss.pivot_weight = target_weight;
    soft_target_loss.non_pivot_weight = non_pivot_weight;
    return soft_target_loss.compute_loss(row, softmax, scale);
  }
};

}  // namespace
}  // namespace occ
