// The softmax losses and their gradients with respect to the scores.
#pragma once

#include "rows/row.h"

namespace occ {

// Sums of exp(score - shift) and of its square over all classes except the pivot. The pivot is the
// target class, or the most probable class for a soft target. These sums avoid the cancellation in
// 1 - p[pivot].
template <class Row>
struct NonPivotSums {
  using Value = typename Row::Value;

  typename Row::Index pivot;
  Value shift;
  BlockedSum<Value> exp_sum = {}, square_sum = {};

  template <class Entry>
  OCC_INLINE void add(Row& row, const Entry& element) {
    const Value exponential = exp_of_nonpositive(element.value - shift);
    row.cache_exp(element, exponential);
    const Value non_pivot_exp = select(element.index == pivot, Value(0), exponential);
    exp_sum += non_pivot_exp;
    square_sum += non_pivot_exp * non_pivot_exp;
  }

  OCC_INLINE void flush() {
    exp_sum.flush();
    square_sum.flush();
  }

  // Rescale the sums to `new_shift`. The online softmax accumulates before the maximum score is
  // known.
  OCC_INLINE void increase_shift(Value new_shift) {
    const Value factor = exp_of_nonpositive(shift - new_shift);
    exp_sum.scale(factor);
    square_sum.scale(factor * factor);
    shift = new_shift;
  }

  // Add the flushed sums of other classes.
  OCC_INLINE void merge(NonPivotSums other) {
    const Value max_shift = maximum(other.shift, shift);
    increase_shift(max_shift);
    other.increase_shift(max_shift);
    exp_sum.total += other.exp_sum.total;
    square_sum.total += other.square_sum.total;
  }
};

// Summary of a row's softmax probabilities p relative to the pivot class.
template <class Row>
struct Softmax {
  using Value = typename Row::Value;

  typename Row::Index pivot;
  Value max_score;
  Value pivot_gap;              // max_score - score[pivot]
  Value exp_sum_minus_one;      // sum(exp(score - max_score)) - 1
  Value inverse_exp_sum;        // p = exp(score - max_score) * inverse_exp_sum
  Value pivot_probability;      // p[pivot]
  Value non_pivot_probability;  // sum of p over the other classes
  Value non_pivot_square_sum;   // sum of p^2 over the other classes; only for MSE or totals

  // `non_pivot_sums.shift` must equal the maximum score.
  OCC_INLINE Softmax(Row& row, Value pivot_score, const NonPivotSums<Row>& non_pivot_sums)
      : pivot(non_pivot_sums.pivot),
        max_score(non_pivot_sums.shift),
        pivot_gap(max_score - pivot_score) {
    const Value pivot_exp = exp_of_nonpositive(-pivot_gap),
                non_pivot_exp_sum = row.reduce_sum(non_pivot_sums.exp_sum.total);
    exp_sum_minus_one = non_pivot_exp_sum + (pivot_exp - 1);
    inverse_exp_sum = reciprocal(non_pivot_exp_sum + pivot_exp);
    pivot_probability = pivot_exp * inverse_exp_sum;
    non_pivot_probability = select(pivot_probability < 0.5f, 1 - pivot_probability,
                                   non_pivot_exp_sum * inverse_exp_sum);
    const bool needs_squares = row.problem.loss == Loss::kMse || row.problem.totals;
    non_pivot_square_sum = needs_squares ? row.reduce_sum(non_pivot_sums.square_sum.total) *
                                               inverse_exp_sum * inverse_exp_sum
                                         : Value(0);
  }

  OCC_INLINE Value compute_log_normalizer() const {
    return log1p_of_nonnegative(exp_sum_minus_one);
  }

  // These losses require the pivot to be the target class.
  OCC_INLINE Value compute_cross_entropy() const { return pivot_gap + compute_log_normalizer(); }
  OCC_INLINE Value compute_target_mse() const {
    return non_pivot_probability * non_pivot_probability;
  }
  OCC_INLINE Value compute_mse() const {
    return non_pivot_probability * non_pivot_probability + non_pivot_square_sum;
  }
};

// Loss and gradient coefficients for a hard target. With dL/ds[c] = p[c] (dL/dp[c] - sum(p dL/dp)),
// o = `pivot_probability`, r = `non_pivot_probability` and q = `non_pivot_square_sum`:
//                non-target classes   target class
//   ce           p                    -r
//   mse          2 p (p - q + o r)    -2 o (r^2 + q)
//   target_mse   2 p o r              -2 o r^2
template <class Row>
struct GradCoefficients {
  using Value = typename Row::Value;

  // With e = exp(score - max_score), a non-target class has dL/ds = p (linear + quadratic e).
  Value loss, linear = 1, quadratic = 0, target_gradient;

  OCC_INLINE static bool requires_squares(Loss loss_type) { return loss_type == Loss::kMse; }

