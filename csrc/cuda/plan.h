// GPU launch planning: kernel strategy, threads per row and memory layout.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>

#include "problem.h"

namespace occ {

constexpr int kWarpSize = 32;
constexpr int kThreadsPerBlock = 128, kMaxThreadsPerBlock = 1024;
constexpr int kTrellisThreadCount = 64;  // small enough that a block's rows fit in shared memory

// Thresholds derived from hardware limits. None has been tuned on a GPU.
constexpr int kValuesPerThread = 16;             // maximum values per thread before the group grows
constexpr int kMinStreamedOutputCount = 256;     // shorter rows are staged in shared memory
constexpr int kMinBlockClassCount = 2048;        // minimum width for one block per staged row
constexpr int kStreamedBytesPerThread = 256;     // bytes per thread for a streamed row
constexpr int kMinStreamedBytesPerThread = 64;   // used below kSaturatingThreadCount
constexpr int kSaturatingThreadCount = 1 << 16;  // thread count that saturates a GPU
constexpr int kPrefetchBytes = 64;       // bytes of the next row that each thread prefetches
constexpr int kMinTableClassCount = 16;  // minimum class count for 16-entry lookup tables

// Shared memory available on every GPU without opt-in, minus the running sums.
constexpr int kSharedBytes = (48 << 10) - kThreadsPerBlock * kSumCount * sizeof(double);
constexpr int kReduceScratchBytes = kMaxThreadsPerBlock / kWarpSize * sizeof(double);
constexpr int kMaxSharedCodeBytes = 8 << 10;
constexpr int64_t kMaxSpilledBytes = 64 << 20;
constexpr int kMaxPrepareBlockCount = 512, kTargetsInFlight = 8;
constexpr int kPaddingShift = 20;
constexpr int kMaxSpecializedOutputCount = 16;

// Register limits per thread. A limit of 64 gives 50% occupancy.
constexpr int kRegistersPerMultiprocessor = 64 << 10;
constexpr int kSpecializedRegisterLimit = 64, kStagedRegisterLimit = 96,
              kGeneralRegisterLimit = 128;
constexpr int kSpecializedCodeRegisterLimit = 80, kLargeCodeRegisterLimit = 168;

enum class Strategy {
  kStaged,        // one-hot rows, one tile at a time in shared memory
  kRegisterTile,  // contiguous one-hot rows with default options, in registers
  kStreamed,      // long one-hot rows, read directly from global memory
  kSmallCode,     // codebook of up to 32 outputs, entirely in shared memory
  kCoded,         // any other codebook, with staged rows
  kTrellis,       // staged, one thread per row, scratch values in global memory
};

// Return whether `problem` has a 32-bit or 16-bit input, hard targets without smoothing, and the
// default decoder and totals. Kernels specialized for this case need far fewer registers.
inline bool has_default_options(const Problem& problem) {
  return problem.input.dtype != DType::kFloat64 && !problem.is_soft_or_smoothed() &&
         problem.decoder == Decoder::kLikelihood && problem.top_k == 1 &&
         !problem.counts_bit_errors && !problem.input_is_probabilities;
}

// Return `problem` with the default options assigned as constants, so that the compiler can fold
// them.
OCC_INLINE Problem apply_default_options(Problem problem) {
  problem.soft_target = {}, problem.label_smoothing = 0;
  problem.decoder = Decoder::kLikelihood, problem.top_k = 1;
  problem.counts_bit_errors = problem.input_is_probabilities = false;
  return problem;
}

// Offset of each section of a staged row's buffer, in elements.
struct RowBufferLayout {
  int64_t gradient = 0, tables = 0, class_values = 0, end;

  OCC_HOST_DEVICE explicit RowBufferLayout(const Problem& problem) : end(problem.output_count) {
    if (!problem.column_sums) return;
    gradient = problem.output_count;
    end = tables = gradient + problem.output_count;
    if (problem.nodes) return;
    class_values =
        tables + (problem.class_count < kMinTableClassCount ? 0 : (gradient + 3) / 4 * 16);
    end = class_values + (problem.get_word_count() > 1 ? problem.class_count : 0);
  }
};

struct LaunchPlan {
  Strategy strategy;
  int block_count, thread_count = kThreadsPerBlock;
  int log2_group_size = 0;
  int group_size = 1;          // threads per row: a power of two up to a warp, or the block size
  int64_t pitch = 0;           // stride between staged row buffers, in elements
  int padding_multiplier = 0;  // 2^kPaddingShift / chunks per row; 0 if rows are unpadded
  int codebook_bytes = 0;      // shared memory for the codebook; 0 if it is not staged
  int shared_bytes = kReduceScratchBytes;
  int sums_offset = 0;          // shared memory offset of the per-row running sums
  int64_t spilled_bytes = 0;    // global memory for buffers that exceed shared memory
  int prepare_block_count = 0;  // grid size of `prepare_workspace`; 0 skips that launch

