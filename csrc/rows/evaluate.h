// Per-row evaluation of losses, metrics, decoding and gradients, and conversion of the batch sums
// to results.
#pragma once

#include "rows/decode.h"
#include "rows/formats.h"
#include "rows/probabilities.h"
#include "rows/sigmoid.h"
#include "rows/softmax.h"
#include "rows/trellis_decode.h"
#include "rows/trellis_softmax.h"

namespace occ {

// Records which results the Problem requests, and passes the row's terms of the batch sums to
// `report`.
template <class Row, class Reporter>
struct RowAccumulator {
  using Value = typename Row::Value;
  using Mask = decltype(Value(0) < Value(0));

  Reporter report;
  bool has_metrics, needs_decoding, has_loss, has_softmax_loss, needs_softmax;
  Mask is_valid;

  OCC_INLINE RowAccumulator(const Row& row, Reporter report)
      : report(report),
        has_metrics(row.problem.totals && !row.problem.counts_bit_errors),
        needs_decoding(row.problem.decoded_classes || has_metrics),
        has_loss(row.problem.loss != Loss::kNone),
        has_softmax_loss(has_loss && row.problem.activation == Activation::kSoftmax),
        needs_softmax(has_softmax_loss || has_metrics),
        is_valid(row.target >= (row.problem.soft_target ? -1 : 0)) {}

  OCC_INLINE void accumulate(SumIndex sum_index, Value value) const {
    report(sum_index, select(is_valid, value, Value(0)));
  }

  OCC_INLINE void accumulate_errors(Mask is_error, Value row_count = 1) const {
    accumulate(kRowCount, row_count);
    accumulate(kErrorCount, select(is_error, Value(1), Value(0)));
  }

  OCC_INLINE void accumulate_bit_errors(Row& row) const {
    if (!row.problem.totals || has_metrics) return;
    accumulate(kRowCount, 1);
    accumulate(kBitErrorCount, count_bit_errors(row));
  }

  template <class Metrics>
  OCC_INLINE void accumulate_metrics(const Metrics& metrics) const {
    accumulate(kCrossEntropy, metrics.compute_cross_entropy());
    accumulate(kMse, metrics.compute_mse());
    accumulate(kTargetMse, metrics.compute_target_mse());
  }

