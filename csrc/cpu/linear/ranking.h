// Interface of the output layer's ranking kernel: target scores, target ranks and top-k.
#pragma once

#include <cstddef>

#include "problem.h"

namespace occ::ranking {

// The primitives of ops/linear/query.py. The non-null outputs select one of them.
struct Query {
  int64_t row_count = 0;
  const int64_t* row_indices = nullptr;  // (row_count,): the rows to process; all rows if null
  int feature_count = 0, class_count = 0;
  View input, weight;
  const float* bias = nullptr;

  View target;                        // int64; an entry outside [0, class_count) names no class
  const float* thresholds = nullptr;  // the targets' scores; computed from `target` if null
  View excluded;                      // int64 (rows, excluded_count)
  int excluded_count = 0, k = 0;

  float* target_scores = nullptr;       // (rows,)
  int64_t* preceding_counts = nullptr;  // (rows,)
  float* log_probs = nullptr;           // (rows, k)
  int64_t* classes = nullptr;           // (rows, k)

  OCC_INLINE int64_t get_row(int64_t index) const {
    return row_indices ? row_indices[index] : index;
  }

  // Return the approximate number of values that the query processes.
  OCC_INLINE int64_t estimate_work() const {
    return row_count * (target_scores ? 16 : class_count) * (1 + feature_count / 16);
  }
};

// `row_count` must be positive. The results do not depend on `worker_count`.
struct Kernel {
  size_t (*get_scratch_bytes)(const Query&, int worker_count);
  void (*evaluate)(const Query&, int worker_count, void* scratch);
};

extern const Kernel kBaseline, kAvx2, kAvx512;

}  // namespace occ::ranking
