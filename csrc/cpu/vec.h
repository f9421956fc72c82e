// SIMD vector type based on the GCC/Clang vector extensions. It is compiled once per instruction
// set, so it and all code that uses it must have internal linkage.
#pragma once

#include <utility>

#include "rows/scalar.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

#ifndef OCC_VECTOR_BYTES
#if defined(__AVX512F__)
#define OCC_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define OCC_VECTOR_BYTES 32
#else
#define OCC_VECTOR_BYTES 16
#endif
#endif

namespace occ {
namespace {

constexpr int kVectorBytes = OCC_VECTOR_BYTES;
// Two registers per Vec give the processor two independent dependency chains.
constexpr int kRegistersPerVec = kVectorBytes == 64 ? 1 : 2;

template <class T, int kBytes = kVectorBytes>
struct NativeVector {
  typedef T Type __attribute__((vector_size(kBytes)));
};

template <class T>
using Signed = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

// Return a vector whose lane i is lane `get_source_lane(i)` of the concatenation of `a` and `b`.
template <auto get_source_lane, class Vector>
OCC_INLINE Vector shuffle(Vector a, Vector b) {
  return [&]<int... i>(std::integer_sequence<int, i...>) OCC_LAMBDA {
#ifdef __clang__
    return __builtin_shufflevector(a, b, get_source_lane(i)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){get_source_lane(i)...});
#endif
  }(std::make_integer_sequence<int, sizeof(Vector) / sizeof(a[0])>{});
}

// Unrolled manually, so that the compiler keeps each native vector in a register.
template <class Visitor>
OCC_INLINE void for_each_register(Visitor visit) {
  visit(0);
  if constexpr (kRegistersPerVec == 2) visit(1);
}

template <class Vector>
OCC_INLINE Vector max_lanes(Vector a, Vector b) {
#if defined(__AVX2__) && OCC_VECTOR_BYTES == 32
  // Without the intrinsic, GCC emits a compare and a blend.
  if constexpr (std::is_same_v<Vector, NativeVector<float>::Type>) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}

template <int kDistance>
constexpr int get_butterfly_lane(int lane) {
  return lane ^ kDistance;
}

template <class T>
struct Vec {
  using Vector = typename NativeVector<T>::Type;
  using Mask = Vec<Signed<T>>;  // each lane is all ones or all zeros
  static constexpr int kLanesPerRegister = kVectorBytes / sizeof(T),
                       kLaneCount = kRegistersPerVec * kLanesPerRegister;

  Vector registers[kRegistersPerVec];

  Vec() = default;

  // With the default copy operations, GCC copies through memory in 16-byte pieces.
  OCC_INLINE Vec(const Vec& other) { *this = other; }
  OCC_INLINE Vec& operator=(const Vec& other) {
    for_each_register([&](int index) OCC_LAMBDA { registers[index] = other.registers[index]; });
    return *this;
  }

  template <Number U>
  OCC_INLINE Vec(U x) {
    for_each_register([&](int index) OCC_LAMBDA { registers[index] = T(x) - Vector{}; });
  }

  template <class Generator>
  OCC_INLINE static Vec from_registers(Generator generate) {
    Vec result;
    for_each_register([&](int index)
                          OCC_LAMBDA { result.registers[index] = (Vector)generate(index); });
    return result;
  }

  template <class Generator>
  OCC_INLINE static Vec from_lanes(Generator generate) {
    return [&]<int... i>(std::integer_sequence<int, i...>) OCC_LAMBDA {
      return from_registers([&](int index) OCC_LAMBDA {
        return Vector{T(generate(index * kLanesPerRegister + i))...};
      });
    }(std::make_integer_sequence<int, kLanesPerRegister>{});
  }

  // Return a vector whose lane i is `1 << i`.
  OCC_INLINE static Vec make_lane_flags() {
    return from_lanes([](int i) OCC_LAMBDA { return 1 << i; });
  }

  // `load` and `store` transfer `kLaneCount` values at any alignment, and convert between `U` and
  // `T`.
  template <class U>
  OCC_INLINE static Vec load(const U* source) {
    return from_registers([&](int index) OCC_LAMBDA {
      typename NativeVector<U, kLanesPerRegister * sizeof(U)>::Type stored;
      memcpy(&stored, source + index * kLanesPerRegister, sizeof stored);
      return __builtin_convertvector(stored, Vector);
    });
  }

  template <class U>
  OCC_INLINE void store(U* destination) const {
    using Storage = typename NativeVector<U, kLanesPerRegister * sizeof(U)>::Type;
    for_each_register([&](int index) OCC_LAMBDA {
      const Storage stored = __builtin_convertvector(registers[index], Storage);
      memcpy(destination + index * kLanesPerRegister, &stored, sizeof stored);
    });
  }

  OCC_INLINE T operator[](int lane) const {
    T x;
    memcpy(&x, reinterpret_cast<const char*>(registers) + lane * sizeof x, sizeof x);
    return x;
  }

