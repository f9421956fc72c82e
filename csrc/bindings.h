// Conversion of Python arguments to a validated Problem. Every View that a kernel receives is
// validated here.
#pragma once

#include <string_view>

#include "tensor.h"

namespace occ {

template <size_t kSize>
struct FieldName {
  char text[kSize];

  constexpr FieldName(const char (&name)[kSize]) { std::copy_n(name, kSize, text); }
};

// Return the field `kName` of a named tuple.
template <FieldName kName>
py::object get_field(py::handle tuple) {
  static PyObject* const name = PyUnicode_InternFromString(kName.text);
  PyObject* const value = PyObject_GetAttr(tuple.ptr(), name);
  if (!value) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(value);
}

inline int64_t parse_integer(py::handle value) {
  const int64_t integer = PyLong_AsLongLong(value.ptr());
  if (integer == -1 && PyErr_Occurred()) throw py::error_already_set();
  return integer;
}

// Return the index of the Python string `value` in `choices`, as an enumerator. None matches "".
template <class Enum, size_t kCount>
Enum parse_enum(py::handle value, const char* name, const char* const (&choices)[kCount]) {
  const char* text = value.is_none() ? "" : PyUnicode_AsUTF8(value.ptr());
  if (!text) throw py::error_already_set();
  const auto match = std::find(choices, choices + kCount, std::string_view(text));
  check_argument(match != choices + kCount, "Expected `", name, "` to be one of ",
                 std::span(choices, kCount), ", got ", value);
  return Enum(match - choices);
}

// Return the field `softcap`, clamped so that neither it nor its reciprocal is subnormal in
// float32.
inline float parse_softcap(py::handle tuple) {
  const double softcap = get_field<"softcap">(tuple).cast<double>();
  return softcap == 0 ? 0 : float(std::clamp(softcap, 1e-30, 1e30));
}

// Copy the fields of an `Options` (ops/options.py) to `problem`.
inline void parse_options(py::handle options, Problem& problem) {
  problem.loss = parse_enum<Loss>(get_field<"loss">(options), "loss", kLossNames);
  problem.activation = parse_enum<Activation>(get_field<"activation">(options), "activation",
                                              {"softmax", "sigmoid"});
  problem.reduction =
      parse_enum<Reduction>(get_field<"reduction">(options), "reduction", {"mean", "sum", "none"});
  problem.ignore_index = parse_integer(get_field<"ignore_index">(options));
  problem.label_smoothing = get_field<"label_smoothing">(options).cast<double>();
  problem.decoder = parse_enum<Decoder>(get_field<"decoder">(options), "decoder",
                                        {"likelihood", "euclidean", "hamming"});
  problem.top_k =
      int(std::clamp<int64_t>(parse_integer(get_field<"top_k">(options)), 1, INT32_MAX));
  problem.counts_bit_errors = get_field<"count_bits">(options).cast<bool>();
  problem.input_is_probabilities = get_field<"probabilities">(options).cast<bool>();
  if (!problem.linear.weight) return;
  problem.linear.softcap = parse_softcap(options);
  problem.linear.z_loss_weight = get_field<"z_loss_weight">(options).cast<float>();
}

// Validate a `PackedCode` (codes/packed.py) and store its arrays in `problem`.
inline void parse_packed_code(py::handle code, const Tensor& input, Problem& problem) {
  const int64_t class_count = parse_integer(get_field<"num_classes">(code));
  check_argument(class_count > 0 && class_count <= 1 << 24,
                 "Expected `num_classes` to be in [1, 2^24], got ", class_count);
  problem.class_count = int(class_count);
  problem.column_sums = input.parse_on_same_device(get_field<"column_ones">(code), "column_ones")
                            .to_array<int32_t>(DType::kInt32, {problem.output_count});
  if (get_field<"nodes">(code).is_none()) {
    problem.packed_codebook =
        input.parse_on_same_device(get_field<"words">(code), "words")
            .to_array<uint32_t>(DType::kInt32, {class_count, problem.get_word_count()});
    return;
  }
  const Tensor nodes = input.parse_on_same_device(get_field<"nodes">(code), "nodes");
  nodes.check_condition(
      nodes.ndim == 2 && nodes.shape[0] > kFirstInnerNode && nodes.shape[0] < 1 << 10,
      "be a matrix with ", kFirstInnerNode + 1, " to 1023 rows");
  input.check_condition(problem.output_count <= 32, "have at most 32 columns for a trellis code");
  problem.node_count = int(nodes.shape[0]);
  problem.nodes = nodes.to_array<Node>(DType::kInt32, {problem.node_count, sizeof(Node) / 4});
  if (!get_field<"order">(code).is_none()) {
    problem.class_permutation = input.parse_on_same_device(get_field<"order">(code), "order")
                                    .to_array<int32_t>(DType::kInt32, {2, class_count});
  }
}

// Return the data of a contiguous tensor on the device of `input`, or null for None.
template <class T>
T* parse_optional_array(py::handle object, const char* name, const Tensor& input, DType dtype,
                        std::initializer_list<int64_t> shape) {
  if (object.is_none()) return nullptr;
  return input.parse_on_same_device(object, name).to_array<T>(dtype, shape);
}

// Validate a `LinearCode` (ops/native.py) and store its arrays in `problem`.
inline void parse_linear_code(py::handle layer, const Tensor& input, Problem& problem) {
  input.check_condition(
      input.device.type == dlpack::kCpu && input.ndim == 2 && input.dtype != DType::kFloat64,
      "be a 32-bit or 16-bit CPU matrix when `code` is a `LinearCode`");
  const Tensor weight = input.parse_on_same_device(get_field<"weight">(layer), "linear_weight");
  weight.check_condition(weight.ndim == 2 && weight.shape[0] > 0 && weight.shape[0] < 1 << 30,
                         "be a matrix with a row count in [1, 2^30)");
  problem.class_count = int(weight.shape[0]);
  problem.linear.weight = weight.check_compute_dtype(input).to_view(weight, problem.output_count);
  const auto parse_float_array = [&](py::handle object, const char* name,
                                     std::initializer_list<int64_t> shape) {
    return parse_optional_array<float>(object, name, input, DType::kFloat32, shape);
  };
  problem.linear.bias =
      parse_float_array(get_field<"bias">(layer), "linear_bias", {problem.class_count});
  problem.linear.weight_gradient =
      parse_float_array(get_field<"weight_gradient">(layer), "weight_gradient",
                        {problem.class_count, problem.output_count});
  problem.linear.bias_gradient =
      parse_float_array(get_field<"bias_gradient">(layer), "bias_gradient", {problem.class_count});
}

// Create a Problem from `input` and `code`, which is a `PackedCode`, a `LinearCode` or None.
inline Problem create_problem(const Tensor& input, py::handle code,
                              dlpack::DeviceType device_type) {
  input.check_condition(input.device.type == device_type, "be on a ",
                        device_type == dlpack::kCpu ? "CPU" : "CUDA", " device");
  input.check_condition(input.ndim >= 2 && input.shape[1] > 0 && input.shape[1] < 1 << 30,
                        "have 2 or 3 dimensions and a column count in [1, 2^30)");
  Problem problem;
  problem.device = input.device.index;
  problem.row_count = input.shape[0] * (input.ndim == 3 ? input.shape[2] : 1);
  problem.output_count = problem.class_count = int(input.shape[1]);
  problem.input = input.check_compute_dtype(input).to_view(input, problem.output_count);
  if (code.is_none()) return problem;
  (py::hasattr(code, "words") ? parse_packed_code : parse_linear_code)(code, input, problem);
  return problem;
}

// Validate the tensor that receives the gradient of `input`. None gives a null View.
inline View parse_input_gradient(py::handle object, const Tensor& input) {
  if (object.is_none()) return {};
  const Tensor gradient = input.parse_on_same_device(object, "gradient");
  gradient.check_condition(
      gradient.dtype == input.dtype && (gradient.is_dense(false) || gradient.is_padded()),
      "be dense or row-padded with dtype ", input.dtype);
  return gradient.to_view(input, input.shape[1]);
}

// Convert a `RankingCall` (ops/native.py) to a Problem.
inline Problem parse_ranking_call(py::handle call, dlpack::DeviceType device_type) {
  const Tensor input(get_field<"input">(call), "input");
  Problem problem = create_problem(input, get_field<"code">(call), device_type);
  check_argument(!problem.nodes, "Expected a dense `code` for ranking, got a trellis");
  const auto to_output_view = [&](const Tensor& tensor, int64_t column_count) {
    tensor.check_condition(tensor.is_dense(false), "be dense");
    return tensor.to_view(input, column_count);
  };
  if (!get_field<"classes">(call).is_none()) {
    const Tensor classes = input.parse_on_same_device(get_field<"classes">(call), "classes");
    classes.check_condition(classes.dtype == DType::kInt64 && classes.ndim >= 2 &&
                                classes.shape[1] > 0 && classes.shape[1] <= problem.class_count,
                            "be int64 with 1 to ", problem.class_count, " columns");
    problem.top_k = int(classes.shape[1]);
    problem.top_k_classes = to_output_view(classes, problem.top_k);
  }
  check_argument(!problem.linear.weight,
                 "Expected `code` to be a PackedCode or None, got a LinearCode");
  problem.log_probs =
      to_output_view(input.parse_on_same_device(get_field<"log_probs">(call), "log_probs")
                         .check_compute_dtype(input),
                     get_field<"classes">(call).is_none() ? problem.class_count : problem.top_k);
  return problem;
}

// Convert a `Call` (ops/native.py) to a Problem.
inline Problem parse_evaluation_call(py::handle call, dlpack::DeviceType device_type) {
  const Tensor input(get_field<"input">(call), "input");
  Problem problem = create_problem(input, get_field<"code">(call), device_type);
  const py::object options = get_field<"options">(call);
  parse_options(options, problem);
  const auto parse_optional = [&](py::handle object, const char* name, auto callback) {
    if (!object.is_none()) callback(input.parse_on_same_device(object, name));
  };
  parse_optional(get_field<"target">(call), "target", [&](const Tensor& target) {
    if (target.dtype == DType::kInt64) {
      problem.target = target.to_view(input);
    } else {
      problem.soft_target = target.check_compute_dtype(input).to_view(input, problem.class_count);
    }
  });
  parse_optional(get_field<"weight">(call), "weight", [&](const Tensor& weight) {
    const DType dtype = input.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
    problem.class_weights = weight.to_array<void>(dtype, {problem.class_count});
  });
  const bool has_weighted_smoothing = problem.class_weights && problem.label_smoothing > 0;
  check_argument(
      !problem.nodes || !(problem.soft_target || has_weighted_smoothing || problem.top_k > 1),
      "Expected a dense `code` for a soft `target`, `weight` with `label_smoothing`, or `top_k` > "
      "1, got a trellis");
  const bool supports_linear_code =
      problem.target && problem.activation == Activation::kSoftmax && problem.loss != Loss::kNone &&
      problem.top_k == 1 && problem.decoder == Decoder::kLikelihood &&
      (problem.loss == Loss::kCrossEntropy || !problem.is_soft_or_smoothed());
  check_argument(
      !problem.linear.weight || supports_linear_code,
      "A `LinearCode` requires class indices as `target`, a softmax `loss`, `top_k` = 1 and "
      "the likelihood `decoder`, and allows `label_smoothing` only with cross-entropy; got ",
      py::handle(options));

  const bool is_per_row = problem.reduction == Reduction::kNone;
  const auto to_loss_view = [&](const Tensor& loss) {
    if (is_per_row) return loss.check_compute_dtype(input).to_view(input);
    loss.check_condition(loss.check_compute_dtype(input).ndim == 0, "be a scalar");
    return View{loss.data, loss.dtype};
  };
  const py::object results = get_field<"results">(call);
  parse_optional(get_field<"loss">(results), "loss", [&](const Tensor& loss) {
    (is_per_row ? problem.row_losses : problem.reduced_loss) = to_loss_view(loss);
  });
  parse_optional(get_field<"classes">(results), "classes", [&](const Tensor& classes) {
    classes.check_condition(classes.dtype == DType::kInt64 && classes.is_dense(true),
                            "be contiguous int64");
    problem.decoded_classes = static_cast<int64_t*>(classes.to_view(input).data);
  });
  parse_optional(get_field<"totals">(results), "totals", [&](const Tensor& totals) {
    problem.totals = totals.to_array<double>(DType::kFloat64, {kTotalCount});
  });
  problem.gradient = parse_input_gradient(get_field<"gradient">(call), input);
  parse_optional(get_field<"upstream">(call), "upstream",
                 [&](const Tensor& upstream) { problem.upstream = to_loss_view(upstream); });
  parse_optional(get_field<"divisor">(call), "divisor", [&](const Tensor& divisor) {
    problem.divisor = divisor.to_array<double>(DType::kFloat64, {});
  });
  return problem;
}

// Define the Python function `name(call, backend_options)` with METH_FASTCALL. This bypasses
// pybind11's overload dispatch, whose microseconds of overhead are significant for small batches.
template <void (*function)(py::handle call, py::handle backend_options)>
void define_fastcall_function(py::module_& module, const char* name) {
  constexpr auto call_function =
      +[](PyObject*, PyObject* const* arguments, Py_ssize_t argument_count) -> PyObject* {
    try {
      check_argument(argument_count == 2,
                     "Expected 2 positional arguments (`call`, `backend_options`), got ",
                     argument_count);
      function(arguments[0], arguments[1]);
      Py_RETURN_NONE;
    } catch (const std::exception&) {
      py::detail::try_translate_exceptions();
      return nullptr;
    }
  };
  static PyMethodDef methods[] = {
      {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call_function)), METH_FASTCALL},
      {}};
  if (PyModule_AddFunctions(module.ptr(), methods) != 0) throw py::error_already_set();
}

}  // namespace occ
