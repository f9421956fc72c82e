// The sigmoid losses and their gradients with respect to the outputs.
#pragma once

#include "rows/row.h"

namespace occ {

// Sum the per-bit loss and write its gradient. To avoid cancellation, distances are measured from
// the predicted bit, z > 0. With e = exp(-|z|), the sigmoid is at distance e / (1 + e) from that
// bit, and the target t at distance d (`target_distance`).
//   ce    |z| d + log(1 + e)      dL/dz = sigmoid - t
//   mse   (sigmoid - t)^2         dL/dz = 2 (sigmoid - t) e / (1 + e)^2
template <Loss kLoss, class Row, class Target>
OCC_INLINE typename Row::Value sum_bit_losses(Row& row, const GradScale<Row>& scale,
                                              Target get_target) {
  using Value = typename Row::Value;
  BlockedSum<Value> loss;
  Value product_minus_one = 0;  // prod(1 + e) - 1; needs one logarithm per flush
  row.map_outputs(
      [&](const auto& element) OCC_LAMBDA {
        const Value magnitude = absolute(element.value), e = exp_of_nonpositive(-magnitude);
        const Value t = get_target(element), max_probability = reciprocal(1 + e),
                    min_probability = e * max_probability;
        const auto predicted_bit = element.value > 0;
        const Value target_distance = select(predicted_bit, 1 - t, t);
        const Value residual = select(predicted_bit, target_distance - min_probability,
                                      min_probability - target_distance);
        if constexpr (kLoss == Loss::kCrossEntropy) {
          loss += select(target_distance == 0, Value(0),
                         magnitude * target_distance);  // 0 * inf would be NaN
          product_minus_one = product_minus_one * (1 + e) + e;
          return scale(residual);
        } else {
          loss += residual * residual;
          return scale((residual + residual) * min_probability * max_probability);
        }
      },
      [&]() OCC_LAMBDA {
        if constexpr (kLoss == Loss::kCrossEntropy) loss += log1p_of_nonnegative(product_minus_one);
        product_minus_one = 0;
        loss.flush();
      });
  return row.reduce_sum(loss.total);
}

template <Loss kLoss, class Row>
OCC_INLINE typename Row::Value compute_sigmoid_loss(Row& row, const GradScale<Row>& scale) {
  using Value = typename Row::Value;
  if (!row.problem.is_soft_or_smoothed()) {
    return sum_bit_losses<kLoss>(row, scale, [&](const auto& element) OCC_LAMBDA {
      return select(has_target_bit(row, element), Value(1), Value(0));
    });
  }
  if constexpr (Row::kSupportsCodebook && !Row::kUsesTrellis) {
    if (row.has_codebook() && row.problem.soft_target) row.encode_soft_target();
  }
  const TargetDistribution<Row> distribution(row);
  return sum_bit_losses<kLoss>(row, scale, [&](const auto& element) OCC_LAMBDA {
    return distribution.get_bit_probability(element);
  });
}

}  // namespace occ
