// Register-tiled matrix multiplication for the fused output layer.
#pragma once

#include "cpu/vec.h"

namespace occ {
namespace {

using FloatVec = Vec<float>;
constexpr int kLaneCount = FloatVec::kLaneCount;
// The accumulator tile uses 6 x 4 of the 32 AVX-512 registers, or 6 x 2 of 16 registers otherwise.
constexpr int kTileHeight = 6, kTileVectorCount = kRegistersPerVec == 1 ? 4 : 1;

// Prefetch state for an operand of the next matmul. Each inner-loop iteration of the current matmul
// advances `address` by `increment` bytes, at most one cache line.
struct PrefetchCursor {
  uintptr_t address = 0, increment = 0;

  PrefetchCursor() = default;
  OCC_INLINE PrefetchCursor(const void* start, int64_t byte_count, int64_t step_count)
      : address(reinterpret_cast<uintptr_t>(start)),
        increment(minimum<int64_t>(byte_count / step_count + 1, 64)) {}
};

// Left operand of a matmul. Element (i, k) is `data[i * row_stride + k * column_stride]`.
struct StridedMatrix {
  const float* data;
  int64_t row_stride, column_stride;
};

template <int kVectorCount, class Epilogue>
OCC_INLINE void multiply_tiles(StridedMatrix lhs, int height, const FloatVec* rhs,
                               int64_t rhs_stride, int depth, PrefetchCursor& prefetch_cursor,
                               Epilogue epilogue) {
  for (int first_row = 0; first_row < height; first_row += kTileHeight) {
    const float* lhs_rows[kTileHeight];
    FloatVec accumulators[kTileHeight][kVectorCount];
#pragma GCC unroll 6
    for (int i = 0; i < kTileHeight; ++i) {
      // Rows beyond `height` repeat the last row.
      lhs_rows[i] = lhs.data + minimum(first_row + i, height - 1) * lhs.row_stride;
#pragma GCC unroll 4
      for (int j = 0; j < kVectorCount; ++j) accumulators[i][j] = 0;
    }
    const FloatVec* rhs_row = rhs;
    uintptr_t prefetch_address = prefetch_cursor.address;
    const uintptr_t increment = prefetch_cursor.increment;
#pragma GCC unroll 2
    for (int64_t lhs_offset = 0; lhs_offset != depth * lhs.column_stride;
         lhs_offset += lhs.column_stride, rhs_row += rhs_stride) {
      __builtin_prefetch(reinterpret_cast<const void*>(prefetch_address += increment), 0, 2);
      FloatVec rhs_values[kVectorCount];
#pragma GCC unroll 4
      for (int j = 0; j < kVectorCount; ++j) rhs_values[j] = rhs_row[j];
#pragma GCC unroll 6
      for (int i = 0; i < kTileHeight; ++i) {
        const FloatVec lhs_value = lhs_rows[i][lhs_offset];
#pragma GCC unroll 4
        for (int j = 0; j < kVectorCount; ++j) accumulators[i][j] += lhs_value * rhs_values[j];
      }
    }
    prefetch_cursor.address = prefetch_address;
#pragma GCC unroll 6
    for (int i = 0; i < kTileHeight; ++i) {
      if (first_row + i >= height) break;
#pragma GCC unroll 4
      for (int j = 0; j < kVectorCount; ++j) epilogue(first_row + i, j, accumulators[i][j]);
    }
  }
}

// Call `epilogue(i, j, sum)` for each i < `height` and j < `vector_count`, where `sum` is the sum
// over k < `depth` of `lhs(i, k) * rhs[k * rhs_stride + j]`.
template <int kVectorCount = kTileVectorCount, class Epilogue>
__attribute__((noinline)) void multiply_matrices(StridedMatrix lhs, int height, const FloatVec* rhs,
                                                 int64_t rhs_stride, int vector_count, int depth,
                                                 PrefetchCursor& prefetch_cursor,
                                                 Epilogue epilogue) {
  if constexpr (kVectorCount > 1) {
    if (vector_count < kVectorCount) {
      return multiply_matrices<kVectorCount - 1>(lhs, height, rhs, rhs_stride, vector_count, depth,
                                                 prefetch_cursor, epilogue);
    }
  }
  multiply_tiles<kVectorCount>(lhs, height, rhs, rhs_stride, depth, prefetch_cursor, epilogue);
}

OCC_INLINE int64_t ceil_div(int64_t dividend, int64_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

// Return the number of inner-loop iterations of `multiply_matrices` over `vector_count` vectors.
OCC_INLINE int64_t count_matmul_steps(int height, int vector_count, int depth) {
  return ceil_div(height, kTileHeight) * ceil_div(vector_count, kTileVectorCount) * depth;
}

}  // namespace
}  // namespace occ
