// Readers that iterate over a row's outputs with a thread group, from a staged copy or from global
// memory. `for_each_value<kWritesGradient>(visit, flush)` calls `visit(output_index, value)`, and
// stores its result as the gradient if `kWritesGradient` is true.
#pragma once

#include "cuda/memory.h"
#include "cuda/thread_group.h"

namespace occ {

template <class T>
struct StagedReader {
  using Scalar = T;
  static constexpr bool kReadsGlobalMemory = false;

  ThreadGroup group;
  int output_count;
  const T* outputs;
  T* gradient;  // may alias `outputs`

  OCC_INLINE T operator[](int j) const { return outputs[j]; }

  template <bool kWritesGradient, class Visitor, class Flush>
  OCC_INLINE void for_each_value(Visitor visit, Flush flush) const {
    if constexpr (kWritesGradient) {
      group.sync();  // wait for reads of the values that will be overwritten
      group.for_each_strided(
          output_count, [&](int j) { gradient[j] = visit(j, outputs[j]); }, flush);
    } else {
      group.for_each_strided(output_count, [&](int j) { visit(j, outputs[j]); }, flush);
    }
  }
};

template <class Format>
struct StreamedReader {
  using Storage = typename Format::Storage;
  using Scalar = std::conditional_t<Format::kIs16Bit, float, Storage>;
  static constexpr bool kReadsGlobalMemory = true;
  static constexpr int kChunkSize = Chunk<Storage>::kSize, kChunksInFlight = 4;

  ThreadGroup group;
  int output_count;
  const Storage* outputs;
  int64_t stride;
  Storage* gradient;  // null if no gradient is requested
  int64_t gradient_stride;

  OCC_INLINE Scalar operator[](int j) const {
    return j < output_count ? widen_scalar<Format>(outputs[j * stride]) : 0;
  }

  // Process single elements up to the first aligned address, then 16-byte chunks, then the
  // remaining elements.
  template <bool kWritesGradient, class Visitor, class Flush, class MaxUpdater = NoOp>
  OCC_INLINE void for_each_value(Visitor visit, Flush flush, MaxUpdater update_max = {}) const {
    if constexpr (kWritesGradient) group.sync();  // `gradient` may alias `outputs`
    const bool writes_gradient = kWritesGradient && gradient;
    const bool is_vectorizable =
        stride == 1 &&
        (!writes_gradient ||
         (gradient_stride == 1 && get_misalignment(gradient) == get_misalignment(outputs)));
    const int head_count =
        is_vectorizable
            ? minimum((kChunkSize - get_misalignment(outputs)) % kChunkSize, output_count)
            : output_count;
    const int chunk_count = (output_count - head_count) / kChunkSize,
              tail_start = head_count + chunk_count * kChunkSize;
#pragma unroll 1
    for (int segment = 0; segment < 2; ++segment) {
      const int first_row = segment == 0 ? 0 : tail_start,
                scalar_count = segment == 0 ? head_count : output_count - tail_start;
      const auto visit_scalar = [&](int i) {
        const int j = first_row + i;
        const Scalar value = widen_scalar<Format>(outputs[j * stride]);
        update_max(value);
        if constexpr (kWritesGradient) {
          const Storage result = narrow_scalar<Format>(visit(j, value));
          if (writes_gradient) gradient[j * gradient_stride] = result;
        } else {
          visit(j, value);
        }
      };
      if (scalar_count) group.for_each_strided(scalar_count, visit_scalar, flush);
      if (segment == 0) {
        for_each_chunk<kWritesGradient>(head_count, chunk_count, visit, flush, update_max);
      }
    }
  }

 private:
  // The gradient is written in reverse order, because the end of the row is most likely to be
  // cached.
  template <bool kWritesGradient, class Visitor, class Flush, class MaxUpdater>
  OCC_INLINE void for_each_chunk(int head_count, int chunk_count, Visitor visit, Flush flush,
                                 MaxUpdater update_max) const {
    const auto* source = reinterpret_cast<const Chunk<Storage>*>(outputs + head_count);
    const int chunk_stride = kChunksInFlight * group.size;
    int visited_count = 0;
#pragma unroll 1
    for (int first_chunk =
             group.lane + (kWritesGradient ? (chunk_count - 1 - group.lane) & -chunk_stride : 0);
         unsigned(first_chunk) < unsigned(chunk_count);
         first_chunk += kWritesGradient ? -chunk_stride : chunk_stride) {
      Chunk<Storage> loaded_chunks[kChunksInFlight] = {};
#pragma unroll
      for (int load_index = 0; load_index < kChunksInFlight; ++load_index) {
        const int chunk = first_chunk + load_index * group.size;
        if (load_index == 0 || chunk < chunk_count) {
          loaded_chunks[load_index] =
              kWritesGradient ? load_streaming(source + chunk) : source[chunk];
        }
      }
#pragma unroll
      for (int load_index = 0; load_index < kChunksInFlight; ++load_index) {
        const int chunk = first_chunk + load_index * group.size;
        if (load_index > 0 && chunk >= chunk_count) break;
        Scalar values[kChunkSize];
        unpack_chunk<Format>(loaded_chunks[load_index], values);
        Scalar chunk_max = values[0];
#pragma unroll
        for (int i = 1; i < kChunkSize; ++i) chunk_max = fmax(chunk_max, values[i]);
        update_max(chunk_max);
#pragma unroll
        for (int i = 0; i < kChunkSize; ++i) {
          if constexpr (kWritesGradient) {
            values[i] = visit(head_count + chunk * kChunkSize + i, values[i]);
          } else {
            visit(head_count + chunk * kChunkSize + i, values[i]);
          }
        }
        if (kWritesGradient && gradient) {
          store_streaming(reinterpret_cast<Chunk<Storage>*>(gradient + head_count) + chunk,
                          pack_chunk<Format>(values));
        }
      }
      if ((visited_count += kChunksInFlight * kChunkSize) % kFlushInterval == 0) flush();
    }
    flush();
  }
};

}  // namespace occ
