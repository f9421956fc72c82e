// Exact score comparisons for the euclidean decoder. The sigmoid saturates, so rounded scores can
// tie or be misordered when the exact distances are not. These functions process one row, and run
// only when scores are within the rounding tolerance.
#pragma once

#include "rows/scalar.h"

namespace occ {

// Return an error bound for the difference of two scores, each a sum of `output_count` rounded
// terms in [-1, 1].
template <class T>
OCC_INLINE T get_euclidean_tolerance(int output_count) {
  return T(8) * kEpsilon<T> * T(output_count) * T(1 + output_count / 64);
}

// Sum that evaluates to 0 if it is within rounding error of 0, so that equal terms in a different
// order still tie.
struct ThresholdedSum {
  double total = 0, absolute_sum = 0;

  OCC_INLINE void operator+=(double term) {
    total += term;
    absolute_sum += fabs(term);
  }
  OCC_INLINE double get_value() const {
    return fabs(total) > 4 * kEpsilon<double> * absolute_sum ? total : 0;
  }
};

// Return a value with the sign of score(a) - score(b), where `get_bit_difference(j)` is a[j] -
// b[j]. For |z| > 1, 2 sigmoid(z) - 1 is split into +-1 and an exponential tail. If all other terms
// cancel, the tails determine the sign and are rescaled to avoid underflow.
template <class ScalarRow, class BitDifference>
OCC_INLINE double compare_scores(const Problem& problem, const ScalarRow& row,
                                 BitDifference get_bit_difference) {
  const auto for_each_difference = [&](auto visit) OCC_LAMBDA {
    for (int j = 0; j < problem.output_count; ++j) {
      const double z = row.get_output(j);
      const int difference = z == 0 ? 0 : get_bit_difference(j);
      if (difference != 0) visit(z > 0 ? difference : -difference, fabs(z));
    }
  };
  double integer_sum = 0, min_magnitude = INFINITY;
  ThresholdedSum small_term_sum, tail_sum;
  for_each_difference([&](int sign, double magnitude) OCC_LAMBDA {
    if (magnitude > 1) {
      integer_sum += sign;
      min_magnitude = minimum(magnitude, min_magnitude);
    } else {
      small_term_sum += sign * tanh(magnitude / 2);
    }
  });
  const double leading_sum = integer_sum + small_term_sum.get_value();
  if (min_magnitude == INFINITY) return leading_sum;
  const double shift = leading_sum == 0 ? min_magnitude : 0;
  for_each_difference([&](int sign, double magnitude) OCC_LAMBDA {
    if (magnitude > 1) tail_sum += -2 * sign * exp(shift - magnitude) / (1 + exp(-magnitude));
  });
  return leading_sum + tail_sum.get_value();
}

template <class ScalarRow>
OCC_INLINE double compare_scores(const Problem& problem, const ScalarRow& row, int first_class,
                                 int second_class) {
  return compare_scores(problem, row, [&](int j) OCC_LAMBDA {
    return problem.get_bit(first_class, j) - problem.get_bit(second_class, j);
  });
}

template <class ScalarRow, class T>
OCC_INLINE int find_nearest_class(const Problem& problem, const ScalarRow& row, T max_score) {
  const T min_score = max_score - get_euclidean_tolerance<T>(problem.output_count);
  int nearest_class = -1;
  for (int class_index = 0; class_index < problem.class_count; ++class_index) {
    if (row.get_score(class_index) >= min_score &&
        (nearest_class < 0 || compare_scores(problem, row, class_index, nearest_class) > 0)) {
      nearest_class = class_index;
    }
  }
  return nearest_class;
}

template <class ScalarRow>
OCC_INLINE int count_nearer_classes(const Problem& problem, const ScalarRow& row, int target) {
  const auto target_score = row.get_score(target);
  const auto tolerance =
      get_euclidean_tolerance<std::remove_const_t<decltype(target_score)>>(problem.output_count);
  int count = 0;
  for (int class_index = 0; class_index < problem.class_count; ++class_index) {
    const auto score_difference = row.get_score(class_index) - target_score;
    const double margin = absolute(score_difference) > tolerance
                              ? score_difference
                              : compare_scores(problem, row, class_index, target);
    count += margin > 0 || (margin == 0 && class_index < target);
  }
  return count;
}

}  // namespace occ
