// Row access strategies of a thread block. `load_tile` and `store_tile` run before and after each
// tile of rows, and `make_row` returns the calling group's Row. `kRegisterLimit` is high enough to
// avoid register spills.
#pragma once

#include "cuda/group_rows.h"

namespace occ {

// Copy rows between a tensor and their buffers with coalesced accesses, 16 bytes at a time if the
// rows are contiguous.
template <bool kIsStore, class T>
OCC_INLINE void copy_tile(const View& view, int64_t first_row, int row_count, int column_count,
                          T* buffers, int pitch) {
  dispatch_format<T>(view.dtype, [&]<class Format>(Format) {
    using Storage = typename Format::Storage;
    constexpr int kChunkSize = Chunk<Storage>::kSize, kChunksInFlight = kIsStore ? 1 : 2;
    const auto copy_element = [&](Storage& stored, int row, int column) {
      if constexpr (kIsStore) {
        stored = narrow_scalar<Format>(buffers[row * pitch + column]);
      } else {
        buffers[row * pitch + column] = widen_scalar<Format>(stored);
      }
    };
    Storage* start = view.get_row_pointer<Storage>(first_row);
    const bool is_contiguous = view.column_stride == 1 && view.row_stride == column_count &&
                               view.has_uniform_stride(first_row, row_count) &&
                               get_misalignment(start) == 0;
    const int chunk_count = is_contiguous ? row_count * column_count / kChunkSize : 0;
    auto* global_chunks = reinterpret_cast<Chunk<Storage>*>(start);
    for (int first_chunk = threadIdx.x; first_chunk < chunk_count;
         first_chunk += kChunksInFlight * blockDim.x) {
      Chunk<Storage> chunk_registers[kChunksInFlight] = {};
#pragma unroll
      for (int k = 0; k < kChunksInFlight; ++k) {
        const int index = first_chunk + k * blockDim.x;
        if (!kIsStore && index < chunk_count) chunk_registers[k] = global_chunks[index];
      }
#pragma unroll
      for (int k = 0; k < kChunksInFlight; ++k) {
        const int index = first_chunk + k * blockDim.x;
        if (index >= chunk_count) break;
        int row = index * kChunkSize / column_count, column = index * kChunkSize % column_count;
#pragma unroll
        for (int i = 0; i < kChunkSize; ++i) {
          copy_element(chunk_registers[k].values[i], row, column);
          if (++column == column_count) column = 0, ++row;
        }
        if constexpr (kIsStore) global_chunks[index] = chunk_registers[k];
      }
    }
    const bool is_column_major = !is_contiguous && view.row_stride < view.column_stride;
    for (int index = chunk_count * kChunkSize + threadIdx.x; index < row_count * column_count;
         index += blockDim.x) {
      const int row = is_column_major ? index % row_count : index / column_count;
      const int column = is_column_major ? index / row_count : index % column_count;
      copy_element(view.get_row_pointer<Storage>(first_row + row)[column * view.column_stride], row,
                   column);
    }
  });
}

template <class T, Strategy kStrategy, bool kDefaultOptions = false>
class StagedBatch {
  static constexpr bool kIsSmallCode = kStrategy == Strategy::kSmallCode;
  static constexpr bool kIsCoded = kIsSmallCode || kStrategy == Strategy::kCoded,
                        kIsTrellis = kStrategy == Strategy::kTrellis;

 public:
  using Scalar = T;
  static constexpr bool kHasDefaultOptions = kDefaultOptions;
  static constexpr int kMaxThreadCount = kThreadsPerBlock,
                       kRegisterLimit = kDefaultOptions          ? kSpecializedCodeRegisterLimit
                                        : kIsSmallCode           ? kGeneralRegisterLimit
                                        : kIsCoded || kIsTrellis ? kLargeCodeRegisterLimit
                                                                 : kStagedRegisterLimit;

