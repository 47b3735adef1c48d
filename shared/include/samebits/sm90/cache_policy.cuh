// L2 cache policies for loads and cp.async. Ampere has them too.
#pragma once

#include "samebits/sm90/smem.cuh"

namespace samebits::sm90 {

// For data that is read once: its lines leave the L2 cache before any others.
__device__ __forceinline__ uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// What a copy with no policy gets, for a choice at run time.
__device__ __forceinline__ uint64_t evict_normal_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// As cp_async<16>.
__device__ __forceinline__ void cp_async_with_policy(void* target, const void* source,
                                                     uint64_t policy) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(smem_address(target)),
      "l"(source), "l"(policy)
      : "memory");
}

// As cp_async_zfill<16>.
__device__ __forceinline__ void cp_async_zfill_with_policy(void* target, const void* source,
                                                           bool valid, uint64_t policy) {
  asm volatile(
      "{.reg .pred p; setp.eq.b32 p, %2, 0;"
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3;}" ::"r"(
          smem_address(target)),
      "l"(source), "r"(int{valid}), "l"(policy)
      : "memory");
}

__device__ __forceinline__ float4 load_with_policy(const float4* source, uint64_t policy) {
  float4 four;
  asm volatile("ld.global.L2::cache_hint.v4.f32 {%0, %1, %2, %3}, [%4], %5;"
               : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
               : "l"(source), "l"(policy));
  return four;
}

}  // namespace samebits::sm90
