// Log-softmax of a row's scores.
#pragma once

#include "rows/decode.h"

namespace occ {

template <class Row>
struct LogSoftmax {
  using Value = typename Row::Value;

  Value max_score, log_normalizer;  // NaN normalizer if a score is NaN or the maximum is infinite

  // Compute the row's scores and their normalizer; the scores remain readable. `visit` is called on
  // each score in the final pass.
  template <class Visitor>
  OCC_INLINE LogSoftmax(Row& row, Visitor visit) {
    row.compute_scores(Decoder::kLikelihood);
    max_score = compute_max_score(row);
    // Sum the exp(0) terms of the maxima separately; otherwise a log-probability near 0 would round
    // to 0.
    BlockedSum<Value> non_max_sum;
    Value max_count = 0;
    const auto add_score = [&](const auto& element) OCC_LAMBDA {
      const Value shifted_score = element.value - max_score;
      non_max_sum += select(shifted_score == 0, Value(0), exp_of_nonpositive(shifted_score));
      max_count += select(shifted_score == 0, Value(1), Value(0));
      visit(element);
    };
    row.for_each_score(add_score, [&]() OCC_LAMBDA { non_max_sum.flush(); });
    log_normalizer =
        log1p_of_nonnegative(row.reduce_sum(non_max_sum.total) + (row.reduce_sum(max_count) - 1));
  }

  OCC_INLINE Value operator()(Value score) const { return (score - max_score) - log_normalizer; }
};

}  // namespace occ
