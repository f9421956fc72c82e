// Strategy for short, contiguous one-hot rows with default options. A tile is staged in shared
// memory in its storage dtype. Each thread then holds its elements of a row, and later their
// exponentials, in registers.
#pragma once

#include "cuda/group_rows.h"

namespace occ {

template <class Format>
struct RegisterReader {
  using Storage = typename Format::Storage;
  using Scalar = float;
  static constexpr bool kReadsGlobalMemory = false;

  ThreadGroup group;
  int output_count;
  Storage* storage;  // holds the outputs, then their gradient

  OCC_INLINE float operator[](int j) const { return widen_scalar<Format>(storage[j]); }
};

template <class Format>
struct RegisterRow : GroupRow<RegisterReader<Format>> {
  using Base = GroupRow<RegisterReader<Format>>;
  using Base::reader;
  using typename Base::Entry;
  static constexpr bool kSupportsCodebook = false, kIsOnline = false;

  float values[kValuesPerThread];

  OCC_INLINE explicit RegisterRow(const Base& base) : Base(base) { read_outputs(); }

  OCC_INLINE void read_outputs() {
    for_each_slot([&](int slot, int j) {
      // Clamp the index instead of branching, so that the address is computed once.
      const float z = reader[minimum(j, reader.output_count - 1)];
      values[slot] = j < reader.output_count ? z : -INFINITY;
    });
  }

  // Unrolled so that `values` stays in registers. The loop exit is warp-uniform.
  template <class Visitor>
  OCC_INLINE void for_each_slot(Visitor visit) const {
    const int lane = prevent_hoisting(reader.group.lane),
              size = prevent_hoisting(reader.group.size);
#pragma unroll
    for (int slot = 0; slot < kValuesPerThread; ++slot) {
      if (slot % 4 == 0 && slot * size >= reader.output_count) break;
      visit(slot, lane + slot * size);
    }
  }

  template <class Visitor, class Flush>
  OCC_INLINE void for_each_output(Visitor visit, Flush flush) const {
    for_each_slot([&](int slot, int j) { visit(Entry{values[slot], j, slot}); });
    flush();
  }

  template <class Gradient, class Flush>
  OCC_INLINE void map_outputs(Gradient gradient, Flush flush) {
    if (this->problem.totals) read_outputs();  // the softmax for `totals` overwrote `values`
    map_values(gradient, flush);
  }

  template <class Gradient, class Flush>
  OCC_INLINE void map_values(Gradient gradient, Flush flush) const {
    reader.group.sync();  // wait for reads of the target's score
    for_each_output(
        [&](Entry element) {
          const auto result = narrow_scalar<Format>(gradient(element));
          if (is_in_bounds(element)) reader.storage[element.index] = result;
        },
        flush);
  }

  OCC_INLINE bool is_in_bounds(const Entry& element) const {
    return element.index < reader.output_count;
  }
  OCC_INLINE void compute_scores(Decoder) {}
  OCC_INLINE float get_score(int class_index) const { return reader[class_index]; }
  OCC_INLINE void cache_exp(const Entry& element, float exponential) {
    values[element.slot] = exponential;
  }

  template <class Visitor, class Flush>
  OCC_INLINE void for_each_score(Visitor visit, Flush flush) const {
    for_each_output(visit, flush);
  }

  template <class Visitor, class Flush>
  OCC_INLINE void for_each_exp(float, Visitor visit, Flush flush) const {
    for_each_output(visit, flush);
  }

  template <class Gradient>
  OCC_INLINE void backpropagate(float, Gradient gradient) const {
    map_values(gradient, NoOp{});
  }
};

template <class Format>
class RegisterBatch {
  using Storage = typename Format::Storage;
  static constexpr int kChunkSize = Chunk<Storage>::kSize,
                       kChunksPerThread = kValuesPerThread / kChunkSize;

 public:
  using Scalar = float;
  static constexpr bool kHasDefaultOptions = true;
  static constexpr int kMaxThreadCount = kThreadsPerBlock,
                       kRegisterLimit = kSpecializedRegisterLimit;

  OCC_INLINE RegisterBatch(const Problem& problem, const LaunchPlan& plan, Workspace*)
      : problem_(problem),
        plan_(plan),
        tile_(reinterpret_cast<Storage*>(get_shared_memory() + kReduceScratchBytes)) {}

  // Issue all of a thread's loads before the first use.
  OCC_INLINE void load_tile(int64_t first_row, int row_count) const {
    const Storage* start =
        static_cast<Storage*>(problem_.input.data) + first_row * problem_.output_count;
    Chunk<Storage> loaded_chunks[kChunksPerThread] = {};
    for_each_chunk(row_count, [&](int i, int index) {
      loaded_chunks[i] = reinterpret_cast<const Chunk<Storage>*>(start)[index];
    });
    __syncthreads();  // wait for all reads of the previous tile
    for_each_chunk(row_count, [&](int i, int index) { get_chunk(index) = loaded_chunks[i]; });
    for_each_remainder(row_count, [&](int index) { tile_[index] = start[index]; });
    __syncthreads();
  }

  // A group beyond the last row processes stale buffer contents, and its result is discarded.
  OCC_INLINE auto make_row(int64_t, bool, int target, int64_t) const {
    Storage* buffer = tile_ + plan_.get_row_in_block(threadIdx.x) * int(plan_.pitch);
    return RegisterRow<Format>(
        {problem_, {ThreadGroup(plan_.group_size), problem_.output_count, buffer}, target, 0});
  }

  OCC_INLINE void store_tile(int64_t first_row, int row_count) const {
    if (!problem_.gradient) return;
    Storage* start =
        static_cast<Storage*>(problem_.gradient.data) + first_row * problem_.output_count;
    __syncthreads();  // wait for all gradient writes
    for_each_chunk(row_count, [&](int, int index) {
      reinterpret_cast<Chunk<Storage>*>(start)[index] = get_chunk(index);
    });
    for_each_remainder(row_count, [&](int index) { start[index] = tile_[index]; });
  }

 private:
  OCC_INLINE Chunk<Storage>& get_chunk(int index) const {
    return reinterpret_cast<Chunk<Storage>*>(
        tile_)[index + (index * plan_.padding_multiplier >> kPaddingShift)];
  }

  template <class Visitor>
  OCC_INLINE void for_each_chunk(int row_count, Visitor visit) const {
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i) {
      const int index = prevent_hoisting(threadIdx.x) + i * kThreadsPerBlock;
      if ((index + 1) * kChunkSize <= row_count * problem_.output_count) visit(i, index);
    }
  }

  // Visit the elements after the last full chunk. Only unpadded rows can have any.
  template <class Visitor>
  OCC_INLINE void for_each_remainder(int row_count, Visitor visit) const {
    const int element_count = row_count * problem_.output_count,
              index = (element_count & -kChunkSize) + threadIdx.x;
    if (index < element_count) visit(index);
  }

  const Problem& problem_;
  const LaunchPlan& plan_;
  Storage* tile_;
};

}  // namespace occ