  OCC_HOST_DEVICE int get_rows_per_block() const { return thread_count >> log2_group_size; }
  OCC_HOST_DEVICE int get_row_in_block(int thread) const { return thread >> log2_group_size; }

  void set_group_size(int size) {
    group_size = size, log2_group_size = std::countr_zero(unsigned(size));
  }
};

// Global memory shared by all blocks of a launch. This header is followed by the per-block sums,
// then the spill buffer.
struct Workspace {
  double weight_sums[kMaxPrepareBlockCount];
  unsigned finished_block_count, padding[3];

  OCC_HOST_DEVICE double* get_block_sums() { return reinterpret_cast<double*>(this + 1); }
  OCC_HOST_DEVICE void* get_spill_buffer(const LaunchPlan& plan) {
    return get_block_sums() + plan.block_count * kSumCount;
  }

  static size_t get_byte_count(const LaunchPlan& plan) {
    if (!plan.prepare_block_count && !plan.spilled_bytes) return 0;
    return sizeof(Workspace) + plan.block_count * kSumCount * sizeof(double) + plan.spilled_bytes;
  }
};

// Increase `plan.group_size` until each thread has few values and a block's rows fit in shared
// memory. Return whether they fit.
inline bool plan_staging(const Problem& problem, int value_bytes, LaunchPlan& plan) {
  const int64_t value_count = RowBufferLayout(problem).end;
  const int max_width = std::max(problem.class_count, problem.output_count);
  const int64_t codebook_bytes =
      problem.packed_codebook ? int64_t{4} * problem.class_count * problem.get_word_count() : 0;
  if (codebook_bytes <= kMaxSharedCodeBytes) {
    plan.codebook_bytes = int(codebook_bytes + 15) / 16 * 16;
  }
  plan.shared_bytes += plan.codebook_bytes;
  for (;;
       plan.set_group_size(plan.group_size < kWarpSize ? 2 * plan.group_size : plan.thread_count)) {
    // A pitch that is an odd multiple of the group size avoids bank conflicts between the rows of a
    // warp.
    plan.pitch = ((value_count + plan.group_size - 1) / plan.group_size | 1) * plan.group_size;
    const int64_t tile_bytes = plan.pitch * plan.get_rows_per_block() * value_bytes;
    const bool uses_whole_block = plan.group_size == plan.thread_count;
    const bool has_enough_threads = plan.group_size < kWarpSize
                                        ? max_width <= plan.group_size * kValuesPerThread
                                        : uses_whole_block || max_width < kMinBlockClassCount;
    if (has_enough_threads && plan.shared_bytes + tile_bytes <= kSharedBytes) {
      plan.shared_bytes += int(tile_bytes);
      return true;
    }
    if (uses_whole_block) return false;
  }
}

inline bool is_dense_and_aligned(const View& view, const Problem& problem) {
  return view.column_stride == 1 && view.row_stride == problem.output_count &&
         view.has_uniform_stride(0, problem.row_count) &&
         reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
}

inline LaunchPlan plan_registers(const Problem& problem) {
  LaunchPlan plan{Strategy::kRegisterTile};
  while (problem.output_count > plan.group_size * kValuesPerThread) {
    plan.set_group_size(2 * plan.group_size);
  }
  const int value_bytes = get_element_size(problem.input.dtype),
            row_bytes = problem.output_count * value_bytes;
  plan.pitch = problem.output_count;
  if (row_bytes % 32 == 0) {  // pad to avoid bank conflicts between rows
    plan.pitch += 16 / value_bytes;
    plan.padding_multiplier = (1 << kPaddingShift) / (row_bytes / 16) + 1;
  }
  plan.shared_bytes += int(plan.pitch) * plan.get_rows_per_block() * value_bytes;
  return plan;
}

// Increase the group size until the rows in flight fit in the L1 caches for their second read.
// Increase it further if there are too few rows to saturate the GPU.
inline LaunchPlan plan_streamed(const Problem& problem) {
  LaunchPlan plan{Strategy::kStreamed};
  const int64_t row_bytes = int64_t{problem.output_count} * get_element_size(problem.input.dtype);
  const int max_group_size =
      kMaxThreadsPerBlock / (has_default_options(problem) && !problem.top_k_classes ? 1 : 2);
  const auto get_bytes_per_thread = [&] {
    return problem.row_count * plan.group_size < kSaturatingThreadCount ? kMinStreamedBytesPerThread
                                                                        : kStreamedBytesPerThread;
  };
  while (plan.group_size < max_group_size && row_bytes > plan.group_size * get_bytes_per_thread()) {
    plan.set_group_size(2 * plan.group_size);
  }
  if (plan.group_size > kWarpSize) plan.thread_count = plan.group_size;
  return plan;
}

// Select the strategy and group size. In the result, `spilled_bytes` is per block.
inline LaunchPlan plan_rows(const Problem& problem) {
  const int value_bytes = problem.input.dtype == DType::kFloat64 ? 8 : 4;
  if (problem.nodes) {
    LaunchPlan plan{Strategy::kTrellis, 0, kTrellisThreadCount};
    plan.pitch = RowBufferLayout(problem).end | 1;
    plan.shared_bytes += int(plan.pitch) * plan.thread_count * value_bytes;
    plan.spilled_bytes = problem.get_trellis_scratch_size() * plan.thread_count * value_bytes;
    return plan;
  }
  if (problem.packed_codebook) {
    LaunchPlan plan{Strategy::kCoded};
    if (!plan_staging(problem, value_bytes, plan)) plan.spilled_bytes = plan.pitch * value_bytes;
    const bool is_small =
        problem.get_word_count() == 1 && plan.codebook_bytes && !plan.spilled_bytes;
    if (is_small && problem.input.dtype != DType::kFloat64) plan.strategy = Strategy::kSmallCode;
    return plan;
  }
  if (problem.top_k_classes) return plan_streamed(problem);
  if (has_default_options(problem) && problem.output_count < kMinStreamedOutputCount &&
      is_dense_and_aligned(problem.input, problem) &&
      (!problem.gradient || is_dense_and_aligned(problem.gradient, problem))) {
    return plan_registers(problem);
  }
  const bool has_long_rows = problem.output_count >= kMinStreamedOutputCount &&
                             (problem.input.row_stride >= problem.input.column_stride ||
                              problem.output_count >= kMinBlockClassCount);
  if (LaunchPlan plan{Strategy::kStaged};
      !has_long_rows && plan_staging(problem, value_bytes, plan)) {
    return plan;
  }
  return plan_streamed(problem);
}

inline LaunchPlan plan_block(const Problem& problem) {
  LaunchPlan plan = plan_rows(problem);
  plan.sums_offset = (plan.shared_bytes + 7) / 8 * 8;
  plan.shared_bytes = plan.sums_offset +
                      plan.get_rows_per_block() * (problem.totals ? kSumCount : 1) * sizeof(double);
  return plan;
}

// Limit the grid to `max_block_count` resident blocks, which avoids a partially filled last wave.
inline LaunchPlan plan_grid(const Problem& problem, LaunchPlan plan, int64_t max_block_count) {
  const auto ceil_div = [](int64_t count, int64_t divisor) {
    return (count + divisor - 1) / divisor;
  };
  const int64_t spilled_bytes_per_block = plan.spilled_bytes;
  if (spilled_bytes_per_block) {
    max_block_count =
        std::min(max_block_count, ceil_div(kMaxSpilledBytes, spilled_bytes_per_block));
  }
  plan.block_count = int(std::clamp<int64_t>(ceil_div(problem.row_count, plan.get_rows_per_block()),
                                             1, max_block_count));
  plan.spilled_bytes = spilled_bytes_per_block * plan.block_count;

  // With several blocks, a preliminary launch computes the divisor of the mean and resets
  // `finished_block_count`.
  const bool sums_weights = problem.divides_by_weights() && !problem.upstream;
  if (plan.block_count > 1 && (sums_weights || problem.reduced_loss || problem.totals)) {
    const int64_t required_block_count =
        ceil_div(problem.row_count, kThreadsPerBlock * kTargetsInFlight);
    plan.prepare_block_count =
        sums_weights
            ? int(std::min({required_block_count, max_block_count, int64_t{kMaxPrepareBlockCount}}))
            : 1;
  }
  return plan;
}

}  // namespace occ
