// The Python module occ_lightning._cuda.
#include "bindings.h"
#include "cuda/gpu.h"

namespace occ {
namespace {

// `backend_options` is a tuple of `has_unit_gradient` and an allocator. The flag is true if the
// gradient was precomputed for `upstream == 1`. The allocator takes an element count and returns a
// float64 tensor on the input's device.
template <Problem (*parse_call)(py::handle, dlpack::DeviceType)>
void run_kernel(py::handle call, py::handle backend_options) {
  const Problem problem = parse_call(call, kGpuDeviceType);
  check_argument(problem.top_k_classes || !problem.log_probs,
                 "Expected `classes` to be a tensor for ranking on a GPU, got None");
  const auto option_tuple = backend_options.cast<py::tuple>();
  const bool has_unit_gradient = option_tuple[0].cast<bool>();
  check_argument(problem.divisor || !problem.upstream,
                 "Expected `divisor` to be a tensor when `upstream` is set, got None");
  check_argument(problem.upstream || !has_unit_gradient,
                 "Expected `upstream` to be a tensor when `has_unit_gradient` is True, got None");
  void* stream = nullptr;
  if (torch_api->get_current_stream(kGpuDeviceType, problem.device, &stream) != 0) {
    throw py::error_already_set();
  }
  py::object workspace;  // safe to free: torch reuses it only later on the same stream
  evaluate_on_gpu(problem, has_unit_gradient, stream, [&](size_t byte_count) {
    const int64_t element_count = (byte_count + 7) / 8;
    workspace = option_tuple[1](element_count);
    const Tensor tensor(workspace, "workspace");
    const dlpack::Device expected_device{kGpuDeviceType, problem.device};
    tensor.check_condition(tensor.device == expected_device, "be on ", expected_device);
    return tensor.to_array<void>(DType::kFloat64, {element_count});
  });
}

}  // namespace
}  // namespace occ

PYBIND11_MODULE(_cuda, module) {
  occ::load_torch_api();
  occ::define_fastcall_function<occ::run_kernel<occ::parse_evaluation_call>>(module, "evaluate");
  occ::define_fastcall_function<occ::run_kernel<occ::parse_ranking_call>>(module, "rank");
  module.def("probe", occ::probe_gpu);
}
