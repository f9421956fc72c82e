// Interface between the scheduler and the kernel of one instruction set.
#pragma once

#include <cstddef>

#include "problem.h"

namespace occ {

struct BatchSums {
  double values[kSumCount];

  OCC_INLINE void operator+=(const BatchSums& other) {
    for (int sum_index = 0; sum_index < kSumCount; ++sum_index) {
      values[sum_index] += other.values[sum_index];
    }
  }
};

struct TargetScan {
  double weight_sum;      // sum of `get_class_weight` over the rows
  int64_t invalid_count;  // targets that are neither a valid class nor `ignore_index`

  OCC_INLINE void operator+=(const TargetScan& other) {
    weight_sum += other.weight_sum;
    invalid_count += other.invalid_count;
  }
};

// Calls `task(index, worker)` in parallel for each index in [0, task_count).
class ParallelFor {
 public:
  explicit OCC_INLINE ParallelFor(int worker_count) : worker_count_(worker_count) {}

  template <class Task>
  OCC_INLINE void operator()(int task_count, const Task& task) const {
    run_tasks(task_count, &task, [](const void* erased_task, int index, int worker) {
      (*static_cast<const Task*>(erased_task))(index, worker);
    });
  }

 private:
  void run_tasks(int task_count, const void* task,
                 void (*invoke_task)(const void*, int, int)) const;

  int worker_count_;
};

// Prefault rows [begin, end) of a large `result` in 1 MiB units just before they are written, which
// is cheaper than one fault per page. Huge pages are faster in a tight loop, but a virtual machine
// can be many times slower to allocate them after an idle period.
void prefault_pages(const View& result, int64_t row_count, int64_t begin, int64_t end);

struct Kernel {
  size_t (*get_scratch_bytes)(const Problem&);
  int (*get_rows_per_step)(const Problem&);
  TargetScan (*scan_targets)(const Problem&, int64_t begin, int64_t end);
  BatchSums (*evaluate_range)(const Problem&, int64_t begin, int64_t end, double divisor,
                              void* scratch);
  // Entry points for a Problem with `linear` set. All workers share one scratch buffer.
  size_t (*get_linear_scratch_bytes)(const Problem&, int worker_count);
  BatchSums (*evaluate_linear)(const Problem&, int worker_count, double divisor, void* scratch);
};

constexpr size_t kScratchAlignment = 64;

extern const Kernel kBaseline, kAvx2, kAvx512;

}  // namespace occ
