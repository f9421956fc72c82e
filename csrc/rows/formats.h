// Storage formats of the dtypes. The 16-bit conversions accept scalars and SIMD vectors, hold the
// 16 bits in the low half of a 32-bit lane, and round to nearest even.
#pragma once

#include "rows/scalar.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace occ {

template <class T>
struct NativeFormat {
  using Storage = T;
  static constexpr bool kIs16Bit = false;
};

struct BFloat16 {
  using Storage = uint16_t;
  static constexpr bool kIs16Bit = true;

  template <class Bits>
  OCC_INLINE static auto widen(Bits bits) {
    return from_bits(bits << 16);
  }

#ifdef __CUDACC__
  OCC_INLINE static uint32_t narrow(float x) {
    return __bfloat16_as_ushort(__float2bfloat16_rn(x));
  }
#endif

  template <class Value>
  OCC_INLINE static auto narrow(Value x) {
    const auto bits = to_bits(x);
    using Bits = decltype(to_bits(x));
    return select(x != x, Bits(0x7fc0u), (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16);
  }
};

struct Float16 {
  using Storage = uint16_t;
  static constexpr bool kIs16Bit = true;
  static constexpr uint32_t kExponentBiasDifference = (127u - 15u) << 23;

#ifdef __CUDACC__
  OCC_INLINE static float widen(uint32_t bits) { return __half2float(__ushort_as_half(bits)); }
  OCC_INLINE static uint32_t narrow(float x) { return __half_as_ushort(__float2half_rn(x)); }
#endif

  template <class Bits>
  OCC_INLINE static auto widen(Bits bits) {
    const Bits rebiased = ((bits & 0x7fffu) << 13) + kExponentBiasDifference;
    const auto normal = from_bits(rebiased);
    // For a subnormal, rebiasing added an implicit leading 1 and left the exponent one too low.
    const auto finite = select(normal < 0x1p-14f, normal * 2.0f - 0x1p-14f, normal);
    const auto magnitude =
        select(normal < 0x1p16f, finite, from_bits(rebiased + kExponentBiasDifference));
    return from_bits(to_bits(magnitude) | ((bits & 0x8000u) << 16));
  }

  template <class Value>
  OCC_INLINE static auto narrow(Value x) {
    using Bits = decltype(to_bits(x));
    const Value magnitude = absolute(x);
    const Bits bits = to_bits(magnitude);
    const Bits normal = (bits - kExponentBiasDifference + 0xfffu + ((bits >> 13) & 1u)) >> 13;
    // In [0.5, 1), float32 has the spacing of float16 subnormals, so adding 0.5 performs the
    // rounding.
    const Bits subnormal = to_bits(magnitude + 0.5f) - to_bits(0.5f);
    const Bits finite = select(magnitude < 0x1p-14f, subnormal, normal);
    const Bits non_finite = select(x != x, Bits(0x7e00u), Bits(0x7c00u));
    return select(magnitude < 0x1p16f, finite, non_finite) | ((to_bits(x) >> 16) & 0x8000u);
  }
};

// Call `callback` with the storage format of `dtype`, for compute type `T`.
template <class T, class Callback>
OCC_INLINE void dispatch_format(DType dtype, Callback callback) {
  if constexpr (sizeof(T) == 4) {
    if (dtype == DType::kBFloat16) return callback(BFloat16{});
    if (dtype == DType::kFloat16) return callback(Float16{});
  }
  callback(NativeFormat<T>{});
}

template <class Format>
OCC_INLINE auto widen_scalar(typename Format::Storage stored) {
  if constexpr (Format::kIs16Bit) {
    return Format::widen(uint32_t{stored});
  } else {
    return stored;
  }
}

template <class Format, class T>
OCC_INLINE typename Format::Storage narrow_scalar(T x) {
  if constexpr (Format::kIs16Bit) {
    return uint16_t(Format::narrow(x));
  } else {
    return x;
  }
}

template <class T>
OCC_INLINE T read_element(const View& view, int64_t offset) {
  T x;
  dispatch_format<T>(view.dtype, [&]<class Format>(Format) OCC_LAMBDA {
    x = widen_scalar<Format>(static_cast<const typename Format::Storage*>(view.data)[offset]);
  });
  return x;
}

template <class T>
OCC_INLINE void write_element(const View& view, int64_t offset, T x) {
  dispatch_format<T>(view.dtype, [&]<class Format>(Format) OCC_LAMBDA {
    static_cast<typename Format::Storage*>(view.data)[offset] = narrow_scalar<Format>(x);
  });
}

}  // namespace occ
