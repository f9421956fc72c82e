// Transfers between tensors of any dtype and strides, and buffers of SIMD vectors.
#pragma once

#include "cpu/vec.h"
#include "rows/formats.h"

namespace occ {
namespace {

template <class Format, class T>
OCC_INLINE Vec<T> load_vector(const typename Format::Storage* source) {
  if constexpr (Format::kIs16Bit) {
    return Format::widen(Vec<uint32_t>::load(source));
  } else {
    return Vec<T>::load(source);
  }
}

template <class Format, class T>
OCC_INLINE void store_vector(const Vec<T>& vector, typename Format::Storage* destination) {
  if constexpr (Format::kIs16Bit) {
    Format::narrow(vector).store(destination);
  } else {
    vector.store(destination);
  }
}

// Return a vector whose lane i is `source[get_offset(i)]`.
template <class Format, class T, class Offset>
OCC_INLINE Vec<T> gather(const typename Format::Storage* source, Offset get_offset) {
  const auto load_lane = [&](int i) OCC_LAMBDA { return source[get_offset(i)]; };
  if constexpr (Format::kIs16Bit) {
    return Format::widen(Vec<uint32_t>::from_lanes(load_lane));
  } else {
    return Vec<T>::from_lanes(load_lane);
  }
}

template <class Format, class T, class Offset>
OCC_INLINE void scatter(const Vec<T>& vector, int lane_count, typename Format::Storage* destination,
                        Offset get_offset) {
  typename Format::Storage stored[Vec<T>::kLaneCount];
  store_vector<Format>(vector, stored);
  for (int i = 0; i < lane_count; ++i) destination[get_offset(i)] = stored[i];
}

// A quad is 16 bytes of one row: four 32-bit or eight 16-bit columns. Transposing within each
// 16-byte segment of four registers converts quads to columns, and is cheap on every instruction
// set.
using Quads = Vec<float>::Vector;
constexpr int kQuadsPerRegister = kVectorBytes / 16;

template <int kWidth, int kHalf>
constexpr int get_interleaved_lane(int lane) {
  const int quad = lane / 4 * 4, unit = lane % 4 / kWidth;
  return unit % 2 * 4 * kQuadsPerRegister + quad + 2 * kHalf + unit / 2 * kWidth + lane % kWidth;
}

OCC_INLINE void transpose(Quads (&registers)[4]) {
  const Quads a = shuffle<get_interleaved_lane<1, 0>>(registers[0], registers[1]),
              b = shuffle<get_interleaved_lane<1, 1>>(registers[0], registers[1]);
  const Quads c = shuffle<get_interleaved_lane<1, 0>>(registers[2], registers[3]),
              d = shuffle<get_interleaved_lane<1, 1>>(registers[2], registers[3]);
  registers[0] = shuffle<get_interleaved_lane<2, 0>>(a, c);
  registers[1] = shuffle<get_interleaved_lane<2, 1>>(a, c);
  registers[2] = shuffle<get_interleaved_lane<2, 0>>(b, d);
  registers[3] = shuffle<get_interleaved_lane<2, 1>>(b, d);
}

template <class Storage>
OCC_INLINE Quads load_quads(const Storage* source, int64_t stride) {
#if defined(__AVX2__) && (OCC_VECTOR_BYTES == 32 || defined(__AVX512F__))
  const auto load_pair = [&](int quad) OCC_LAMBDA {
    return _mm256_loadu2_m128(reinterpret_cast<const float*>(source + (quad + 1) * stride),
                              reinterpret_cast<const float*>(source + quad * stride));
  };
#if OCC_VECTOR_BYTES == 64
  return _mm512_insertf32x8(_mm512_castps256_ps512(load_pair(0)), load_pair(2), 1);
#else
  return load_pair(0);
#endif
#else
  Quads quads;
  for (int quad = 0; quad < kQuadsPerRegister; ++quad) {
    memcpy(reinterpret_cast<char*>(&quads) + 16 * quad, source + quad * stride, 16);
  }
  return quads;
#endif
}

template <class Storage>
OCC_INLINE void store_quads(Quads quads, Storage* destination, int64_t stride) {
#if defined(__AVX2__) && OCC_VECTOR_BYTES == 32
  _mm256_storeu2_m128(reinterpret_cast<float*>(destination + stride),
                      reinterpret_cast<float*>(destination), quads);
#else
  for (int quad = 0; quad < kQuadsPerRegister; ++quad) {
    memcpy(destination + quad * stride, reinterpret_cast<const char*>(&quads) + 16 * quad, 16);
  }
#endif
}

template <class Format>
OCC_INLINE void load_quad_columns(const typename Format::Storage* source, int64_t row_stride,
                                  Vec<float>* columns) {
  Quads registers[kRegistersPerVec][4];
  for (int register_index = 0; register_index < kRegistersPerVec; ++register_index) {
    for (int i = 0; i < 4; ++i) {
      registers[register_index][i] = load_quads(
          source + (register_index * 4 * kQuadsPerRegister + i) * row_stride, 4 * row_stride);
    }
    transpose(registers[register_index]);
  }
  for (int i = 0; i < 4; ++i) {
    const auto bits = Vec<uint32_t>::from_registers(
        [&](int register_index) OCC_LAMBDA { return registers[register_index][i]; });
    if constexpr (Format::kIs16Bit) {
      columns[2 * i] = Format::widen(bits);
      columns[2 * i + 1] = Format::widen(bits >> 16);
    } else {
      columns[i] = from_bits(bits);
    }
  }
}

template <class Format>
OCC_INLINE void store_quad_columns(const Vec<float>* columns, typename Format::Storage* destination,
                                   int64_t row_stride) {
  Quads registers[kRegistersPerVec][4];
  for (int i = 0; i < 4; ++i) {
    Vec<float> column = columns[i];
    if constexpr (Format::kIs16Bit) {
      column = from_bits(Format::narrow(columns[2 * i]) | Format::narrow(columns[2 * i + 1]) << 16);
    }
    for (int register_index = 0; register_index < kRegistersPerVec; ++register_index) {
      registers[register_index][i] = column.registers[register_index];
    }
  }
  for (int register_index = 0; register_index < kRegistersPerVec; ++register_index) {
    transpose(registers[register_index]);
    for (int i = 0; i < 4; ++i) {
      store_quads(registers[register_index][i],
                  destination + (register_index * 4 * kQuadsPerRegister + i) * row_stride,
                  4 * row_stride);
    }
  }
}

// Call `visit` with the first column of each block. The last block overlaps the previous one, so
// that it stays within the row.
template <class Visitor>
OCC_INLINE void for_each_column_block(int column_count, int block_size, Visitor visit) {
  for (int j = 0; j < column_count; j += block_size) visit(minimum(j, column_count - block_size));
}

constexpr int kPrefetchDistance = 8;  // the stride is too large for hardware prefetching

// Load up to `kLaneCount` rows as one vector per column. Unused lanes repeat the last row.
template <class T>
void load_tile(const View& view, int64_t first_row, int row_count, int column_count, Vec<T>* tile) {
  constexpr int kLaneCount = Vec<T>::kLaneCount;
  const int64_t row_stride = view.row_stride, column_stride = view.column_stride;
  dispatch_format<T>(view.dtype, [&]<class Format>(Format) OCC_LAMBDA {
    using Storage = typename Format::Storage;
    if (row_count < kLaneCount || !view.has_uniform_stride(first_row, row_count)) {
      int64_t offsets[kLaneCount];
      for (int i = 0; i < kLaneCount; ++i) {
        offsets[i] = view.get_row_offset(first_row + minimum(i, row_count - 1));
      }
      for (int j = 0; j < column_count; ++j) {
        tile[j] = gather<Format, T>(static_cast<const Storage*>(view.data) + j * column_stride,
                                    [&](int i) OCC_LAMBDA { return offsets[i]; });
      }
      return;
    }
    const Storage* source = view.get_row_pointer<Storage>(first_row);
    if constexpr (sizeof(T) == 4) {
      if (constexpr int kBlockSize = 16 / sizeof(Storage);
          column_stride == 1 && column_count >= kBlockSize) {
        return for_each_column_block(column_count, kBlockSize, [&](int j) OCC_LAMBDA {
          load_quad_columns<Format>(source + j, row_stride, tile + j);
        });
      }
    }
    for (int j = 0; j < column_count; ++j, source += column_stride) {
      if (row_stride == 1) {
        __builtin_prefetch(source + kPrefetchDistance * column_stride);
        tile[j] = load_vector<Format, T>(source);
      } else {
        tile[j] = gather<Format, T>(source, [&](int i) OCC_LAMBDA { return i * row_stride; });
      }
    }
  });
}

template <class T>
void store_tile(const Vec<T>* tile, int column_count, const View& view, int64_t first_row,
                int row_count) {
  constexpr int kLaneCount = Vec<T>::kLaneCount;
  const int64_t row_stride = view.row_stride, column_stride = view.column_stride;
  dispatch_format<T>(view.dtype, [&]<class Format>(Format) OCC_LAMBDA {
    using Storage = typename Format::Storage;
    if (row_count < kLaneCount || !view.has_uniform_stride(first_row, row_count)) {
      int64_t offsets[kLaneCount];
      for (int i = 0; i < row_count; ++i) offsets[i] = view.get_row_offset(first_row + i);
      for (int j = 0; j < column_count; ++j) {
        scatter<Format>(tile[j], row_count, static_cast<Storage*>(view.data) + j * column_stride,
                        [&](int i) OCC_LAMBDA { return offsets[i]; });
      }
      return;
    }
    Storage* destination = view.get_row_pointer<Storage>(first_row);
    if constexpr (sizeof(T) == 4) {
      if (constexpr int kBlockSize = 16 / sizeof(Storage);
          column_stride == 1 && column_count >= kBlockSize) {
        return for_each_column_block(column_count, kBlockSize, [&](int j) OCC_LAMBDA {
          store_quad_columns<Format>(tile + j, destination + j, row_stride);
        });
      }
    }
    for (int j = 0; j < column_count; ++j, destination += column_stride) {
      if (row_stride == 1) {
        __builtin_prefetch(destination + kPrefetchDistance * column_stride);
        store_vector<Format>(tile[j], destination);
      } else {
        scatter<Format>(tile[j], kLaneCount, destination,
                        [&](int i) OCC_LAMBDA { return i * row_stride; });
      }
    }
  });
}

constexpr int kStagedColumnCount = 256;

// Return whether the row stride maps all rows of a tile to one or two cache sets.
OCC_INLINE bool has_cache_set_conflicts(const View& view, int column_count) {
  return column_count >= kStagedColumnCount && view.column_stride == 1 &&
         view.row_stride * get_element_size(view.dtype) % 2048 == 0;
}

// Store a tile through a staging buffer, `kStagedColumnCount` columns at a time, to avoid cache set
// conflicts.
template <class T>
void store_staged_tile(const Vec<T>* tile, int column_count, const View& view, int64_t first_row,
                       int row_count) {
  constexpr int kLaneCount = Vec<T>::kLaneCount, kPitch = kStagedColumnCount + 32;
  const int64_t element_size = get_element_size(view.dtype);
  alignas(kVectorBytes) char staging_buffer[kLaneCount * kPitch * sizeof(T)];
  for_each_column_block(column_count, kStagedColumnCount, [&](int j) OCC_LAMBDA {
    store_tile(tile + j, kStagedColumnCount, View{staging_buffer, view.dtype, 1, kPitch}, 0,
               kLaneCount);
    for (int i = 0; i < row_count; ++i) {
      char* destination =
          static_cast<char*>(view.data) + (view.get_row_offset(first_row + i) + j) * element_size;
      memcpy(destination, staging_buffer + i * kPitch * element_size,
             kStagedColumnCount * element_size);
    }
  });
}

// Load one row as consecutive vectors, and fill the unused lanes of the last vector with `padding`.
template <class T>
void load_row_vectors(const View& view, int64_t row, int column_count, T padding, Vec<T>* vectors) {
  constexpr int kLaneCount = Vec<T>::kLaneCount;
  const int64_t column_stride = view.column_stride;
  T* destination = reinterpret_cast<T*>(vectors);
  vectors[(column_count - 1) / kLaneCount] = padding;
  if (column_count < kLaneCount) {
    for (int j = 0; j < column_count; ++j) {
      destination[j] = read_element<T>(view, view.get_row_offset(row) + j * column_stride);
    }
    return;
  }
  dispatch_format<T>(view.dtype, [&]<class Format>(Format) OCC_LAMBDA {
    const auto* source = view.get_row_pointer<const typename Format::Storage>(row);
    for_each_column_block(column_count, kLaneCount, [&](int j) OCC_LAMBDA {
      const auto get_offset = [&](int i) OCC_LAMBDA { return (j + i) * column_stride; };
      (column_stride == 1 ? load_vector<Format, T>(source + j)
                          : gather<Format, T>(source, get_offset))
          .store(destination + j);
    });
  });
}

template <class T>
void store_row_vectors(const Vec<T>* vectors, int column_count, const View& view, int64_t row) {
  constexpr int kLaneCount = Vec<T>::kLaneCount;
  const int64_t column_stride = view.column_stride;
  if (column_count < kLaneCount) {
    for (int j = 0; j < column_count; ++j) {
      write_element(view, view.get_row_offset(row) + j * column_stride, vectors[0][j]);
    }
    return;
  }
  dispatch_format<T>(view.dtype, [&]<class Format>(Format) OCC_LAMBDA {
    auto* destination = view.get_row_pointer<typename Format::Storage>(row);
    for_each_column_block(column_count, kLaneCount, [&](int j) OCC_LAMBDA {
      const auto vector = Vec<T>::load(reinterpret_cast<const T*>(vectors) + j);
      if (column_stride == 1) return store_vector<Format>(vector, destination + j);
      scatter<Format>(vector, kLaneCount, destination,
                      [&](int i) OCC_LAMBDA { return (j + i) * column_stride; });
    });
  });
}

}  // namespace
}  // namespace occ
