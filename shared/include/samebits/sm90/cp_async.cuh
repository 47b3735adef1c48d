// cp.async: a thread's own asynchronous copies from global to shared memory. Ampere has them too.
#pragma once

#include "samebits/sm90/smem.cuh"

namespace samebits::sm90 {

// Where a copy is cached. Only 16 bytes can bypass L1.
enum class CacheOp { kAlways, kGlobal };

template <int kBytes>
constexpr CacheOp kDefaultCacheOp = kBytes == 16 ? CacheOp::kGlobal : CacheOp::kAlways;

#define SAMEBITS_CP_ASYNC(before, after, ...)                                                      \
  static_assert(kBytes == 16 || (kCache == CacheOp::kAlways && (kBytes == 4 || kBytes == 8)));     \
  if constexpr (kCache == CacheOp::kGlobal) {                                                      \
    asm volatile(before "cp.async.cg.shared.global [%0], [%1], %2" after::__VA_ARGS__ : "memory"); \
  } else {                                                                                         \
    asm volatile(before "cp.async.ca.shared.global [%0], [%1], %2" after::__VA_ARGS__ : "memory"); \
  }

template <int kBytes, CacheOp kCache = kDefaultCacheOp<kBytes>>
__device__ __forceinline__ void cp_async(void* target, const void* source) {
  SAMEBITS_CP_ASYNC("", ";", "r"(smem_address(target)), "l"(source), "n"(kBytes))
}

// Unless `valid`, it reads nothing and writes zeros.
template <int kBytes, CacheOp kCache = kDefaultCacheOp<kBytes>>
__device__ __forceinline__ void cp_async_zfill(void* target, const void* source, bool valid){
    SAMEBITS_CP_ASYNC("{.reg .pred p; setp.eq.b32 p, %3, 0;", ", p;}", "r"(smem_address(target)),
                      "l"(source), "n"(kBytes), "r"(int{valid}))}
#undef SAMEBITS_CP_ASYNC

// Makes a group of the copies that this thread has started since the last one.
__device__ __forceinline__ void cp_async_commit() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's groups but the latest kPending.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace samebits::sm90
