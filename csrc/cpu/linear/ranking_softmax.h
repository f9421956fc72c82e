// Streaming log-sum-exp of one row, for the log-probabilities of top-k.
#pragma once

#include "cpu/linear/ranking_scan.h"
#include "cpu/vec_math.h"

namespace occ::ranking {
namespace {

// Return the sum of exp(score - shift), for scores of at most `shift`, padded with -inf. The
// polynomial's relative error is 7.5e-8. This takes 7 multiplier
// operations per vector; summing `exp_of_nonpositive` takes 10.
OCC_INLINE float sum_exponentials(const float* scores, int width, float shift) {
  // Minimax polynomial for 2^f on [-1/2, 1/2], divided by its leading coefficient `kScale`.
  constexpr double kScale = 0.001327647215;
  constexpr float kCoefficients[] = {0.009675541662 / kScale, 0.05550713276 / kScale,
                                     0.2402211972 / kScale, 0.6931469671 / kScale,
                                     1.000000072 / kScale};
  constexpr float kCombinedBias = kRoundingBias<float> + kExponentBias<float>;
  constexpr int kVectorCount = 4 / kRegistersPerVec;  // interleaved to hide latency
  FloatVec sum = 0;
  for (int offset = 0; offset < width; offset += kVectorCount * kLaneCount) {
    FloatVec fractions[kVectorCount], powers[kVectorCount], polynomials[kVectorCount];
#pragma GCC unroll 4
    for (int i = 0; i < kVectorCount; ++i) {
      const FloatVec x =
          maximum(FloatVec(-kExponentBias<float>),
                  (FloatVec::load(scores + offset + i * kLaneCount) - shift) * float(1 / kLn2));
      const FloatVec exponent = x + kCombinedBias;
      fractions[i] = x - (exponent - kCombinedBias);
      powers[i] = from_bits(to_bits(exponent) << kMantissaBits<float>);
      polynomials[i] = 1;
    }
#pragma GCC unroll 5
    for (const float coefficient : kCoefficients) {
#pragma GCC unroll 4
      for (int i = 0; i < kVectorCount; ++i) {
        polynomials[i] = polynomials[i] * fractions[i] + coefficient;
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kVectorCount; ++i) sum += polynomials[i] * powers[i];
  }
  return sum_lanes(sum) * float(kScale);
}

// The pivot is a class with the maximum score. Leaving it out of the sum keeps the log-probability
// of a confident row accurate.
struct Normalizer {
  double non_pivot_sum = 0;  // of exp(score - max_score)
  float max_score = -INFINITY;
  bool has_nan = false;

  // If a block has a new maximum, make it the pivot and replace it with -inf. `lane_maxima` ignores
  // NaN.
  OCC_INLINE void extract_pivot(float* scores, const FloatVec& lane_maxima) {
    if (to_bitmask(lane_maxima > max_score)) {
      const float block_max = find_max_lane(lane_maxima);
      scores[find_score(scores, block_max)] = -INFINITY;
      merge({0, block_max});
    }
  }

  // Add the scores of a block, after `extract_pivot`.
  OCC_INLINE void add_block(const float* scores, int width) {
    const float block_sum = sum_exponentials(scores, width, maximum(max_score, kLowest<float>));
    non_pivot_sum += block_sum;
    if (block_sum != block_sum) {  // caused by NaN, or by a second +inf
      has_nan |= count_scores(scores, width, [](const FloatVec& vector, int) OCC_LAMBDA {
                   return vector != vector;
                 }) > 0;
    }
  }

  OCC_INLINE void merge(const Normalizer& other) {
    has_nan |= other.has_nan;
    const bool is_higher = other.max_score > max_score;
    const Normalizer high = is_higher ? other : *this, low = is_higher ? *this : other;
    max_score = high.max_score;
    non_pivot_sum = high.non_pivot_sum;
    if (low.max_score == -INFINITY) return;
    non_pivot_sum += (1 + low.non_pivot_sum) * exp(double(low.max_score) - high.max_score);
  }

  // Return log(sum(exp(score - max_score))), which is NaN for an infinite `max_score`, as in torch.
  OCC_INLINE float compute_log_sum() const {
    // This is faster than `log1p`, and has a relative error of at most 2e-8.
    const double log_sum = non_pivot_sum < 1e-8 ? non_pivot_sum : log(1 + non_pivot_sum);
    return float(log_sum) + (max_score - max_score);
  }

 private:
  // Return the index of the first score that equals `score`, which must exist.
  OCC_INLINE static int find_score(const float* scores, const FloatVec score) {
    for (int word = 0;; word += kWordWidth) {
      const uint64_t bits = test_word(
          scores + word, [&](const FloatVec& vector) OCC_LAMBDA { return vector == score; });
      if (bits) return word + __builtin_ctzll(bits);
    }
  }
};

}  // namespace
}  // namespace occ::ranking
