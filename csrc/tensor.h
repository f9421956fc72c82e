// Metadata of a torch tensor, and its validated conversion to a View or a raw array.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string>

#include "dlpack.h"
#include "problem.h"

namespace occ {

namespace py = pybind11;

inline std::string format_value(const char* text) { return text; }
inline std::string format_value(int64_t value) { return std::to_string(value); }
inline std::string format_value(py::handle object) { return py::repr(object); }

inline std::string format_value(DType dtype) {
  constexpr const char* kNames[] = {"float32", "float64", "bfloat16", "float16", "int32", "int64"};
  return kNames[int(dtype)];
}

inline std::string format_value(dlpack::Device device) {
  if (device.type == dlpack::kCpu) return "cpu";
  if (device.type == dlpack::kCuda) return "cuda:" + std::to_string(device.index);
  return "DLPack device type " + std::to_string(device.type);
}

template <class T>
std::string format_value(std::span<T> values) {
  std::string text;
  for (const auto& value : values) text += (text.empty() ? "" : ", ") + format_value(value);
  return "(" + text + ")";
}

template <class... Values>
[[noreturn, gnu::cold, gnu::noinline]] void throw_invalid_argument(Values... message) {
  throw std::invalid_argument((format_value(message) + ...));
}

// Throw std::invalid_argument unless `condition` is true. `message` is formatted only on failure.
template <class... Values>
void check_argument(bool condition, Values... message) {
  if (!condition) throw_invalid_argument(message...);
}

inline const dlpack::ExchangeApi* torch_api;
inline PyTypeObject* torch_tensor_type;

inline void load_torch_api() {
  const auto tensor_type = py::module_::import("torch").attr("Tensor");
  torch_api = tensor_type.attr("__dlpack_c_exchange_api__").cast<py::capsule>();
  while (torch_api && torch_api->major_version != dlpack::kMajorVersion) {
    torch_api = torch_api->previous_api;
  }
  check_argument(torch_api && torch_api->get_tensor_view,
                 "`torch.Tensor.__dlpack_c_exchange_api__` does not support DLPack major version ",
                 dlpack::kMajorVersion);
  // Leak this reference: it is needed until the interpreter exits.
  torch_tensor_type = reinterpret_cast<PyTypeObject*>(py::object(tensor_type).release().ptr());
}

class Tensor {
 public:
  const char* name;
  dlpack::Device device;
  char* data;
  DType dtype;
  int ndim;
  int64_t shape[3], strides[3];

  Tensor(py::handle tensor, const char* name) : name(name) {
    const char* type_name = Py_TYPE(tensor.ptr())->tp_name;
    check_argument(PyObject_TypeCheck(tensor.ptr(), torch_tensor_type), "Expected `", name,
                   "` to be a tensor, got ", type_name);
    dlpack::Tensor view;
    const bool has_view = torch_api->get_tensor_view(tensor.ptr(), &view) == 0;
    if (!has_view) PyErr_Clear();
    check_argument(has_view, "Expected `", name,
                   "` to be a strided tensor in device memory, got a ", type_name,
                   " that DLPack cannot export");
    check_argument(view.ndim <= 3, "Expected `", name, "` to have at most 3 dimensions, got ",
                   view.ndim);
    device = view.device;
    if (device.type != dlpack::kCuda) device.index = 0;
    if (device.type == dlpack::kPinnedCpu) device.type = dlpack::kCpu;
    data = view.data + view.byte_offset;
    dtype = parse_dtype(view);
    ndim = view.ndim;
    std::copy_n(view.shape, ndim, shape);
    std::copy_n(view.strides, ndim, strides);
    check_condition(data || std::count(shape, shape + ndim, 0), "have a non-null data pointer");
  }

  // Throw std::invalid_argument, with `requirement` and this tensor's metadata in the message,
  // unless `condition` is true.
  template <class... Values>
  void check_condition(bool condition, Values... requirement) const {
    check_argument(condition, "Expected `", name, "` to ", requirement..., ", got dtype ", dtype,
                   ", shape ", std::span(shape, ndim), " and strides ", std::span(strides, ndim),
                   " on ", device);
  }

