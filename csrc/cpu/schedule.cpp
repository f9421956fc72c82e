#include "cpu/schedule.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <stdexcept>

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

#include "cpu/kernel.h"
#include "rows/evaluate.h"

namespace occ {
namespace {

// Sums are computed per block of about this much work, then added in block order. Blocks depend
// only on the shape, so results are bitwise identical for any thread count.
constexpr int64_t kWorkPerBlock = 1 << 14;
constexpr int64_t kMinWorkPerThread = 1 << 14;
constexpr int64_t kTargetsPerBlock = 1 << 14;
constexpr int kFixedWorkPerRow = 8;

struct InstructionSet {
  const char* name;
  const Kernel& kernel;
  const ranking::Kernel& ranking_kernel;
  bool is_supported;
};

const std::vector<InstructionSet> kInstructionSets = [] {
#ifdef __x86_64__
  __builtin_cpu_init();
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi2");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  return std::vector<InstructionSet>{{"avx512", kAvx512, ranking::kAvx512, has_avx512},
                                     {"avx2", kAvx2, ranking::kAvx2, has_avx2},
                                     {"sse2", kBaseline, ranking::kBaseline, true}};
#elif defined(__aarch64__)
  return std::vector<InstructionSet>{{"neon", kBaseline, ranking::kBaseline, true}};
#else
  return std::vector<InstructionSet>{{"baseline", kBaseline, ranking::kBaseline, true}};
#endif
}();

std::atomic<const InstructionSet*> active_instruction_set =
    &*std::find_if(kInstructionSets.begin(), kInstructionSets.end(),
                   [](const auto& instruction_set) { return instruction_set.is_supported; });

// OpenMP worker threads do not exist in a forked child, which would deadlock waiting for them.
bool is_forked_child = false;
[[maybe_unused]] const int atfork_status =
    pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });

// Enables flush-to-zero in its scope. Squares of small probabilities are subnormal, which is up to
// 100 times slower on some processors.
struct FlushSubnormals {
#ifdef __SSE2__
  const unsigned saved_csr = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved_csr | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_csr); }
#endif
};

struct alignas(kScratchAlignment) CacheLine {
  char bytes[kScratchAlignment];
};

// Return the sum of `task(begin, end, worker)` over the blocks of rows, added in block order.
template <class Task>
auto sum_blocks(int64_t row_count, int64_t rows_per_block, int worker_count, Task task) {
  const int64_t block_count = (row_count + rows_per_block - 1) / rows_per_block;
  const auto process_blocks = [&](int worker, auto store_result) {
    [[maybe_unused]] const FlushSubnormals flush_guard;
    for (int64_t block = block_count * worker / worker_count;
         block < block_count * (worker + 1) / worker_count; ++block) {
      store_result(block, task(block * rows_per_block,
                               std::min(row_count, (block + 1) * rows_per_block), worker));
    }
  };
  decltype(task(0, 0, 0)) total{};
  if (worker_count == 1 || block_count == 1) {
    worker_count = 1;
    process_blocks(0, [&](int64_t, const auto& result) { total += result; });
    return total;
  }
  std::vector<decltype(total)> results(block_count);
#pragma omp parallel for num_threads(worker_count) schedule(static, 1)
  for (int worker = 0; worker < worker_count; ++worker) {
    process_blocks(worker, [&](int64_t block, const auto& result) { results[block] = result; });
  }
  for (const auto& result : results) total += result;
  return total;
}

// Return the sum of the rows' class weights. Throws std::out_of_range for an invalid target.
double scan_targets(const Kernel& kernel, const Problem& problem, int worker_count) {
  const auto [weight_sum, invalid_count] = sum_blocks(
      problem.row_count, kTargetsPerBlock, worker_count,
      [&](int64_t begin, int64_t end, int) { return kernel.scan_targets(problem, begin, end); });
  for (int64_t row = 0; invalid_count > 0 && row < problem.row_count; ++row) {
    const int64_t label = *problem.target.get_row_pointer<int64_t>(row);
    if (label != problem.ignore_index && !problem.is_valid_class(label)) {
      throw std::out_of_range("target " + std::to_string(label) + " is out of bounds for " +
                              std::to_string(problem.class_count) + " classes");
    }
  }
  return weight_sum;
}

int64_t estimate_row_work(const Problem& problem) {
  if (problem.linear.weight) return int64_t{problem.class_count} * (1 + problem.output_count / 16);
  return kFixedWorkPerRow + problem.output_count +
         (problem.packed_codebook ? problem.class_count : 2 * problem.node_count);
}

BatchSums evaluate_rows(const Kernel& kernel, const Problem& problem, int64_t rows_per_block,
                        int worker_count, double divisor) {
  const size_t cache_line_count = kernel.get_scratch_bytes(problem) / sizeof(CacheLine) + 2;
  const std::unique_ptr<CacheLine[]> scratch(new CacheLine[cache_line_count * worker_count]);
  return sum_blocks(problem.row_count, rows_per_block, worker_count,
                    [&](int64_t begin, int64_t end, int worker) {
                      prefault_pages(problem.gradient ? problem.gradient : problem.log_probs,
                                     problem.row_count, begin, end);
                      return kernel.evaluate_range(problem, begin, end, divisor,
                                                   &scratch[cache_line_count * worker]);
                    });
}

