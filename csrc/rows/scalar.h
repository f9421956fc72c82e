// Scalar math primitives for the row formulas. cpu/vec.h defines the SIMD equivalents.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "problem.h"

namespace occ {

template <class T>
concept Number = std::is_arithmetic_v<T>;

template <Number T>
OCC_INLINE T select(bool condition, T if_true, T if_false) {
  return condition ? if_true : if_false;
}

// `maximum` and `minimum` return `b` if either argument is NaN.
template <Number T>
OCC_INLINE T maximum(T a, T b) {
  return a > b ? a : b;
}

template <Number T>
OCC_INLINE T minimum(T a, T b) {
  return a < b ? a : b;
}

OCC_INLINE uint32_t to_bits(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof x);
  return bits;
}

OCC_INLINE float from_bits(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

OCC_INLINE float absolute(float x) { return fabsf(x); }
OCC_INLINE double absolute(double x) { return fabs(x); }

template <class Value>
OCC_INLINE Value reciprocal(Value x) {
  return 1 / x;
}

#ifdef __CUDA_ARCH__
// Hardware approximations; the library functions take about ten instructions. The error is at most
// 2 ulp, plus up to |x| / 3 ulp for the exponential.
OCC_INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

OCC_INLINE float exp_of_nonpositive(float x) {
  x *= 1.44269504f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#else
OCC_INLINE float exp_of_nonpositive(float x) { return expf(x); }
#endif

OCC_INLINE double exp_of_nonpositive(double x) { return exp(x); }
OCC_INLINE float log1p_of_nonnegative(float x) { return log1pf(x); }
OCC_INLINE double log1p_of_nonnegative(double x) { return log1p(x); }

constexpr double kLn2 = 0.693147180559945309417;
template <class T>
constexpr T kEpsilon = sizeof(T) == 4 ? 0x1p-23 : 0x1p-52;
template <class T>
constexpr T kLowest = std::numeric_limits<T>::lowest();

}  // namespace occ