  OCC_INLINE StagedBatch(const Problem& problem, const LaunchPlan& plan, Workspace* workspace)
      : problem_(problem),
        plan_(plan),
        layout_(problem),
        packed_codebook_(problem.packed_codebook) {
    char* shared = get_shared_memory() + kReduceScratchBytes;
    buffers_ = reinterpret_cast<T*>(shared + plan.codebook_bytes);
    // For a small code, the compiler can prove that the pointers address shared memory, and emits
    // faster loads.
    if (kIsCoded && !kIsSmallCode && plan.spilled_bytes) {
      buffers_ = static_cast<T*>(workspace->get_spill_buffer(plan)) + blockIdx.x * plan.pitch;
    }
    if constexpr (kIsTrellis) {
      const int64_t block_offset =
          int64_t{blockIdx.x} * problem.get_trellis_scratch_size() * kTrellisThreadCount;
      trellis_scratch_ =
          static_cast<T*>(workspace->get_spill_buffer(plan)) + block_offset + threadIdx.x;
    }
    if (kIsSmallCode || (kIsCoded && plan.codebook_bytes)) {
      uint32_t* shared_codebook = reinterpret_cast<uint32_t*>(shared);
      for (int i = threadIdx.x; i < problem.class_count * problem.get_word_count();
           i += blockDim.x) {
        shared_codebook[i] = problem.packed_codebook[i];
      }
      packed_codebook_ = shared_codebook;
    }
  }

  OCC_INLINE void load_tile(int64_t first_row, int row_count) const {
    __syncthreads();  // wait for all reads of the previous tile
    copy_tile<false>(problem_.input, first_row, row_count, problem_.output_count, buffers_,
                     int(plan_.pitch));
    __syncthreads();  // make the tile and the codebook visible to all threads
  }

  // A group beyond the last row processes stale buffer contents, and its result is discarded.
  OCC_INLINE auto make_row(int64_t, bool is_active, int target, int64_t soft_offset) const {
    T* buffer = buffers_ + plan_.get_row_in_block(threadIdx.x) * int(plan_.pitch);
    if (kIsTrellis && !is_active) buffer[0] = NAN;  // a stale infinity would trigger `scan_classes`
    const StagedReader<T> reader{ThreadGroup(plan_.group_size), problem_.output_count, buffer,
                                 buffer + layout_.gradient};
    if constexpr (kIsCoded) {
      T* tables = layout_.class_values > layout_.tables ? buffer + layout_.tables : nullptr;
      return CodedRow<T, kIsSmallCode, kHasDefaultOptions ? kMaxSpecializedOutputCount : 32>{
          {problem_, reader, target, soft_offset},
          packed_codebook_,
          tables,
          buffer + layout_.class_values};
    } else if constexpr (kIsTrellis) {
      const int label = maximum(target, 0);
      uint32_t codeword;
      problem_.compute_codewords<1>(&label, &codeword);
      return TrellisRow<T>{{problem_, reader, target, soft_offset}, trellis_scratch_, codeword};
    } else {
      return OneHotRow<StagedReader<T>>{{problem_, reader, target, soft_offset}};
    }
  }

  OCC_INLINE void store_tile(int64_t first_row, int row_count) const {
    if (!problem_.gradient) return;
    __syncthreads();  // wait for all gradient writes
    copy_tile<true>(problem_.gradient, first_row, row_count, problem_.output_count,
                    buffers_ + layout_.gradient, int(plan_.pitch));
  }

 private:
  const Problem& problem_;
  const LaunchPlan& plan_;
  RowBufferLayout layout_;
  const uint32_t* packed_codebook_;
  T *buffers_, *trellis_scratch_ = nullptr;
};

template <class Format, bool kDefaultOptions = false>
class StreamedBatch {
 public:
  using Reader = StreamedReader<Format>;
  using Scalar = typename Reader::Scalar;
  static constexpr bool kHasDefaultOptions = kDefaultOptions;
  static constexpr int kMaxThreadCount =
                           kHasDefaultOptions ? kMaxThreadsPerBlock : kMaxThreadsPerBlock / 2,
                       kRegisterLimit =
                           kHasDefaultOptions ? kSpecializedRegisterLimit : kGeneralRegisterLimit;

  OCC_INLINE StreamedBatch(const Problem& problem, const LaunchPlan& plan, Workspace*)
      : problem_(problem), group_(plan.group_size) {}

  OCC_INLINE void load_tile(int64_t, int) const {}
  OCC_INLINE void store_tile(int64_t, int) const {}

  // A group beyond the last row gets a row of length 0.
  OCC_INLINE auto make_row(int64_t row, bool is_active, int target, int64_t soft_offset) const {
    using Storage = typename Format::Storage;
    const View &input = problem_.input, &gradient = problem_.gradient;
    const Reader reader{group_,
                        is_active ? problem_.output_count : 0,
                        input.get_row_pointer<Storage>(row),
                        input.column_stride,
                        gradient ? gradient.get_row_pointer<Storage>(row) : nullptr,
                        gradient.column_stride};
    return OneHotRow<Reader>{{problem_, reader, target, soft_offset}};
  }

 private:
  const Problem& problem_;
  ThreadGroup group_;
};

}  // namespace occ