void* reserve_scratch(size_t byte_count) {
  // Reuse the buffer across calls, because page faults would cost more than the computation of a
  // small layer.
  thread_local std::unique_ptr<CacheLine[]> scratch;
  thread_local size_t capacity = 0;
  const size_t cache_line_count = byte_count / sizeof(CacheLine) + 1;
  if (cache_line_count > capacity) {
    scratch.reset();
    capacity = 0;
    scratch.reset(new CacheLine[cache_line_count]);
    capacity = cache_line_count;
  }
  return scratch.get();
}

BatchSums evaluate_linear(const Kernel& kernel, const Problem& problem, int worker_count,
                          double divisor) {
  void* scratch = reserve_scratch(kernel.get_linear_scratch_bytes(problem, worker_count));
  return kernel.evaluate_linear(problem, worker_count, divisor, scratch);
}

int count_workers(int64_t max_useful_workers, int thread_count) {
  if (is_forked_child) return 1;
  return int(std::clamp<int64_t>(max_useful_workers, 1, std::max(thread_count, 1)));
}

}  // namespace

void prefault_pages([[maybe_unused]] const View& result, [[maybe_unused]] int64_t row_count,
                    [[maybe_unused]] int64_t begin, [[maybe_unused]] int64_t end) {
#ifdef MADV_POPULATE_WRITE
  constexpr uintptr_t kPrefaultBytes = 1 << 20,
                      kMinBytes = 32 << 20;  // malloc reuses smaller buffers
  if (!result || result.column_stride != 1 || !result.has_uniform_stride(0, row_count)) {
    return;
  }
  const uintptr_t start = reinterpret_cast<uintptr_t>(result.data);
  const uintptr_t row_bytes = result.row_stride * get_element_size(result.dtype);
  if (row_count * row_bytes < kMinBytes) return;
  const auto get_unit_index = [&](int64_t row) {
    return (start + row * row_bytes + kPrefaultBytes - 1) / kPrefaultBytes;
  };
  const uintptr_t first_unit = get_unit_index(begin),
                  end_unit = std::min(get_unit_index(end), get_unit_index(row_count) - 1);
  if (first_unit < end_unit) {
    madvise(reinterpret_cast<void*>(first_unit * kPrefaultBytes),
            (end_unit - first_unit) * kPrefaultBytes, MADV_POPULATE_WRITE);
  }
#endif
}

void ParallelFor::run_tasks(int task_count, const void* task,
                            void (*invoke_task)(const void*, int, int)) const {
  const int worker_count = std::min(worker_count_, task_count);
#pragma omp parallel for num_threads(worker_count_) schedule(static, 1) if (worker_count > 1)
  for (int worker = 0; worker < worker_count; ++worker) {
    [[maybe_unused]] const FlushSubnormals flush_guard;
    for (int i = task_count * worker / worker_count; i < task_count * (worker + 1) / worker_count;
         ++i) {
      invoke_task(task, i, worker);
    }
  }
}

std::vector<std::string> get_instruction_sets() {
  std::vector<std::string> names;
  for (const auto& instruction_set : kInstructionSets) names.push_back(instruction_set.name);
  return names;
}

std::string get_instruction_set() { return active_instruction_set.load()->name; }

void select_instruction_set(const std::string& name) {
  std::string supported_names;
  for (const auto& instruction_set : kInstructionSets) {
    if (!instruction_set.is_supported) continue;
    if (name == instruction_set.name) return active_instruction_set.store(&instruction_set);
    supported_names += (supported_names.empty() ? "" : ", ") + std::string(instruction_set.name);
  }
  throw std::invalid_argument(
      "Expected the CPU instruction set to be one that this processor supports (" +
      supported_names + "), got '" + name + "'");
}

int64_t estimate_work(const Problem& problem) {
  return problem.row_count * estimate_row_work(problem);
}

void evaluate_on_cpu(const ranking::Query& query, int thread_count) {
  const ranking::Kernel& kernel = active_instruction_set.load()->ranking_kernel;
  const int worker_count = count_workers(query.estimate_work() / kMinWorkPerThread, thread_count);
  kernel.evaluate(query, worker_count,
                  reserve_scratch(kernel.get_scratch_bytes(query, worker_count)));
}

void evaluate_on_cpu(const Problem& problem, int thread_count) {
  const Kernel& kernel = active_instruction_set.load()->kernel;
  const int64_t rows_per_step = kernel.get_rows_per_step(problem);
  const int64_t rows_per_block =
      (kWorkPerBlock / estimate_row_work(problem) / rows_per_step + 1) * rows_per_step;
  const int64_t max_useful_workers =
      std::min(estimate_work(problem) / kMinWorkPerThread,
               problem.linear.weight ? problem.class_count
                                     : (problem.row_count + rows_per_block - 1) / rows_per_block);
  const int worker_count = count_workers(max_useful_workers, thread_count);
  const double weight_sum = problem.target ? scan_targets(kernel, problem, worker_count) : 0;
  const double loss_divisor = compute_divisor(problem, weight_sum);
  if (problem.divisor && !problem.upstream) *problem.divisor = loss_divisor;

  const BatchSums sums =
      problem.linear.weight
          ? evaluate_linear(kernel, problem, worker_count, loss_divisor)
          : evaluate_rows(kernel, problem, rows_per_block, worker_count, loss_divisor);
  for (int sum_index = 0; sum_index < kSumCount; ++sum_index) {
    if (problem.input.dtype == DType::kFloat64) {
      write_sum<double>(problem, sum_index, sums.values[sum_index], loss_divisor);
    } else {
      write_sum<float>(problem, sum_index, sums.values[sum_index], loss_divisor);
    }
  }
}

}  // namespace occ
