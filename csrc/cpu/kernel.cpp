// Evaluation of a range of rows. Compiled once per instruction set; OCC_KERNEL names the exported
// Kernel.
#include "cpu/kernel.h"

#include "cpu/linear/layer.h"
#include "cpu/linear/statistics.h"
#include "cpu/log_probs.h"
#include "cpu/row_io.h"
#include "rows/evaluate.h"

namespace occ {
namespace {

// From this class count on, horizontal reductions within a row cost less than transposing to a
// tile.
constexpr int kMinSingleRowClassCount = 256;
// `kSingleRow` looks up codebook scores one at a time, which is faster only if most lanes of a tile
// would be unused.
constexpr int kMaxSingleRowCodebookRows = Vec<float>::kLaneCount / 4;
// Tile buffers hold `kLaneCount` rows, so they become too large above this output count.
constexpr int kMaxTileOutputCount = 1 << 16;

Layout select_layout(const Problem& problem) {
  if (problem.nodes) return Layout::kTrellis;
  if (problem.class_count < kMinSingleRowClassCount) return Layout::kTile;
  if (problem.packed_codebook) {
    return problem.row_count <= kMaxSingleRowCodebookRows ? Layout::kSingleRow : Layout::kTile;
  }
  const View& input = problem.input;
  const bool is_column_major =
      input.row_stride < input.column_stride &&
      minimum(problem.row_count, input.inner_size) >= Vec<float>::kLaneCount;
  return is_column_major && problem.output_count <= kMaxTileOutputCount ? Layout::kTile
                                                                        : Layout::kSingleRow;
}

// Call `callback` with a null pointer to the Row type selected for `problem`.
template <class Callback>
auto dispatch_row_type(const Problem& problem, Callback callback) {
  const auto dispatch_layout = [&]<class T>(T) {
    switch (select_layout(problem)) {
      case Layout::kTile:
        return callback(static_cast<VecRow<T, Layout::kTile>*>(nullptr));
      case Layout::kSingleRow:
        return callback(static_cast<VecRow<T, Layout::kSingleRow>*>(nullptr));
      default:
        return callback(static_cast<VecRow<T, Layout::kTrellis>*>(nullptr));
    }
  };
  return problem.input.dtype == DType::kFloat64 ? dispatch_layout(0.0) : dispatch_layout(0.0f);
}

template <class Row>
OCC_INLINE typename Row::Index load_targets(const Problem& problem, int64_t first_row,
                                            int row_count) {
  using Index = typename Row::Index;
  const View& target = problem.target;
  if (!target) return -1;
  if (!Row::kIsTile) return problem.get_target_class(*target.get_row_pointer<int64_t>(first_row));
  Signed<typename Row::Scalar> classes[Row::kLaneCount];
  if (row_count == Row::kLaneCount && target.row_stride == 1 &&
      target.has_uniform_stride(first_row, row_count)) {
    const int64_t* labels = target.get_row_pointer<int64_t>(first_row);
#pragma GCC unroll 1  // vectorized only if not unrolled
    for (int i = 0; i < Row::kLaneCount; ++i) classes[i] = problem.get_target_class(labels[i]);
  } else {
    for (int i = 0; i < Row::kLaneCount; ++i) {
      classes[i] = i < row_count
                       ? problem.get_target_class(*target.get_row_pointer<int64_t>(first_row + i))
                       : -1;
    }
  }
  return Index::load(classes);
}

template <class Row>
BatchSums evaluate_rows(const Problem& shared_problem, int64_t begin, int64_t end, double divisor,
                        void* scratch) {
  using T = typename Row::Scalar;
  using Value = typename Row::Value;
  const Problem problem = shared_problem;  // local copy, so that stores cannot alias it
  const ScratchLayout scratch_layout(problem, Row::kColumnsPerSlot);
  const typename Row::Tables tables(problem, static_cast<Value*>(scratch) + scratch_layout.tables);
  Row row(problem, static_cast<Value*>(scratch), scratch_layout, tables);

  if (!Row::kIsTile && problem.class_weights && problem.is_soft_or_smoothed()) {
    const View weight{const_cast<void*>(problem.class_weights), DType::kFloat32, 1};
    load_rows<Row>(weight, 0, 1, problem.class_count, 0, row.weights);
  }

  double lane_sums[kSumCount][Row::kRowCount] = {};
  for (int64_t first_row = begin; first_row < end; first_row += Row::kRowCount) {
    const int row_count = int(minimum<int64_t>(Row::kRowCount, end - first_row));
    row.set_target(load_targets<Row>(problem, first_row, row_count));
    load_rows<Row>(shared_problem.input, first_row, row_count, problem.output_count, -INFINITY,
                   row.outputs);
    if (problem.soft_target) {
      load_rows<Row>(shared_problem.soft_target, first_row, row_count, problem.class_count, 0,
                     row.soft_target);
    }
    row.prefetch = plan_prefetch<Row>(shared_problem, shared_problem.gradient, first_row);

    Value weight = 1, factor = T(1 / divisor);
    if (problem.class_weights && problem.target) {
      const auto target = row.target;
      weight = Value::from_lanes([&](int i) OCC_LAMBDA {
        return get_class_weight<T>(problem, int(target[Row::kIsTile ? i : 0]));
      });
    }
    if (problem.upstream) {
      Value upstream;
      load_tile(shared_problem.upstream, first_row, row_count, 1, &upstream);
      factor = factor * upstream;
    }

    const auto decoded_classes =
        evaluate_row(row, weight, factor, [&](SumIndex sum_index, Value value) OCC_LAMBDA {
          T values[Row::kLaneCount];
          value.store(values);
          if (row_count < Row::kRowCount) {
            for (int i = row_count; i < Row::kRowCount; ++i) values[i] = 0;
          }
#pragma GCC unroll 1  // vectorized only if not unrolled
          for (int i = 0; i < Row::kRowCount; ++i) lane_sums[sum_index][i] += values[i];
          if (sum_index == kLoss && problem.row_losses) {
            const Value losses = value;
            store_tile(&losses, 1, shared_problem.row_losses, first_row, row_count);
          }
        });

    if (problem.decoded_classes && row_count == Row::kLaneCount) {
      decoded_classes.store(problem.decoded_classes + first_row);
    } else if (problem.decoded_classes) {
      for (int i = 0; i < row_count; ++i) {
        problem.decoded_classes[first_row + i] = decoded_classes[i];
      }
    }
    if (problem.gradient) {
      store_rows<Row>(row.work_buffer, problem.output_count, shared_problem.gradient, first_row,
                      row_count);
    }
  }

  BatchSums sums{};
  for (int sum_index = 0; sum_index < kSumCount; ++sum_index) {
    for (const double lane_sum : lane_sums[sum_index]) sums.values[sum_index] += lane_sum;
  }
  return sums;
}

TargetScan scan_targets(const Problem& shared_problem, int64_t begin, int64_t end) {
  const Problem problem = shared_problem;
  int64_t valid_count = 0, ignored_count = 0;
  double weight_sum = 0;
  const auto scan_labels = [&](auto get_label) OCC_LAMBDA {
    for (int64_t i = 0; i < end - begin; ++i) {
      ignored_count += get_label(i) == problem.ignore_index;
      valid_count += (get_label(i) != problem.ignore_index) & problem.is_valid_class(get_label(i));
    }
    if (!problem.class_weights) return;
    for (int64_t i = 0; i < end - begin; ++i) {
      const int target = problem.get_target_class(get_label(i));
      weight_sum += problem.input.dtype == DType::kFloat64
                        ? get_class_weight<double>(problem, target)
                        : get_class_weight<float>(problem, target);
    }
  };
  if (problem.target.row_stride == 1 && problem.target.has_uniform_stride(begin, end - begin)) {
    const int64_t* labels = problem.target.get_row_pointer<int64_t>(begin);
    scan_labels([&](int64_t i) OCC_LAMBDA { return labels[i]; });
  } else {
    scan_labels([&](int64_t i)
                    OCC_LAMBDA { return *problem.target.get_row_pointer<int64_t>(begin + i); });
  }
  return {problem.class_weights ? weight_sum : double(valid_count),
          end - begin - valid_count - ignored_count};
}

size_t get_scratch_bytes(const Problem& problem) {
  return dispatch_row_type(problem, [&]<class Row>(Row*) {
    return size_t(ScratchLayout(problem, Row::kColumnsPerSlot).end) * sizeof(typename Row::Value);
  });
}

int get_rows_per_step(const Problem& problem) {
  return dispatch_row_type(problem, []<class Row>(Row*) { return int{Row::kRowCount}; });
}

BatchSums evaluate_range(const Problem& problem, int64_t begin, int64_t end, double divisor,
                         void* scratch) {
  return dispatch_row_type(problem, [&]<class Row>(Row*) {
    if constexpr (!Row::kUsesTrellis) {
      if (problem.log_probs) return write_log_probs<Row>(problem, begin, end, scratch), BatchSums{};
    }
    return evaluate_rows<Row>(problem, begin, end, divisor, scratch);
  });
}

size_t get_linear_scratch_bytes(const Problem& problem, int worker_count) {
  if (problem.linear.query)
    return LinearStatistics(problem, worker_count, nullptr).get_scratch_bytes();
  return LinearLayer(problem, worker_count, nullptr).get_scratch_bytes();
}

BatchSums evaluate_linear(const Problem& problem, int worker_count, double divisor, void* scratch) {
  if (!problem.linear.query)
    return LinearLayer(problem, worker_count, scratch).evaluate_chunks(divisor);
  LinearStatistics(problem, worker_count, scratch).evaluate_chunks();
  return {};
}

}  // namespace

const Kernel OCC_KERNEL{get_scratch_bytes, get_rows_per_step,        scan_targets,
                        evaluate_range,    get_linear_scratch_bytes, evaluate_linear};

}  // namespace occ
