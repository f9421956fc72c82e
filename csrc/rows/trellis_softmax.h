// The softmax losses on a trellis, and their gradients with respect to the outputs.
#pragma once

#include "rows/softmax.h"
#include "rows/trellis.h"

namespace occ {

// Compute the softmax with the target as pivot. The non-pivot sum is the sum over all codewords
// except the best, plus the best codeword's term, minus the target's term.
template <class Row>
OCC_INLINE Softmax<Row> compute_trellis_softmax(Row& row, const Trellis<Row>& trellis,
                                                bool needs_squares) {
  const auto target_gap = trellis.compute_target_gap(),
             target_exp = exp_of_nonpositive(-target_gap);
  NonPivotSums<Row> non_pivot_sums{row.target, 0};
  non_pivot_sums.exp_sum.total = trellis.template sum_non_max_exps<1>() + (1 - target_exp);
  if (needs_squares) {
    non_pivot_sums.square_sum.total =
        trellis.template sum_non_max_exps<2>() + (1 - target_exp * target_exp);
  }
  return Softmax<Row>(row, -target_gap, non_pivot_sums);
}

// Return the loss and write its gradient. The score gradients sum to 0, so an output's gradient is,
// up to sign, their sum over the codewords that differ from the target at that output. That sum
// never includes the target.
//
// With label smoothing a, f = a / class_count, and o, r and q as in softmax.h:
//   ce    subtract a (mean score - target score) from the loss, and
//         a (mean codeword - target codeword) from dL/dz
//   mse   the loss is (r - a + f)^2 + sum((p - f)^2) over the non-target classes;
//         subtract 2 a o p from their dL/ds
template <class Row>
OCC_INLINE typename Row::Value compute_trellis_loss(Row& row, const Trellis<Row>& trellis,
                                                    const Softmax<Row>& softmax,
                                                    const GradScale<Row>& scale) {
  using T = typename Row::Scalar;
  using Value = typename Row::Value;
  const Problem& problem = row.problem;
  const T smoothing = T(problem.label_smoothing),
          uniform_probability = smoothing / T(problem.class_count);
  const bool is_cross_entropy = problem.loss == Loss::kCrossEntropy;
  GradCoefficients<Row> coefficients(problem.loss, softmax);
  if (smoothing > 0 && is_cross_entropy) {
    coefficients.loss = softmax.pivot_gap * (1 - smoothing) +
                        (trellis.compute_mean_gap() * smoothing + softmax.compute_log_normalizer());
  } else if (smoothing > 0) {
    const Value target_residual = softmax.non_pivot_probability - (smoothing - uniform_probability);
    const Value non_target_loss = softmax.non_pivot_square_sum -
                                  2 * uniform_probability * softmax.non_pivot_probability +
                                  uniform_probability * (smoothing - uniform_probability);
    coefficients.loss = target_residual * target_residual + maximum(Value(0), non_target_loss);
    coefficients.linear = coefficients.linear - 2 * smoothing * softmax.pivot_probability;
  }
  if (!problem.gradient) return coefficients.loss;

  for (int j = 0; j < problem.output_count; ++j) row.get_gradient(j) = 0;
  trellis.template accumulate_gradient<1>(coefficients.linear * softmax.inverse_exp_sum);
  if (coefficients.requires_squares(problem.loss)) {
    trellis.template accumulate_gradient<2>(coefficients.quadratic * softmax.inverse_exp_sum);
  }
  for (int j = 0; j < problem.output_count; ++j) {
    const Value mismatch_gradient = row.get_gradient(j);
    const T mean_bit_term = is_cross_entropy ? uniform_probability * T(problem.column_sums[j]) : 0,
            target_bit_term = is_cross_entropy ? smoothing : 0;
    row.get_gradient(j) =
        scale(select(row.get_target_bit(j), (target_bit_term - mean_bit_term) - mismatch_gradient,
                     mismatch_gradient - mean_bit_term));
  }
  return coefficients.loss;
}

}  // namespace occ