  // Accumulate the weighted loss. `loss` is the softmax loss; a sigmoid loss is computed here
  // instead.
  OCC_INLINE void accumulate_loss(Row& row, Value loss, Value weight,
                                  const GradScale<Row>& scale) const {
    if (has_loss && !has_softmax_loss) {
      loss = row.problem.loss == Loss::kMse ? compute_sigmoid_loss<Loss::kMse>(row, scale)
                                            : compute_sigmoid_loss<Loss::kCrossEntropy>(row, scale);
    }
    if (has_loss) accumulate(kLoss, loss * weight);
  }
};

// Evaluate one row, write its gradient if requested, and return the decoded class. `weight` is the
// class weight of the target, and `factor` is the upstream gradient divided by the divisor of the
// mean. Calls `report(sum_index, value)` with the row's term of each requested sum.
template <class Row, class Reporter>
OCC_INLINE typename Row::Index evaluate_row(Row& row, typename Row::Value weight,
                                            typename Row::Value factor, Reporter report) {
  using Value = typename Row::Value;
  using Index = typename Row::Index;
  const Problem& problem = row.problem;
  const RowAccumulator<Row, Reporter> accumulator(row, report);
  const bool needs_decoding = accumulator.needs_decoding, needs_softmax = accumulator.needs_softmax;

  if (problem.input_is_probabilities && !uses_codebook(row)) {
    const Probabilities<Row> probabilities(row);
    // A NaN row count signals to the Python caller that logits were passed as probabilities.
    const Value row_count = select(probabilities.has_logit_values(), Value(NAN), Value(1));
    accumulator.accumulate_errors(
        is_top_k_error(row, Decoder::kLikelihood, probabilities.argmax_class), row_count);
    accumulator.accumulate_metrics(probabilities);
    return probabilities.argmax_class;
  }

  // The sigmoid is monotonic, so `euclidean` equals `likelihood` for a one-hot code.
  Decoder decoder = problem.decoder;
  if (!needs_decoding || (decoder == Decoder::kEuclidean && !uses_codebook(row))) {
    decoder = Decoder::kLikelihood;
  }
  const bool is_online =
      Row::kIsOnline && needs_softmax && !problem.soft_target && decoder == Decoder::kLikelihood;
  const bool needs_argmax = needs_decoding || is_online || (needs_softmax && problem.soft_target);
  // Initialize the shift to a finite value; otherwise a leading -inf score produces NaN.
  NonPivotSums<Row> non_pivot_sums{maximum(row.target, Index(0)), kLowest<typename Row::Scalar>};
  const auto flush = [&]() OCC_LAMBDA { non_pivot_sums.flush(); };
  ArgMax<Row> argmax{0, 0};
  if (needs_argmax) row.compute_scores(decoder);
  if constexpr (Row::kIsOnline) {
    if (is_online) {
      const auto add_score = [&](const auto& element)
                                 OCC_LAMBDA { non_pivot_sums.add(row, element); };
      const auto update_max = [&](Value next_max) OCC_LAMBDA {
        if (next_max > non_pivot_sums.shift) non_pivot_sums.increase_shift(next_max);
      };
      if (needs_decoding || uses_codebook(row)) {
        argmax = find_argmax(row, add_score, flush, update_max);
      } else {
        row.for_each_score(add_score, flush, update_max);
        argmax.score = row.reduce_max(non_pivot_sums.shift);
      }
      non_pivot_sums.increase_shift(argmax.score);
    }
  }
  if (needs_argmax && !is_online) argmax = find_argmax(row);
  Index decoded_class = argmax.index;
  if constexpr (Row::kSupportsCodebook) {
    if (needs_decoding && row.has_codebook()) decoded_class = select_class(row, decoder, argmax);
  }
  if (accumulator.has_metrics) {
    accumulator.accumulate_errors(is_top_k_error(row, decoder, decoded_class));
  }
  accumulator.accumulate_bit_errors(row);

  // As in torch, soft-target softmax cross-entropy applies class weights per class term. The other
  // losses apply one weight per row.
  const bool has_per_class_weights = accumulator.has_softmax_loss &&
                                     problem.loss == Loss::kCrossEntropy &&
                                     problem.is_soft_or_smoothed();
  if (has_per_class_weights) weight = 1;
  const GradScale<Row> scale{factor * weight, accumulator.is_valid};
  Value loss = 0;
  if (needs_softmax) {
    if (!needs_argmax || decoder != Decoder::kLikelihood) {
      row.compute_scores(Decoder::kLikelihood);
      argmax.score = compute_max_score(row);
    }
    const Index pivot =
        problem.soft_target ? maximum(argmax.index, Index(0)) : non_pivot_sums.pivot;
    SoftTargetCrossEntropy<Row> soft_target_loss(row);
    if (has_per_class_weights) soft_target_loss.accumulate_scores(row, argmax.score, pivot);
    const Value pivot_score = row.get_score(pivot);
    if (!is_online) {
      non_pivot_sums = {pivot, argmax.score};
      row.for_each_score([&](const auto& element) OCC_LAMBDA { non_pivot_sums.add(row, element); },
                         flush);
    }
    const Softmax<Row> softmax(row, pivot_score, non_pivot_sums);
    if (accumulator.has_metrics) accumulator.accumulate_metrics(softmax);
    if (has_per_class_weights) {
      loss = soft_target_loss.compute_loss(row, softmax, scale);
    } else if (accumulator.has_softmax_loss) {
      loss = problem.is_soft_or_smoothed() ? compute_soft_target_mse(row, softmax, scale)
                                           : compute_hard_target_loss(row, softmax, scale);
    }
  }
  accumulator.accumulate_loss(row, loss, weight, scale);
  return decoded_class;
}

// Overload for a trellis code, which does not iterate over the classes.
template <class Row, class Reporter>
  requires Row::kUsesTrellis
OCC_INLINE typename Row::Index evaluate_row(Row& row, typename Row::Value weight,
                                            typename Row::Value factor, Reporter report) {
  const Problem& problem = row.problem;
  const RowAccumulator<Row, Reporter> accumulator(row, report);
  const GradScale<Row> scale{factor * weight, accumulator.is_valid};
  const bool can_reuse_scores = problem.decoder == Decoder::kLikelihood;
  typename Row::Index decoded_class = 0;
  typename Row::Value loss = 0;
  if (accumulator.needs_decoding && !can_reuse_scores) {
    decoded_class = decode_trellis(row, Trellis<Row>(row, problem.decoder), problem.decoder);
  }
  if (accumulator.needs_softmax || (accumulator.needs_decoding && can_reuse_scores)) {
    const Trellis<Row> trellis(row, Decoder::kLikelihood);
    if (accumulator.needs_decoding && can_reuse_scores) {
      decoded_class = decode_trellis(row, trellis, Decoder::kLikelihood);
    }
    if (accumulator.needs_softmax) {
      const bool needs_squares =
          accumulator.has_metrics || GradCoefficients<Row>::requires_squares(problem.loss);
      const auto softmax = compute_trellis_softmax(row, trellis, needs_squares);
      if (accumulator.has_metrics) accumulator.accumulate_metrics(softmax);
      if (accumulator.has_softmax_loss) loss = compute_trellis_loss(row, trellis, softmax, scale);
    }
  }
  if (accumulator.has_metrics) accumulator.accumulate_errors(decoded_class != row.target);
  accumulator.accumulate_bit_errors(row);
  accumulator.accumulate_loss(row, loss, weight, scale);
  return decoded_class;
}

// Return the contribution of a row with class `target` to the divisor of the mean.
template <class T>
OCC_INLINE T get_class_weight(const Problem& problem, int target) {
  if (target < 0) return 0;
  return problem.class_weights ? static_cast<const T*>(problem.class_weights)[target] : T(1);
}

// Return the divisor of the summed loss. `weight_sum` is the sum of `get_class_weight` over all
// rows.
OCC_INLINE double compute_divisor(const Problem& problem, double weight_sum) {
  if (problem.reduction != Reduction::kMean) return 1;
  return problem.soft_target ? double(problem.row_count) : weight_sum;
}

template <class T>
OCC_INLINE void write_sum(const Problem& problem, int sum_index, double value, double divisor) {
  if (sum_index == kLoss) {
    if (problem.reduced_loss) write_element(problem.reduced_loss, 0, T(value / divisor));
  } else if (problem.totals) {
    problem.totals[sum_index] = sum_index == kBitErrorCount ? value / problem.output_count : value;
  }
}

}  // namespace occ
