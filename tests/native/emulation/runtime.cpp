// Replacement for csrc/cuda/runtime.cu that runs the CUDA kernels on the CPU, with one host thread
// per CUDA thread. Only operations that order memory on a GPU create happens-before edges for
// ThreadSanitizer.
#include <atomic>
#include <cstdint>
#include <cstring>
#include <deque>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace occ {

class Barrier {
 public:
  explicit Barrier(unsigned thread_count) : thread_count_(thread_count) {}

  template <bool kOrdersMemory>
  void wait() {
    constexpr auto kWriteOrder =
        kOrdersMemory ? std::memory_order_acq_rel : std::memory_order_relaxed;
    constexpr auto kReadOrder =
        kOrdersMemory ? std::memory_order_acquire : std::memory_order_relaxed;
    const unsigned generation = arrival_count_.fetch_add(1, kWriteOrder) / thread_count_;
    while (arrival_count_.load(kReadOrder) / thread_count_ == generation) std::this_thread::yield();
  }

 private:
  const unsigned thread_count_;
  std::atomic<unsigned> arrival_count_ = 0;
};

struct Warp {
  Barrier memory_barrier{32}, shuffle_barrier{32};
  std::atomic<uint64_t> slots[2][32];  // double-buffered: one barrier per shuffle
};

struct Block {
  Block(int thread_count, int shared_bytes)
      : barrier(thread_count), warps(thread_count / 32), shared_memory(shared_bytes, char(0xff)) {}

  Barrier barrier;
  std::vector<Warp> warps;
  std::vector<char> shared_memory;  // exactly `shared_bytes` long, initialized to NaN
};

struct Dimension {
  unsigned x;
};

thread_local Dimension threadIdx, blockIdx, blockDim, gridDim;
thread_local Block* current_block;
thread_local unsigned shuffle_count;
std::atomic<unsigned> fence_count, launch_count;

char* get_shared_memory() { return current_block->shared_memory.data(); }
void __syncthreads() { current_block->barrier.wait<true>(); }
void __syncwarp() { current_block->warps[threadIdx.x / 32].memory_barrier.wait<true>(); }
void __threadfence() { fence_count.fetch_add(1, std::memory_order_acq_rel); }
int __ffs(uint32_t bits) { return __builtin_ffs(bits); }

unsigned atomicAdd(unsigned* counter, unsigned x) {
  return __atomic_fetch_add(counter, x, __ATOMIC_RELAXED);
}

template <class T>
T __shfl_xor_sync(unsigned, T x, int lane_mask) {
  Warp& warp = current_block->warps[threadIdx.x / 32];
  auto& slots = warp.slots[shuffle_count++ % 2];
  uint64_t bits = 0;
  memcpy(&bits, &x, sizeof x);
  slots[threadIdx.x % 32].store(bits, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);  // not modeled by ThreadSanitizer
  warp.shuffle_barrier.wait<false>();
  std::atomic_thread_fence(std::memory_order_seq_cst);
  bits = slots[threadIdx.x % 32 ^ lane_mask].load(std::memory_order_relaxed);
  memcpy(&x, &bits, sizeof x);
  return x;
}

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct Gpu {
  Gpu(int, void*) {}

  // Return a small limit, so that blocks loop over several tiles even for small inputs.
  template <class Kernel>
  int get_max_resident_blocks(Kernel, int thread_count, int) const {
    return (384 + thread_count - 1) / thread_count;
  }

  template <class... Arguments>
  void launch_kernel(void (*kernel)(Arguments...), int block_count, int thread_count,
                     int shared_bytes, Arguments... arguments) const {
    if (block_count < 1 || thread_count % 32 || thread_count > 1024 || shared_bytes > 48 << 10) {
      throw std::runtime_error(
          "Invalid launch configuration: block_count=" + std::to_string(block_count) +
          ", thread_count=" + std::to_string(thread_count) +
          ", shared_bytes=" + std::to_string(shared_bytes));
    }
    ++launch_count;
    std::deque<Block> grid;
    std::vector<std::jthread> host_threads;
    for (unsigned block_index = 0; block_index < unsigned(block_count); ++block_index) {
      Block* grid_block = &grid.emplace_back(thread_count, shared_bytes);
      for (unsigned thread_index = 0; thread_index < unsigned(thread_count); ++thread_index) {
        host_threads.emplace_back([=] {
          threadIdx = {thread_index}, blockIdx = {block_index};
          blockDim = {unsigned(thread_count)}, gridDim = {unsigned(block_count)};
          current_block = grid_block;
          kernel(arguments...);
        });
      }
    }
  }
};

}  // namespace occ

#include "cuda/launch.h"

const occ::dlpack::DeviceType occ::kGpuDeviceType = occ::dlpack::kCpu;

std::string occ::probe_gpu(int) { return ""; }

extern "C" __attribute__((visibility("default"))) unsigned get_launch_count() {
  return occ::launch_count;
}
