// The two loss kernels. The headers in this directory avoid launch syntax, so that a host compiler
// can build them for emulation.
#pragma once

// As in torch, an invalid target must trigger a device-side assertion in release builds too.
#undef NDEBUG
#include <cassert>

#include "cuda/batches.h"
#include "cuda/register_tile.h"
#include "rows/evaluate.h"

namespace occ {

OCC_INLINE int validate_target(const Problem& problem, int64_t label) {
  assert((label == problem.ignore_index || problem.is_valid_class(label)) &&
         "target is out of bounds");
  return problem.get_target_class(label);
}

// Return this block's partial sum of the rows' class weights.
template <class T, int kLoadsInFlight>
OCC_INLINE double sum_target_weights(const Problem& problem) {
  double weight_sum = 0;
  const int64_t thread_count = int64_t{gridDim.x} * blockDim.x;
#pragma unroll 1
  for (int64_t first_row = blockIdx.x * blockDim.x + threadIdx.x; first_row < problem.row_count;
       first_row += kLoadsInFlight * thread_count) {
    int64_t labels[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t row = first_row + i * thread_count;
      labels[i] = row < problem.row_count ? *problem.target.get_row_pointer<int64_t>(row)
                                          : problem.ignore_index;
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      weight_sum += get_class_weight<T>(problem, problem.get_target_class(labels[i]));
    }
  }
  return ThreadGroup(blockDim.x).reduce_sum(weight_sum);
}

// Preliminary kernel that sums the class weights. With the divisor of the mean known,
// `evaluate_rows` can write the final gradient in one pass.
template <class T>
__global__ void prepare_workspace(const __grid_constant__ Problem problem, Workspace* workspace) {
  const double weight_sum =
      problem.divides_by_weights() ? sum_target_weights<T, kTargetsInFlight>(problem) : 0;
  if (threadIdx.x == 0) workspace->weight_sums[blockIdx.x] = weight_sum;
  if (threadIdx.x == 0 && blockIdx.x == 0) workspace->finished_block_count = 0;
}

template <class T>
OCC_INLINE double resolve_divisor(const Problem& problem, const LaunchPlan& plan,
                                  Workspace* workspace) {
  if (problem.upstream) return *problem.divisor;
  if (!problem.divides_by_weights()) return compute_divisor(problem, 0);
  if (!plan.prepare_block_count) return compute_divisor(problem, sum_target_weights<T, 1>(problem));
  const ThreadGroup block(blockDim.x);
  double weight_sum = 0;
  block.for_each_strided(
      plan.prepare_block_count,
      [&](int block_index) { weight_sum += workspace->weight_sums[block_index]; }, NoOp{});
  return compute_divisor(problem, block.reduce_sum(weight_sum));
}

// Sums that lane 0 of each group accumulates over its rows. They are stored in shared memory, which
// saves 14 registers.
struct RunningSums {
  const LaunchPlan& plan;

