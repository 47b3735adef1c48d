// A barrier between two warpgroups at which only one waits, so that the other can run ahead.
#pragma once

#include "samebits/sm90/warpgroup.cuh"

namespace samebits::sm90 {

// Named barrier `id`. The waiter must have passed it before the next signal.
struct Handoff {
  int id;

  __device__ __forceinline__ void signal() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(2 * kWarpgroupThreads) : "memory");
  }

  // It is also a barrier among the waiting warpgroup's own threads.
  __device__ __forceinline__ void wait() const { named_barrier_sync<2 * kWarpgroupThreads>(id); }
};

}  // namespace samebits::sm90
