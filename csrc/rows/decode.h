// Decoding and ranking of classes by score.
#pragma once

#include "rows/euclidean.h"
#include "rows/row.h"

namespace occ {

// Return the value that `decoder` sums over the set bits of a codeword for output `z`. Propagates
// NaN.
template <class Value>
OCC_INLINE Value transform_output(Decoder decoder, Value z) {
  if (decoder == Decoder::kLikelihood) return z;
  const Value sign = select(z > 0, Value(1), select(z == z, Value(-1), z));
  if (decoder == Decoder::kHamming) return sign;
  const Value e = exp_of_nonpositive(-absolute(z));
  return sign * (1 - e) / (1 + e);
}

template <class Row>
struct ArgMax {
  typename Row::Value score;
  typename Row::Index index;  // lowest class with `score`, or -1 if any score is NaN
};

template <class Row>
OCC_INLINE typename Row::Value compute_max_score(Row& row) {
  typename Row::Value running_max = -INFINITY;
  row.for_each_score([&](const auto& element)
                         OCC_LAMBDA { running_max = maximum(element.value, running_max); },
                     NoOp{});
  return row.reduce_max(running_max);
}

// Return the maximum score and its class. `visit`, `flush` and, for an online row, `update_max` are
// called in the same pass.
template <class Row, class Visitor = NoOp, class Flush = NoOp, class... MaxUpdater>
OCC_INLINE ArgMax<Row> find_argmax(Row& row, Visitor visit = {}, Flush flush = {},
                                   MaxUpdater... update_max) {
  using Index = typename Row::Index;
  typename Row::Value running_max = -INFINITY;
  Index argmax_class = 0;
  auto has_nan = argmax_class != argmax_class;
  row.for_each_score(
      [&](const auto& element) OCC_LAMBDA {
        argmax_class = select(element.value > running_max, element.index, argmax_class);
        running_max = maximum(element.value, running_max);
        has_nan = has_nan | (element.value != element.value);
        visit(element);
      },
      flush, update_max...);
  const auto max_score = row.reduce_max(running_max);
  argmax_class = select(running_max == max_score, argmax_class, Index(INT32_MAX));
  return {max_score, row.reduce_min(select(has_nan, Index(-1), argmax_class))};
}

template <class Row, class Predicate>
OCC_INLINE typename Row::Index count_scores(Row& row, Predicate predicate) {
  using Index = typename Row::Index;
  Index count = 0;
  row.for_each_score([&](const auto& element)
                         OCC_LAMBDA { count += select(predicate(element), Index(1), Index(0)); },
                     NoOp{});
  return row.reduce_sum(count);
}

// Return whether a second score is within the euclidean decoder's rounding tolerance of `score`.
template <class Row>
OCC_INLINE auto has_near_tie(Row& row, typename Row::Value score) {
  const auto tolerance = get_euclidean_tolerance<typename Row::Scalar>(row.problem.output_count);
  return count_scores(row, [&](const auto& element) OCC_LAMBDA {
           return absolute(element.value - score) <= tolerance;
         }) > 1;
}

// Return -1 if any output is NaN, else `class_index`. The scores do not suffice for this check,
// because an output that is 0 in every codeword affects no score.
template <class Row>
OCC_INLINE typename Row::Index mask_if_nan(Row& row, typename Row::Index class_index) {
  using Index = typename Row::Index;
  row.for_each_output(
      [&](const auto& element) OCC_LAMBDA {
        class_index = select(element.value != element.value, Index(-1), class_index);
      },
      NoOp{});
  return row.reduce_min(class_index);
}

// Return the decoded class of a row with a codebook, given the `argmax` of its scores.
template <class Row>
OCC_INLINE typename Row::Index select_class(Row& row, Decoder decoder, const ArgMax<Row>& argmax) {
  const auto class_index = mask_if_nan(row, argmax.index);
  if (decoder != Decoder::kEuclidean) return class_index;
  return row.apply_masked(has_near_tie(row, argmax.score) & (class_index >= 0), class_index,
                          [&](const auto& scalar_row) OCC_LAMBDA {
                            return find_nearest_class(row.problem, scalar_row,
                                                      scalar_row.extract_lane(argmax.score));
                          });
}

// Return the number of classes that `decoder` ranks above the target.
template <class Row>
OCC_INLINE typename Row::Index compute_target_rank(Row& row, Decoder decoder) {
  const auto target = maximum(row.target, typename Row::Index(0));
  const auto target_score = row.get_score(target);
  const auto rank = count_scores(row, [&](const auto& element) OCC_LAMBDA {
    return (element.value > target_score) |
           ((element.value == target_score) & (element.index < target));
  });
  if constexpr (Row::kSupportsCodebook) {
    if (decoder == Decoder::kEuclidean) {
      return row.apply_masked(has_near_tie(row, target_score), rank,
                              [&](const auto& scalar_row) OCC_LAMBDA {
                                return count_nearer_classes(row.problem, scalar_row,
                                                            int(scalar_row.extract_lane(target)));
                              });
    }
  }
  return rank;
}

// Return whether the target is outside the `top_k` classes of `decoder`.
template <class Row>
OCC_INLINE auto is_top_k_error(Row& row, Decoder decoder, typename Row::Index decoded_class) {
  auto is_error = decoded_class != row.target;
  const int top_k = row.problem.top_k;
  if (top_k > 1) is_error = (compute_target_rank(row, decoder) >= top_k) | (decoded_class < 0);
  return is_error;
}

// Return the number of outputs that are NaN or whose sign disagrees with the target's codeword.
template <class Row>
OCC_INLINE typename Row::Value count_bit_errors(Row& row) {
  using Value = typename Row::Value;
  BlockedSum<Value> error_count;
  row.for_each_output(
      [&](const auto& element) OCC_LAMBDA {
        const auto is_correct =
            select(has_target_bit(row, element), element.value > 0, element.value <= 0);
        error_count += select(is_correct, Value(0), Value(1));
      },
      [&]() OCC_LAMBDA { error_count.flush(); });
  return row.reduce_sum(error_count.total);
}

}  // namespace occ
