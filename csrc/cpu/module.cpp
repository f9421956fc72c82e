// The Python module occ_lightning._cpu.
#include <pybind11/stl.h>

#include <optional>

#include "bindings.h"
#include "cpu/linear/ranking_bindings.h"
#include "cpu/linear/statistics_bindings.h"
#include "cpu/schedule.h"

namespace occ {
namespace {

void evaluate_problem(const Problem& problem, py::handle thread_count_argument) {
  const int thread_count = int(parse_integer(thread_count_argument));
  std::optional<py::gil_scoped_release> gil_release;
  if (estimate_work(problem) >= kMinWorkWithoutGil) gil_release.emplace();
  evaluate_on_cpu(problem, thread_count);
}

template <Problem (*parse_call)(py::handle, dlpack::DeviceType)>
void run_kernel(py::handle call, py::handle thread_count) {
  evaluate_problem(parse_call(call, dlpack::kCpu), thread_count);
}

void run_statistics_kernel(py::handle call, py::handle thread_count) {
  StatisticsQuery query;
  evaluate_problem(parse_statistics_call(call, query), thread_count);
}

}  // namespace
}  // namespace occ

PYBIND11_MODULE(_cpu, module) {
  occ::load_torch_api();
  occ::define_fastcall_function<occ::run_kernel<occ::parse_evaluation_call>>(module, "evaluate");
  occ::define_fastcall_function<occ::run_statistics_kernel>(module, "evaluate_statistics");
  occ::define_fastcall_function<occ::run_kernel<occ::parse_ranking_call>>(module, "rank");
  occ::ranking::define_functions(module);
  module.def("get_instruction_sets", occ::get_instruction_sets);
  module.def("get_instruction_set", occ::get_instruction_set);
  module.def("select_instruction_set", occ::select_instruction_set);
}