  // Parse another tensor argument, which must be on the same device as this one.
  Tensor parse_on_same_device(py::handle object, const char* argument_name) const {
    const Tensor other(object, argument_name);
    other.check_condition(other.device == device, "be on ", device);
    return other;
  }

  bool has_shape(std::initializer_list<int64_t> sizes) const {
    return std::equal(sizes.begin(), sizes.end(), shape, shape + ndim);
  }

  // Return whether the elements are non-overlapping and dense: in row-major order if
  // `requires_row_major` is true, and otherwise in any order of dimensions.
  bool is_dense(bool requires_row_major) const {
    for (int dim = 0; dim < ndim; ++dim) {
      int64_t expected_stride = 1;
      for (int other_dim = 0; other_dim < ndim; ++other_dim) {
        if (shape[other_dim] == 0) return true;
        const bool has_equal_stride = strides[other_dim] == strides[dim];
        const bool is_inner = requires_row_major || has_equal_stride
                                  ? other_dim > dim
                                  : strides[other_dim] < strides[dim];
        if (is_inner) expected_stride *= shape[other_dim];
      }
      if (shape[dim] > 1 && strides[dim] != expected_stride) return false;
    }
    return true;
  }

  // Return whether this is a matrix whose rows are contiguous and may be followed by padding.
  bool is_padded() const { return ndim == 2 && strides[1] == 1 && strides[0] >= shape[1]; }

  template <class T>
  T* to_array(DType expected_dtype, std::initializer_list<int64_t> expected_shape) const {
    check_condition(dtype == expected_dtype, "have dtype ", expected_dtype);
    check_condition(has_shape(expected_shape) && is_dense(true), "be contiguous with shape ",
                    std::span(expected_shape.begin(), expected_shape.size()));
    return reinterpret_cast<T*>(data);
  }

  // Return a View with one value per row of `input`, or with `column_count` values per row along
  // dimension 1.
  View to_view(const Tensor& input, int64_t column_count = -1) const {
    const bool has_columns = column_count >= 0, has_spatial_dim = input.ndim == 3;
    int64_t expected_shape[3] = {input.shape[0]};
    int expected_ndim = 1;
    if (has_columns) expected_shape[expected_ndim++] = column_count;
    if (has_spatial_dim) expected_shape[expected_ndim++] = input.shape[2];
    check_condition(ndim == expected_ndim && shape[0] == input.shape[0] &&
                        (!has_columns || shape[1] == column_count) &&
                        (!has_spatial_dim || shape[ndim - 1] == input.shape[2]),
                    "have shape ", std::span(expected_shape, expected_ndim));
    View view{data, dtype, has_columns ? strides[1] : 0, strides[0]};
    if (has_spatial_dim && input.shape[2] > 1) {
      view.row_stride = strides[ndim - 1];
      view.outer_stride = strides[0];
      if (view.outer_stride != input.shape[2] * view.row_stride) view.inner_size = input.shape[2];
    }
    return view;
  }

  // Throw unless the dtype is floating-point and has the same compute dtype as `input`.
  const Tensor& check_compute_dtype(const Tensor& input) const {
    const bool expects_float64 = input.dtype == DType::kFloat64;
    check_condition(dtype < DType::kInt32 && (dtype == DType::kFloat64) == expects_float64,
                    "have dtype ", expects_float64 ? "float64" : "float32, bfloat16 or float16");
    return *this;
  }

 private:
  DType parse_dtype(const dlpack::Tensor& view) const {
    const int bit_count = view.type_bits;
    if (view.type_code == dlpack::kBFloat) return DType::kBFloat16;
    if (view.type_code == dlpack::kFloat) {
      return bit_count == 16   ? DType::kFloat16
             : bit_count == 32 ? DType::kFloat32
                               : DType::kFloat64;
    }
    check_argument(view.type_code == dlpack::kInt && bit_count >= 32, "Expected `", name,
                   "` to have a floating-point, int32 or int64 dtype, got DLPack type code ",
                   int(view.type_code), " with ", bit_count, " bits");
    return bit_count == 32 ? DType::kInt32 : DType::kInt64;
  }
};

}  // namespace occ
