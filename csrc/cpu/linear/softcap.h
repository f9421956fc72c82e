// The softcap of a block's scores, softcap * tanh(score / softcap), and its derivative.
#pragma once

#include "cpu/linear/block_row.h"
#include "cpu/linear/plan.h"

namespace occ {
namespace {

void apply_softcap(BlockRow row) {
  const FloatVec softcap = row.problem.linear.softcap, inverse_softcap = 1 / softcap;
  row.map_values([&](const auto& score)
                     OCC_LAMBDA { return softcap * compute_tanh(score.value * inverse_softcap); });
}

// Holds the derivative while a block's capped scores are overwritten with their gradient.
class SoftcapDerivative {
 public:
  void compute_from_scores(BlockRow row) {
    const FloatVec softcap = row.problem.linear.softcap, inverse_softcap = 1 / softcap;
    for (int i = 0; i < row.class_count; ++i) {
      // This form of 1 - tanh^2 is exactly 0 for a saturated score.
      const FloatVec score = row.values[i * row.class_stride];
      derivatives_[i] =
          ((softcap - score) * inverse_softcap) * ((softcap + score) * inverse_softcap);
    }
  }

  void scale_gradient(BlockRow row) const {
    const FloatVec* derivative = derivatives_;
    row.map_values([&](const auto& gradient) OCC_LAMBDA { return gradient.value * *derivative++; });
  }

 private:
  FloatVec derivatives_[kClassesPerBlock];
};

}  // namespace
}  // namespace occ
