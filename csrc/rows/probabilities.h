// Metrics for a row that contains probabilities instead of raw outputs.
#pragma once

#include "rows/decode.h"

namespace occ {

constexpr float kSumTolerance = 0.02f;  // must equal SUM_TOLERANCE in ops/options.py

template <class Row>
struct Probabilities {
  using T = typename Row::Scalar;
  using Value = typename Row::Value;

  typename Row::Index argmax_class;
  Value target_probability, non_target_sum, non_target_square_sum;
  Value min_probability;

  OCC_INLINE explicit Probabilities(Row& row) : min_probability(0) {
    BlockedSum<Value> probability_sum, square_sum;
    row.compute_scores(Decoder::kLikelihood);
    const auto add_probability = [&](const auto& element) OCC_LAMBDA {
      const Value probability = select(row.is_in_bounds(element), element.value, Value(0));
      const Value non_target_probability =
          select(element.index == row.target, Value(0), probability);
      probability_sum += non_target_probability;
      square_sum += non_target_probability * non_target_probability;
      min_probability = minimum(probability, min_probability);
    };
    const auto flush = [&]() OCC_LAMBDA {
      probability_sum.flush();
      square_sum.flush();
    };
    argmax_class = find_argmax(row, add_probability, flush).index;
    target_probability = row.get_score(maximum(row.target, typename Row::Index(0)));
    non_target_sum = row.reduce_sum(probability_sum.total);
    non_target_square_sum = row.reduce_sum(square_sum.total);
    min_probability = -row.reduce_max(-min_probability);
  }

  // Return whether the row has a negative value or does not sum to 1. A row with NaN returns false
  // and is counted as a classification error.
  OCC_INLINE auto has_logit_values() const {
    return (argmax_class >= 0) &
           ((min_probability < 0) |
            (absolute(target_probability + non_target_sum - 1) > kSumTolerance));
  }

  // The metrics below normalize the row to sum to 1.
  OCC_INLINE Value compute_cross_entropy() const {
    // Rescale a very small `target_probability`, so that `odds` cannot overflow.
    const auto needs_rescaling = target_probability < T(0x1p-100);
    const Value odds = non_target_sum /
                       select(needs_rescaling, target_probability * T(0x1p60), target_probability);
    const Value loss =
        log1p_of_nonnegative(odds) + select(needs_rescaling, Value(T(60 * kLn2)), Value(0));
    return select(odds < INFINITY, loss, odds);
  }
  OCC_INLINE Value compute_target_mse() const {
    return non_target_sum * non_target_sum / compute_squared_total();
  }
  OCC_INLINE Value compute_mse() const {
    return (non_target_sum * non_target_sum + non_target_square_sum) / compute_squared_total();
  }

 private:
  OCC_INLINE Value compute_squared_total() const {
    return (target_probability + non_target_sum) * (target_probability + non_target_sum);
  }
};

}  // namespace occ
