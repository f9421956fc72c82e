// 16-byte loads and stores, and cache hints. The hints are no-ops in emulation.
#pragma once

#include "rows/formats.h"

namespace occ {

// Unit of one vectorized load or store. Zero-initialize a Chunk that is loaded conditionally;
// otherwise the compiler reserves its registers for the whole kernel.
template <class Storage>
struct alignas(16) Chunk {
  static constexpr int kSize = 16 / sizeof(Storage);
  Storage values[kSize];
};

template <class Storage>
OCC_INLINE int get_misalignment(const Storage* pointer) {
  return int(reinterpret_cast<uintptr_t>(pointer) % 16 / sizeof(Storage));
}

template <class To, class From>
OCC_INLINE To bit_cast(const From& source) {
  static_assert(sizeof(To) == sizeof(From));
  To destination;
  memcpy(&destination, &source, sizeof destination);
  return destination;
}

// Convert `chunk` to the compute type. 16-bit values are converted in pairs, which halves the
// instruction count.
template <class Format, class Storage, class T>
OCC_INLINE void unpack_chunk(const Chunk<Storage>& chunk, T* values) {
#pragma unroll
  for (int i = 0; i < Chunk<Storage>::kSize; ++i) {
    if constexpr (Format::kIs16Bit) {
      const uint32_t pair = bit_cast<Chunk<uint32_t>>(chunk).values[i / 2];
      values[i] = Format::widen(i % 2 ? pair >> 16 : pair & 0xffff);
    } else {
      values[i] = chunk.values[i];
    }
  }
}

template <class Format>
OCC_INLINE uint32_t narrow_pair(float low, float high) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Format, BFloat16>) {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  } else {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  }
#else
  return Format::narrow(low) | Format::narrow(high) << 16;
#endif
}

template <class Format, class T>
OCC_INLINE auto pack_chunk(const T* values) {
  using Word = std::conditional_t<Format::kIs16Bit, uint32_t, T>;
  Chunk<Word> chunk;
#pragma unroll
  for (int i = 0; i < Chunk<Word>::kSize; ++i) {
    if constexpr (Format::kIs16Bit) {
      chunk.values[i] = narrow_pair<Format>(values[2 * i], values[2 * i + 1]);
    } else {
      chunk.values[i] = values[i];
    }
  }
  return bit_cast<Chunk<typename Format::Storage>>(chunk);
}

// `load_streaming` and `store_streaming` use the evict-first cache policy, which preserves rows
// that will be reread.
template <class Storage>
OCC_INLINE Chunk<Storage> load_streaming(const Chunk<Storage>* source) {
#ifdef __CUDA_ARCH__
  return bit_cast<Chunk<Storage>>(__ldcs(reinterpret_cast<const uint4*>(source)));
#else
  return *source;
#endif
}

template <class Storage>
OCC_INLINE void store_streaming(Chunk<Storage>* destination, const Chunk<Storage>& chunk) {
#ifdef __CUDA_ARCH__
  __stcs(reinterpret_cast<uint4*>(destination), bit_cast<uint4>(chunk));
#else
  *destination = chunk;
#endif
}

OCC_INLINE void prefetch([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

}  // namespace occ
