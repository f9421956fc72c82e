// The top-k kernel.
#pragma once

#include "cuda/batches.h"
#include "rows/log_softmax.h"

namespace occ {

// Tracks a thread's highest score that ranks after `previous`. Scores must be visited in ascending
// class order.
template <class T>
struct CandidateTracker {
  Element<T, int> previous, candidate = {-INFINITY, INT32_MAX};

  OCC_INLINE void operator()(const Element<T, int>& element) {
    const bool is_after = (element.value < previous.value) |
                          ((element.value == previous.value) & (element.index > previous.index));
    if (is_after & ((element.value > candidate.value) | (candidate.index == INT32_MAX))) {
      candidate = element;
    }
  }
};

// Write each row's `top_k` classes and their log-probabilities. For each rank, the group reduces
// the best candidate of every thread, and only the thread whose candidate is selected rescans its
// scores.
template <class Batch>
__global__ void __launch_bounds__(Batch::kMaxThreadCount, 1)
    rank_rows(const __grid_constant__ Problem problem, const __grid_constant__ LaunchPlan plan,
              Workspace* workspace, bool) {
  using T = typename Batch::Scalar;
  const Batch batch(problem, plan, workspace);
  const int rows_per_tile = plan.get_rows_per_block(),
            row_in_block = plan.get_row_in_block(threadIdx.x);
  for (int64_t first_row = int64_t{blockIdx.x} * rows_per_tile; first_row < problem.row_count;
       first_row += int64_t{gridDim.x} * rows_per_tile) {
    const int row_count = int(minimum<int64_t>(rows_per_tile, problem.row_count - first_row));
    const int64_t row_index = first_row + minimum(row_in_block, row_count - 1);
    const bool is_leader = row_in_block < row_count && ThreadGroup(plan.group_size).lane == 0;
    batch.load_tile(first_row, row_count);
    auto row = batch.make_row(row_index, row_in_block < row_count, 0, 0);
    CandidateTracker<T> tracker{{INFINITY, -1}};
    bool has_nan = false;
    const LogSoftmax<decltype(row)> log_softmax(row, [&](const auto& element) {
      has_nan |= element.value != element.value;
      tracker(element);
    });
    const int nan_flag = -int(has_nan);
    const bool is_invalid =
        uses_codebook(row) ? mask_if_nan(row, nan_flag) : row.reduce_min(nan_flag);
    const View &log_prob_view = problem.log_probs, &class_view = problem.top_k_classes;
    const int64_t row_offset = log_prob_view.get_row_offset(row_index);
    int64_t* classes = class_view.get_row_pointer<int64_t>(row_index);
    for (int rank = 0; rank < problem.top_k; ++rank) {
      const T score = row.reduce_max(tracker.candidate.value);
      const int selected_class =
          row.reduce_min(tracker.candidate.value == score ? tracker.candidate.index : INT32_MAX);
      if (is_leader) {
        write_element(log_prob_view, row_offset + rank * log_prob_view.column_stride,
                      is_invalid ? T(NAN) : log_softmax(score));
        classes[rank * class_view.column_stride] = is_invalid ? -1 : selected_class;
      }
      if (selected_class != tracker.candidate.index || rank + 1 == problem.top_k) continue;
      tracker = {tracker.candidate};
      row.for_each_score([&](const auto& element) { tracker(element); }, NoOp{});
    }
  }
}

}  // namespace occ