  OCC_INLINE double& operator[](int sum_index) const {
    double* sums = reinterpret_cast<double*>(get_shared_memory() + plan.sums_offset);
    return sums[(kLoss - sum_index) * plan.get_rows_per_block() +
                plan.get_row_in_block(threadIdx.x)];
  }
};

template <class Visitor>
OCC_INLINE void for_each_sum(const Problem& problem, Visitor visit) {
#pragma unroll
  for (int sum_index = 0; sum_index < kSumCount; ++sum_index) {
    if (sum_index == kLoss || problem.totals) visit(sum_index);
  }
}

// Write each block's sums to `workspace`; the last block to finish adds them in a fixed order. The
// result is therefore independent of block scheduling.
template <class T>
OCC_INLINE void reduce_grid_sums(const Problem& problem, const LaunchPlan& plan,
                                 Workspace* workspace, double loss_divisor) {
  const ThreadGroup block(blockDim.x);
  const bool is_leader = ThreadGroup(plan.group_size).lane == 0;
  double sums[kSumCount];
  for_each_sum(problem, [&](int sum_index) {
    sums[sum_index] = block.reduce_sum(is_leader ? RunningSums{plan}[sum_index] : 0.0);
  });
  if (gridDim.x > 1) {
    volatile double* block_sums = workspace->get_block_sums();  // volatile bypasses the L1 cache
    int is_last_block = 0;
    if (threadIdx.x == 0) {
      for_each_sum(problem, [&](int sum_index) {
        block_sums[sum_index * gridDim.x + blockIdx.x] = sums[sum_index];
      });
      __threadfence();  // order the writes of the sums before the increment
      is_last_block = atomicAdd(&workspace->finished_block_count, 1u) == gridDim.x - 1;
      __threadfence();  // order the increment before the reads of the sums
    }
    if (!block.reduce_sum(is_last_block)) return;
    for_each_sum(problem, [&](int sum_index) {
      double partial_sum = 0;
      block.for_each_strided(
          gridDim.x,
          [&](int block_index) { partial_sum += block_sums[sum_index * gridDim.x + block_index]; },
          NoOp{});
      sums[sum_index] = block.reduce_sum(partial_sum);
    });
  }
  if (threadIdx.x == 0) {
    for_each_sum(problem, [&](int sum_index) {
      write_sum<T>(problem, sum_index, sums[sum_index], loss_divisor);
    });
  }
}

template <bool kHasDefaultOptions>
OCC_INLINE decltype(auto) specialize_problem(const Problem& problem) {
  if constexpr (kHasDefaultOptions) {
    return apply_default_options(problem);
  } else {
    return (problem);
  }
}

// Prefetch the group's next row into the L2 cache, up to `kPrefetchBytes` per thread.
OCC_INLINE void prefetch_row(const Problem& problem, int64_t row, int lane) {
  const View& input = problem.input;
  if (row >= minimum(problem.row_count, input.inner_size) || input.column_stride != 1) return;
  const int element_size = get_element_size(input.dtype), offset = lane * kPrefetchBytes;
  const char* start = static_cast<char*>(input.data) + row * input.row_stride * element_size;
  if (offset < int64_t{problem.output_count} * element_size) prefetch(start + offset);
  if (lane == 0 && problem.target) prefetch(problem.target.get_row_pointer<int64_t>(row));
}

// If `has_unit_gradient` is true, the gradient was precomputed for `upstream == 1`. The kernel
// tests `upstream` itself, so that the host does not synchronize.
template <class Batch>
__global__ void __launch_bounds__(Batch::kMaxThreadCount, kRegistersPerMultiprocessor /
                                                              Batch::kRegisterLimit /
                                                              Batch::kMaxThreadCount)
    evaluate_rows(const __grid_constant__ Problem kernel_problem,
                  const __grid_constant__ LaunchPlan plan, Workspace* workspace,
                  bool has_unit_gradient) {
  using T = typename Batch::Scalar;
  const Problem& problem = specialize_problem<Batch::kHasDefaultOptions>(kernel_problem);
  if (has_unit_gradient && read_element<T>(problem.upstream, 0) == 1) return;
  const double loss_divisor = resolve_divisor<T>(problem, plan, workspace);
  const T inverse_divisor = T(1 / loss_divisor);
  if (problem.divisor && !problem.upstream && blockIdx.x == 0 && threadIdx.x == 0) {
    *problem.divisor = loss_divisor;
  }

  const Batch batch(problem, plan, workspace);
  const int rows_per_tile = plan.get_rows_per_block(),
            row_in_block = plan.get_row_in_block(threadIdx.x);
  const RunningSums sums{plan};
  if (ThreadGroup(plan.group_size).lane == 0) {
    for_each_sum(problem, [&](int sum_index) { sums[sum_index] = 0; });
  }
  for (int64_t first_row = int64_t{blockIdx.x} * rows_per_tile; first_row < problem.row_count;
       first_row += int64_t{gridDim.x} * rows_per_tile) {
    // Groups beyond the last row also execute the loop body, because barriers and shuffles require
    // all threads.
    const int row_count = int(minimum<int64_t>(rows_per_tile, problem.row_count - first_row));
    const int64_t row_index = first_row + minimum(row_in_block, row_count - 1);
    const bool is_leader = row_in_block < row_count && ThreadGroup(plan.group_size).lane == 0;
    // `label` is first used after `load_tile`, so that its load overlaps those of the tile.
    const int64_t label =
        problem.target ? *problem.target.get_row_pointer<int64_t>(row_index) : problem.ignore_index;
    T factor = inverse_divisor;
    if (problem.upstream) {
      factor *= read_element<T>(problem.upstream, problem.upstream.get_row_offset(row_index));
    }

    batch.load_tile(first_row, row_count);
    prefetch_row(problem, row_index + int64_t{gridDim.x} * rows_per_tile,
                 ThreadGroup(plan.group_size).lane);
    const int target = validate_target(problem, label);
    auto row = batch.make_row(row_index, row_in_block < row_count, target,
                              problem.soft_target.get_row_offset(row_index));
    const T weight = problem.target ? get_class_weight<T>(problem, target) : T(1);
    const int decoded_class = evaluate_row(row, weight, factor, [&](SumIndex sum_index, T value) {
      if (!is_leader) return;
      sums[sum_index] += value;
      const View& losses = problem.row_losses;
      if (sum_index == kLoss && losses) {
        write_element(losses, losses.get_row_offset(row_index), value);
      }
    });
    if (is_leader && problem.decoded_classes) problem.decoded_classes[row_index] = decoded_class;
    batch.store_tile(first_row, row_count);
  }
  if (problem.reduced_loss || problem.totals) {
    reduce_grid_sums<T>(problem, plan, workspace, loss_divisor);
  }
}

}  // namespace occ