  OCC_INLINE GradCoefficients(Loss loss_type, const Softmax<Row>& softmax)
      : target_gradient(-softmax.non_pivot_probability) {
    if (loss_type == Loss::kCrossEntropy) {
      loss = softmax.compute_cross_entropy();
      return;
    }
    const bool is_full_mse = loss_type == Loss::kMse;
    loss = is_full_mse ? softmax.compute_mse() : softmax.compute_target_mse();
    linear = 2 * (is_full_mse ? softmax.pivot_probability * softmax.non_pivot_probability -
                                    softmax.non_pivot_square_sum
                              : softmax.pivot_probability * softmax.non_pivot_probability);
    quadratic = is_full_mse ? 2 * softmax.inverse_exp_sum : Value(0);
    target_gradient = -2 * softmax.pivot_probability * loss;
  }
};

template <class Row>
OCC_INLINE typename Row::Value compute_hard_target_loss(Row& row, const Softmax<Row>& softmax,
                                                        const GradScale<Row>& scale) {
  using Value = typename Row::Value;
  const GradCoefficients<Row> coefficients(row.problem.loss, softmax);
  if (row.problem.gradient) {
    const Value exp_scale = softmax.inverse_exp_sum * scale.factor,
                target_gradient = coefficients.target_gradient * scale.factor;
    const Value linear = coefficients.linear * exp_scale,
                quadratic = coefficients.quadratic * exp_scale;
    row.backpropagate(softmax.max_score, [&](const auto& exponential) OCC_LAMBDA {
      const Value non_target_gradient =
          exponential.value * (linear + quadratic * exponential.value);
      return scale.apply_mask(
          select(exponential.index == softmax.pivot, target_gradient, non_target_gradient));
    });
  }
  return coefficients.loss;
}

// Cross-entropy against a distribution t with class weights w. The loss is sum(w t (max_score - s))
// + sum(w t) log_normalizer, and dL/ds = p sum(w t) - w t. Call `accumulate_scores` before
// `NonPivotSums::add`, which may overwrite the scores.
template <class Row>
struct SoftTargetCrossEntropy {
  using Value = typename Row::Value;

  TargetDistribution<Row> distribution;
  Value weighted_gap_sum = 0, pivot_weight = 0, non_pivot_weight = 0;

  OCC_INLINE explicit SoftTargetCrossEntropy(const Row& row) : distribution(row) {}

  template <class Entry>
  OCC_INLINE Value get_weighted_target(const Row& row, const Entry& element) const {
    const Value target_probability = distribution.get_class_probability(element);
    return row.problem.class_weights ? target_probability * row.get_class_weight(element)
                                     : target_probability;
  }

  OCC_INLINE void accumulate_scores(Row& row, Value max_score, typename Row::Index pivot) {
    BlockedSum<Value> gap_accumulator, weight_accumulator;
    row.for_each_score(
        [&](const auto& element) OCC_LAMBDA {
          const Value weighted_target = get_weighted_target(row, element);
          // Exclude the pivot's large term from the sums, where it would absorb the small terms in
          // rounding.
          const auto is_excluded = (element.index == pivot) | !row.is_in_bounds(element);
          gap_accumulator +=
              select(is_excluded, Value(0), weighted_target * (max_score - element.value));
          pivot_weight = select(element.index == pivot, weighted_target, pivot_weight);
          weight_accumulator += select(is_excluded, Value(0), weighted_target);
        },
        [&]() OCC_LAMBDA {
          gap_accumulator.flush();
          weight_accumulator.flush();
        });
    weighted_gap_sum = row.reduce_sum(gap_accumulator.total);
    pivot_weight = row.reduce_sum(pivot_weight);
    non_pivot_weight = row.reduce_sum(weight_accumulator.total);
  }

  OCC_INLINE Value compute_loss(Row& row, const Softmax<Row>& softmax,
                                const GradScale<Row>& scale) const {
    const Value total_weight = pivot_weight + non_pivot_weight;
    if (row.problem.gradient) {
      const Value exp_scale = softmax.inverse_exp_sum * total_weight,
                  pivot_gradient = softmax.pivot_probability * non_pivot_weight -
                                   softmax.non_pivot_probability * pivot_weight;
      row.backpropagate(softmax.max_score, [&](const auto& exponential) OCC_LAMBDA {
        return scale(select(exponential.index == softmax.pivot, pivot_gradient,
                            exponential.value * exp_scale - get_weighted_target(row, exponential)));
      });
    }
    return pivot_weight * softmax.pivot_gap +
           (weighted_gap_sum + total_weight * softmax.compute_log_normalizer());
  }
};

// Return the loss sum(d^2) with d = p - t, and write dL/ds = 2 p (d - sum(p d)).
template <class Row>
OCC_INLINE typename Row::Value compute_soft_target_mse(Row& row, const Softmax<Row>& softmax,
                                                       const GradScale<Row>& scale) {
  using Value = typename Row::Value;
  const TargetDistribution<Row> distribution(row);
  const auto compute_residual = [&](const auto& exponential) OCC_LAMBDA {
    const Value target_probability = distribution.get_class_probability(exponential);
    return select((exponential.index == softmax.pivot) & (target_probability > 0.5f),
                  (1 - target_probability) - softmax.non_pivot_probability,
                  exponential.value * softmax.inverse_exp_sum - target_probability);
  };
  BlockedSum<Value> loss, weighted_residual_sum;
  row.for_each_exp(
      softmax.max_score,
      [&](const auto& exponential) OCC_LAMBDA {
        const Value residual = compute_residual(exponential);
        loss += residual * residual;
        weighted_residual_sum += exponential.value * residual;
      },
      [&]() OCC_LAMBDA {
        loss.flush();
        weighted_residual_sum.flush();
      });
  if (row.problem.gradient) {
    const Value mean_residual =
                    row.reduce_sum(weighted_residual_sum.total) * softmax.inverse_exp_sum,
                exp_scale = 2 * softmax.inverse_exp_sum;
    row.backpropagate(softmax.max_score, [&](const auto& exponential) OCC_LAMBDA {
      return scale(exponential.value * exp_scale * (compute_residual(exponential) - mean_residual));
    });
  }
  return row.reduce_sum(loss.total);
}

}  // namespace occ
