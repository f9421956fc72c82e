// Conversion of the calls in ops/linear/cpu_ranking.py to a validated Query.
#include "cpu/linear/ranking_bindings.h"

#include <optional>

#include "bindings.h"
#include "cpu/schedule.h"

namespace occ::ranking {
namespace {

Query parse_layer(const Tensor& input, py::handle code) {
  const Problem problem = create_problem(input, code, dlpack::kCpu);
  check_argument(bool(problem.linear.weight), "Expected `code` to be a `LinearCode`, got ", code);
  return {.row_count = problem.row_count,
          .feature_count = problem.output_count,
          .class_count = problem.class_count,
          .input = problem.input,
          .weight = problem.linear.weight,
          .bias = problem.linear.bias};
}

View parse_target(py::handle object, const Tensor& input) {
  const Tensor target = input.parse_on_same_device(object, "target");
  target.check_condition(target.dtype == DType::kInt64, "have dtype int64");
  return target.to_view(input);
}

void parse_excluded(py::handle object, const Tensor& input, Query& query) {
  if (object.is_none()) return;
  const Tensor excluded = input.parse_on_same_device(object, "excluded");
  excluded.check_condition(
      excluded.dtype == DType::kInt64 && excluded.ndim == 2 && excluded.shape[1] < 1 << 30,
      "be an int64 matrix with fewer than 2^30 columns");
  query.excluded = excluded.to_view(input, excluded.shape[1]);
  query.excluded_count = int(excluded.shape[1]);
}

void parse_row_indices(py::handle object, const Tensor& input, Query& query) {
  if (object.is_none()) return;
  const Tensor indices = input.parse_on_same_device(object, "row_indices");
  query.row_count = indices.ndim ? indices.shape[0] : 0;
  query.row_indices = indices.to_array<int64_t>(DType::kInt64, {query.row_count});
  for (int64_t i = 0; i < query.row_count; ++i) {
    const int64_t row = query.row_indices[i];
    check_argument(row >= 0 && row < input.shape[0], "Expected `row_indices` to be in [0, ",
                   input.shape[0], "), got ", row);
  }
}

float* parse_row_scores(py::handle object, const Tensor& input) {
  return input.parse_on_same_device(object, "target_scores")
      .to_array<float>(DType::kFloat32, {input.shape[0]});
}

void run_query(const Query& query, int thread_count) {
  if (query.row_count == 0) return;
  std::optional<py::gil_scoped_release> gil_release;
  if (query.estimate_work() >= kMinWorkWithoutGil) gil_release.emplace();
  evaluate_on_cpu(query, thread_count);
}

void compute_target_scores(py::handle input_object, py::handle code, py::handle target,
                           py::handle target_scores, int thread_count) {
  const Tensor input(input_object, "input");
  Query query = parse_layer(input, code);
  query.target = parse_target(target, input);
  query.target_scores = parse_row_scores(target_scores, input);
  run_query(query, thread_count);
}

void count_preceding_classes(py::handle input_object, py::handle code, py::handle target,
                             py::handle target_scores, py::handle excluded, py::handle row_indices,
                             py::handle counts, int thread_count) {
  const Tensor input(input_object, "input");
  Query query = parse_layer(input, code);
  query.target = parse_target(target, input);
  if (!target_scores.is_none()) query.thresholds = parse_row_scores(target_scores, input);
  parse_excluded(excluded, input, query);
  parse_row_indices(row_indices, input, query);
  query.preceding_counts = input.parse_on_same_device(counts, "counts")
                               .to_array<int64_t>(DType::kInt64, {input.shape[0]});
  run_query(query, thread_count);
}

void compute_top_k(py::handle input_object, py::handle code, int64_t k, py::handle excluded,
                   py::handle log_probs, py::handle classes, int thread_count) {
  const Tensor input(input_object, "input");
  Query query = parse_layer(input, code);
  check_argument(k >= 1 && k <= query.class_count, "Expected `k` to be in [1, ", query.class_count,
                 "], got ", k);
  query.k = int(k);
  parse_excluded(excluded, input, query);
  query.log_probs = input.parse_on_same_device(log_probs, "log_probs")
                        .to_array<float>(DType::kFloat32, {query.row_count, k});
  query.classes = input.parse_on_same_device(classes, "classes")
                      .to_array<int64_t>(DType::kInt64, {query.row_count, k});
  run_query(query, thread_count);
}

}  // namespace

void define_functions(py::module_& module) {
  module.def("compute_target_scores", compute_target_scores);
  module.def("count_preceding_classes", count_preceding_classes);
  module.def("compute_top_k", compute_top_k);
}

}  // namespace occ::ranking
