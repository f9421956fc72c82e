// Kernel selection and launch. The including file must first define `Gpu`: runtime.cu does so for
// hardware, and the tests for emulation.
#pragma once

#include "cuda/gpu.h"
#include "cuda/kernels.h"
#include "cuda/top_k.h"

namespace occ {

using Kernel = void (*)(Problem, LaunchPlan, Workspace*, bool);

template <class Format>
Kernel select_kernel(const Problem& problem, Strategy strategy) {
  using T = typename StreamedReader<Format>::Scalar;
  if (problem.top_k_classes) {
    return problem.packed_codebook ? rank_rows<StagedBatch<T, Strategy::kCoded>>
                                   : rank_rows<StreamedBatch<Format>>;
  }
  if constexpr (sizeof(T) == 4) {
    if (strategy == Strategy::kRegisterTile) return evaluate_rows<RegisterBatch<Format>>;
    if (strategy == Strategy::kStreamed && has_default_options(problem)) {
      return evaluate_rows<StreamedBatch<Format, true>>;
    }
    if (strategy == Strategy::kSmallCode) {
      if (has_default_options(problem) && problem.output_count <= kMaxSpecializedOutputCount) {
        return evaluate_rows<StagedBatch<T, Strategy::kSmallCode, true>>;
      }
      return evaluate_rows<StagedBatch<T, Strategy::kSmallCode>>;
    }
  }
  if (strategy == Strategy::kStaged) return evaluate_rows<StagedBatch<T, Strategy::kStaged>>;
  if (strategy == Strategy::kCoded) return evaluate_rows<StagedBatch<T, Strategy::kCoded>>;
  if (strategy == Strategy::kTrellis) return evaluate_rows<StagedBatch<T, Strategy::kTrellis>>;
  return evaluate_rows<StreamedBatch<Format>>;
}

inline Kernel select_kernel(const Problem& problem, Strategy strategy) {
  const DType dtype = problem.input.dtype;
  if (dtype == DType::kBFloat16) return select_kernel<BFloat16>(problem, strategy);
  if (dtype == DType::kFloat16) return select_kernel<Float16>(problem, strategy);
  if (dtype == DType::kFloat64) return select_kernel<NativeFormat<double>>(problem, strategy);
  return select_kernel<NativeFormat<float>>(problem, strategy);
}

void evaluate_on_gpu(const Problem& problem, bool has_unit_gradient, void* stream,
                     const std::function<void*(size_t)>& allocate) {
  const Gpu gpu(problem.device, stream);
  const LaunchPlan block_plan = plan_block(problem);
  const Kernel kernel = select_kernel(problem, block_plan.strategy);
  const LaunchPlan plan = plan_grid(
      problem, block_plan,
      gpu.get_max_resident_blocks(kernel, block_plan.thread_count, block_plan.shared_bytes));
  const size_t workspace_bytes = Workspace::get_byte_count(plan);
  auto* workspace = static_cast<Workspace*>(workspace_bytes ? allocate(workspace_bytes) : nullptr);
  const bool is_float64 = problem.input.dtype == DType::kFloat64;
  if (plan.prepare_block_count) {
    gpu.launch_kernel(is_float64 ? prepare_workspace<double> : prepare_workspace<float>,
                      plan.prepare_block_count, kThreadsPerBlock, kReduceScratchBytes, problem,
                      workspace);
  }
  gpu.launch_kernel(kernel, plan.block_count, plan.thread_count, plan.shared_bytes, problem, plan,
                    workspace, has_unit_gradient);
}

}  // namespace occ
