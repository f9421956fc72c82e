// The group of threads that processes one row. All threads of a block must make the same calls in
// the same order.
#pragma once

#include "cuda/plan.h"
#include "rows/row.h"

namespace occ {

#ifdef __CUDACC__
OCC_INLINE char* get_shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}
#endif

// Return `x` through an optimization barrier, so that the compiler cannot hoist dependent values
// out of a loop into registers.
OCC_INLINE int prevent_hoisting(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

struct ThreadGroup {
  int size, lane;

  OCC_INLINE explicit ThreadGroup(int size) : size(size), lane(threadIdx.x & (size - 1)) {}

  // Synchronize the group, and make each thread's writes visible to the others.
  OCC_INLINE void sync() const {
    if (size > kWarpSize) {
      __syncthreads();
    } else if (size > 1) {
      __syncwarp();
    }
  }

  // Reduce `x` across the group in a deterministic order, and return the result to every thread.
  template <class T, class Combine>
  OCC_INLINE T all_reduce(T x, Combine combine) const {
    if (size == 1) return x;
    x = reduce_warp(x, size, combine);
    if (size <= kWarpSize) return x;
    T* warp_results = reinterpret_cast<T*>(get_shared_memory());
    if (lane % kWarpSize == 0) warp_results[lane / kWarpSize] = x;
    __syncthreads();
    x = warp_results[lane & (size / kWarpSize - 1)];
    __syncthreads();  // finish the reads before the next call overwrites `warp_results`
    return reduce_warp(x, size / kWarpSize, combine);
  }

  template <class T, class Combine>
  OCC_INLINE static T reduce_warp(T x, int lane_count, Combine combine) {
#pragma unroll
    for (int lane_mask = 1; lane_mask < kWarpSize; lane_mask *= 2) {
      if (lane_mask >= lane_count) break;
      x = combine(x, __shfl_xor_sync(0xffffffff, x, lane_mask));
    }
    return x;
  }

  template <class T>
  OCC_INLINE T reduce_sum(T x) const {
    return all_reduce(x, [](T a, T b) { return a + b; });
  }

  template <class T>
  OCC_INLINE T reduce_max(T x) const {
    return all_reduce(x, [](T a, T b) { return maximum(a, b); });
  }

  template <class T>
  OCC_INLINE T reduce_min(T x) const {
    return all_reduce(x, [](T a, T b) { return minimum(a, b); });
  }

  // Call `visit` with this thread's indices in [0, count), and call `flush` as rows/row.h
  // specifies.
  template <class Visitor, class Flush>
  OCC_INLINE void for_each_strided(int count, Visitor visit, Flush flush) const {
    int i = lane;
    do {
#pragma unroll 1
      for (int visited_count = 0; visited_count < kFlushInterval && i < count;
           ++visited_count, i += size) {
        visit(i);
      }
      flush();
    } while (i < count);
  }
};

}  // namespace occ