  OCC_INLINE void set_lane(int lane, T x) {
    memcpy(reinterpret_cast<char*>(registers) + lane * sizeof x, &x, sizeof x);
  }

#define OCC_OPERATOR(Result, op)                                                         \
  OCC_INLINE friend Result operator op(const Vec& a, const Vec& b) {                     \
    return Result::from_registers(                                                       \
        [&](int index) OCC_LAMBDA { return a.registers[index] op b.registers[index]; }); \
  }
  OCC_OPERATOR(Vec, +)
  OCC_OPERATOR(Vec, -)
  OCC_OPERATOR(Vec, *)
  OCC_OPERATOR(Vec, /)
  OCC_OPERATOR(Vec, &)
  OCC_OPERATOR(Vec, |)
  OCC_OPERATOR(Mask, <)
  OCC_OPERATOR(Mask, <=)
  OCC_OPERATOR(Mask, >)
  OCC_OPERATOR(Mask, >=)
  OCC_OPERATOR(Mask, ==)
  OCC_OPERATOR(Mask, !=)
#undef OCC_OPERATOR

  OCC_INLINE Vec operator-() const {
    return from_registers([&](int index) OCC_LAMBDA { return -registers[index]; });
  }
  OCC_INLINE Vec operator!() const {
    return from_registers([&](int index) OCC_LAMBDA { return ~registers[index]; });
  }
  OCC_INLINE Vec operator<<(int bit_count) const {
    return from_registers([&](int index) OCC_LAMBDA { return registers[index] << bit_count; });
  }
  OCC_INLINE Vec operator>>(int bit_count) const {
    return from_registers([&](int index) OCC_LAMBDA { return registers[index] >> bit_count; });
  }
  OCC_INLINE void operator+=(const Vec& other) { *this = *this + other; }

  OCC_INLINE friend Vec select(const Mask& mask, const Vec& if_true, const Vec& if_false) {
    return from_registers([&](int index) OCC_LAMBDA {
      return mask.registers[index] < 0 ? if_true.registers[index] : if_false.registers[index];
    });
  }
  OCC_INLINE friend Vec maximum(const Vec& a, const Vec& b) {
    return from_registers(
        [&](int index) OCC_LAMBDA { return max_lanes(a.registers[index], b.registers[index]); });
  }
  OCC_INLINE friend Vec minimum(const Vec& a, const Vec& b) {
    return from_registers([&](int index) OCC_LAMBDA {
      return a.registers[index] < b.registers[index] ? a.registers[index] : b.registers[index];
    });
  }

  // Reduce all lanes with `combine`, and broadcast the result to every lane.
  template <int kDistance = kLanesPerRegister / 2, class Combine>
  OCC_INLINE Vec all_reduce(Combine combine) const {
    Vec result = *this;
    if constexpr (kDistance == kLanesPerRegister / 2 && kRegistersPerVec == 2) {
      result = combine(result,
                       from_registers([&](int index) OCC_LAMBDA { return registers[1 - index]; }));
    }
    result = combine(result, from_registers([&](int index) OCC_LAMBDA {
                       return shuffle<get_butterfly_lane<kDistance>>(result.registers[index],
                                                                     result.registers[index]);
                     }));
    if constexpr (kDistance > 1) {
      return result.template all_reduce<kDistance / 2>(combine);
    } else {
      return from_registers([&](int) OCC_LAMBDA { return result.registers[0]; });
    }
  }
};

// Return an integer whose bit i is set if lane i of `mask` is set.
template <class T>
OCC_INLINE uint32_t to_bitmask(const Vec<T>& mask) {
#if defined(__AVX2__) && OCC_VECTOR_BYTES == 32
  if constexpr (sizeof(T) == 4) {
    return _mm256_movemask_ps(__m256(mask.registers[0])) |
           _mm256_movemask_ps(__m256(mask.registers[1])) << 8;
  }
#endif
  const Vec<T> bits = mask & Vec<T>::make_lane_flags();
  return bits.all_reduce([](const Vec<T>& a, const Vec<T>& b) OCC_LAMBDA { return a | b; })[0];
}

template <class To, class From>
OCC_INLINE Vec<To> reinterpret(const Vec<From>& source) {
  return Vec<To>::from_registers([&](int index) OCC_LAMBDA { return source.registers[index]; });
}

template <class T>
OCC_INLINE auto to_bits(const Vec<T>& x) {
  return reinterpret<std::make_unsigned_t<Signed<T>>>(x);
}

template <class Bits>
OCC_INLINE auto from_bits(const Vec<Bits>& bits) {
  return reinterpret<std::conditional_t<sizeof(Bits) == 4, float, double>>(bits);
}

template <class T>
OCC_INLINE Vec<T> absolute(const Vec<T>& x) {
  return from_bits(to_bits(x) & !to_bits(Vec<T>(-0.0)));
}

}  // namespace
}  // namespace occ
