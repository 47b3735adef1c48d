// Named barriers beyond warpgroup.cuh's `named_barrier_sync`. Ids run from 1 to 15.
#pragma once

#include <cstdint>

namespace samebits::sm90 {

// Counts the warp among a barrier's kThreads threads, and doesn't wait.
template <int kThreads>
__device__ __forceinline__ void named_barrier_arrive(uint32_t id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

// For a number of threads, a multiple of 32, that is known only at run time.
__device__ __forceinline__ void named_barrier_sync(uint32_t id, uint32_t threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

}  // namespace samebits::sm90
