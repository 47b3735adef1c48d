// Warp specialisation: finding a warpgroup's role, its registers, and barriers for part of a CTA.
#pragma once

#include <cstdint>

namespace samebits::sm90 {

constexpr int kWarpgroupThreads = 128, kWarpgroupWarps = 4;

// Tells the compiler that all lanes hold the same value, so that it uses uniform registers and
// branches.
__device__ __forceinline__ int warp_uniform(int value) { return __shfl_sync(~0u, value, 0); }

// True in one lane of a whole warp, and always the same one. Unlike a test of the lane's index, it
// lets the compiler issue a TMA copy without a loop over the lanes.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// threadIdx.x, hidden from the optimiser. In a long kernel, it would hoist every address that
// depends on the index out of the loops, and then spill.
__device__ __forceinline__ uint32_t opaque_thread_index() {
  uint32_t index = threadIdx.x;
  asm volatile("" : "+r"(index));
  return index;
}

// Takes each thread of the warpgroup from kFrom registers, as launched, to kTo. An increase waits
// until other warpgroups have given up enough.
template <int kFrom, int kTo>
__device__ __forceinline__ void warpgroup_reg_realloc() {
  static_assert(kTo % 8 == 0 && kTo >= 24 && kTo <= 256);
  if constexpr (kTo > kFrom) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kTo));
  if constexpr (kTo < kFrom) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kTo));
}

// Waits for kThreads threads at barrier `id`, from 1 to 15: __syncthreads has 0.
template <int kThreads>
__device__ __forceinline__ void named_barrier_sync(uint32_t id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

// Warpgroup w uses named barrier w + 1.
__device__ __forceinline__ void warpgroup_sync() {
  named_barrier_sync<kWarpgroupThreads>(threadIdx.x / kWarpgroupThreads + 1);
}

}  // namespace samebits::sm90
