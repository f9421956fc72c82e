// Conversion of a `StatisticsCall` (ops/native.py) to a validated Problem.
#pragma once

#include "bindings.h"

namespace occ {

// Copy the fields of a `Query` (ops/linear/query.py) to `problem` and `query`.
inline void parse_query(py::handle fields, const Tensor& input, Problem& problem,
                        StatisticsQuery& query) {
  if (const py::object object = get_field<"target">(fields); !object.is_none()) {
    const Tensor target = input.parse_on_same_device(object, "target");
    target.check_condition(target.dtype == DType::kInt64, "have dtype int64");
    query.target = target.to_view(input);
  }
  if (const py::object object = get_field<"excluded">(fields); !object.is_none()) {
    const Tensor excluded = input.parse_on_same_device(object, "excluded");
    excluded.check_condition(excluded.dtype == DType::kInt64 && excluded.ndim == 2,
                             "be an int64 matrix");
    query.excluded_count = excluded.shape[1];
    query.excluded = excluded.to_view(input, query.excluded_count);
  }
  problem.class_weights =
      parse_optional_array<float>(get_field<"class_weight">(fields), "class_weight", input,
                                  DType::kFloat32, {problem.class_count});
  query.row_mask = parse_optional_array<int32_t>(get_field<"row_mask">(fields), "row_mask", input,
                                                 DType::kInt32, {problem.row_count});
  problem.linear.softcap = parse_softcap(fields);
  query.needs_squares = get_field<"needs_squares">(fields).cast<bool>();
  query.needs_score_sum = get_field<"needs_score_sum">(fields).cast<bool>();
}

// The returned Problem points to `query`, which this function fills.
inline Problem parse_statistics_call(py::handle call, StatisticsQuery& query) {
  const Tensor input(get_field<"input">(call), "input");
  const py::object code = get_field<"code">(call), query_fields = get_field<"query">(call);
  Problem problem = create_problem(input, code, dlpack::kCpu);
  check_argument(bool(problem.linear.weight), "Expected `code` to be a `LinearCode`, got ",
                 py::handle(code));
  problem.linear.query = &query;
  parse_query(query_fields, input, problem, query);
  const int64_t row_count = problem.row_count;
  query.sums = input.parse_on_same_device(get_field<"sums">(call), "sums")
                   .to_array<float>(DType::kFloat32, {kStatisticCount, row_count});
  query.upstream = parse_optional_array<float>(get_field<"upstream">(call), "upstream", input,
                                               DType::kFloat32, {kStatisticCount, row_count});
  problem.gradient = parse_input_gradient(get_field<"gradient">(call), input);
  check_argument(!problem.has_linear_gradient() || !get_field<"upstream">(call).is_none(),
                 "Expected `upstream` to be a tensor when a gradient is requested, got None");
  if (get_field<"needs_argmax">(query_fields).cast<bool>() && !query.upstream) {
    query.max_scores = input.parse_on_same_device(get_field<"max_scores">(call), "max_scores")
                           .to_array<float>(DType::kFloat32, {row_count});
    query.argmax_classes = input.parse_on_same_device(get_field<"classes">(call), "classes")
                               .to_array<int64_t>(DType::kInt64, {row_count});
  }
  return problem;
}

}  // namespace occ
