// A counter in global memory, through which CTAs take turns. Whoever waits must know that those it
// waits for are already running.
#pragma once

namespace samebits::sm90 {

// Afterwards this thread sees what was written before the increments.
__device__ __forceinline__ void counter_wait(const int* counter, int least) {
  int count;
  do {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  } while (count < least);
}

// Publishes this thread's writes, and those of threads that it has met at a barrier.
__device__ __forceinline__ void counter_increment(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

// Orders this thread's TMA accesses to global memory with its use of a counter.
__device__ __forceinline__ void fence_proxy_async_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace samebits::sm90
