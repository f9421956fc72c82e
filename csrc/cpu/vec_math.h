// Vectorized exp and log1p, accurate to about 1 ulp, and tanh, to a few ulp. All propagate NaN.
#pragma once

#include "cpu/vec.h"

namespace occ {
namespace {

constexpr double kSqrt2 = 1.414213562373095048802;

template <class T>
constexpr int kMantissaBits = sizeof(T) == 4 ? 23 : 52;
template <class T>
constexpr int kExponentBias = sizeof(T) == 4 ? 127 : 1023;
// Adding this constant rounds a small value to an integer, stored in the low mantissa bits.
template <class T>
constexpr T kRoundingBias = T(int64_t{3} << (kMantissaBits<T> - 1));

// Return sum(get_coefficient(n) x^(n - kFirst)) for n = kFirst, kFirst + kStep, ..., kLast by
// Horner's method. `power` is x^kStep.
template <auto get_coefficient, int kFirst, int kLast, int kStep, class T>
OCC_INLINE Vec<T> evaluate_polynomial(const Vec<T>& power) {
  constexpr T constant_term = T(get_coefficient(kFirst));
  if constexpr (kFirst + kStep > kLast) {
    return constant_term;
  } else {
    return evaluate_polynomial<get_coefficient, kFirst + kStep, kLast, kStep>(power) * power +
           constant_term;
  }
}

constexpr double get_exp2_coefficient(int n) {
  return n == 0 ? 1 : get_exp2_coefficient(n - 1) * kLn2 / n;
}
// Chebyshev economization: for |f| <= 1/2, these lower powers approximate f^7 to within 2^-13,
// which saves one term in float32.
constexpr double get_economized_exp2_coefficient(int n) {
  constexpr double kSeventhPower[] = {0, 7.0 / 4096, 0, -7.0 / 128, 0, 7.0 / 16, 0};
  return get_exp2_coefficient(n) + kSeventhPower[n] * get_exp2_coefficient(7);
}
constexpr double get_atanh_coefficient(int n) { return 2.0 / n; }

// Range reduction exp(x) = 2^n 2^f with |f| <= 1/2, for x <= 0. A subnormal 2^n is flushed to 0.
template <class T>
struct ReducedExponent {
  Vec<T> f, power_of_two;

  OCC_INLINE explicit ReducedExponent(Vec<T> x) {
    constexpr T kCombinedBias = kRoundingBias<T> + kExponentBias<T>;
    x = maximum(Vec<T>(-kExponentBias<T> * kLn2), x);
    const Vec<T> exponent = x * T(1 / kLn2) + kCombinedBias;
    f = x * T(1 / kLn2) - (exponent - kCombinedBias);
    power_of_two = from_bits(to_bits(exponent) << kMantissaBits<T>);
  }
};

template <class T>
OCC_INLINE Vec<T> exp_of_nonpositive(Vec<T> x) {
  const auto [f, power_of_two] = ReducedExponent<T>(x);
  if constexpr (sizeof(T) == 4) {
    return evaluate_polynomial<get_economized_exp2_coefficient, 0, 6, 1>(f) * power_of_two;
  }
  return evaluate_polynomial<get_exp2_coefficient, 0, 13, 1>(f) * power_of_two;
}

// Compute tanh(|x|) = -m / (m + 2) from m = expm1(-2 |x|), which has no cancellation near 0.
OCC_INLINE Vec<float> compute_tanh(const Vec<float>& x) {
  const auto [f, power_of_two] = ReducedExponent<float>(-2 * absolute(x));
  const Vec<float> m =
      evaluate_polynomial<get_economized_exp2_coefficient, 1, 6, 1>(f) * f * power_of_two +
      (power_of_two - 1);
  const auto sign_bit = to_bits(x) & to_bits(Vec<float>(-0.0f));
  return from_bits(to_bits(absolute(m / (m + 2))) | sign_bit);
}

// Compute log(1 + x) from 1 + x = 2^n m with m in [sqrt(2) / 2, sqrt(2)), and
// log(m) = 2 atanh((m - 1) / (m + 1)).
template <class T>
OCC_INLINE Vec<T> log1p_of_nonnegative(const Vec<T>& x) {
  constexpr int kDegree = sizeof(T) == 4 ? 9 : 21;
  const auto bits = to_bits(x + 1);
  const auto n = (bits - to_bits(Vec<T>(kSqrt2 / 2))) >> kMantissaBits<T>;
  const Vec<T> m = from_bits(bits - (n << kMantissaBits<T>));
  const Vec<T> exponent = from_bits(n | to_bits(Vec<T>(kRoundingBias<T>))) - kRoundingBias<T>;
  // If 1 + x < sqrt(2), use `x` directly, since 1 + x has lost its low-order bits.
  const Vec<T> mantissa_minus_one = select(x + 1 >= kSqrt2, m - 1, x);
  const Vec<T> s = mantissa_minus_one / (mantissa_minus_one + 2);
  return s * evaluate_polynomial<get_atanh_coefficient, 1, kDegree, 2>(s * s) + exponent * T(kLn2);
}

}  // namespace
}  // namespace occ
