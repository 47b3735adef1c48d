// An mbarrier lives in shared memory. A phase completes when all its arrivals, and all the bytes
// that it expects from TMA, are in. The next phase then begins.
#pragma once

#include "samebits/sm90/smem.cuh"

namespace samebits::sm90 {

struct Mbarrier {
  uint64_t state;

  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(smem_address(this)), "r"(arrivals)
                 : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(smem_address(this)) : "memory");
  }

  // Arrives at the barrier with this one's offset in CTA `rank` of the cluster.
  __device__ __forceinline__ void arrive_remote(int rank) {
    asm volatile(
        "{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(smem_address(this)),
        "r"(rank)
        : "memory");
  }

  // Arrives once this thread's earlier `cp_async` copies are done.
  __device__ __forceinline__ void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(smem_address(this))
                 : "memory");
  }

  // Makes the current phase wait for `bytes` more from TMA.
  __device__ __forceinline__ void expect_tx(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(smem_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  __device__ __forceinline__ void arrive_and_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(smem_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Waits until the latest phase of this parity has completed. Parity 1 passes on a new barrier.
  __device__ __forceinline__ void wait(int parity) {
    uint32_t done;
    do {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          "selp.b32 %0, 1, 0, p;}"
          : "=r"(done)
          : "r"(smem_address(this)), "r"(parity)
          : "memory");
    } while (!done);
  }
};

// Makes `init` visible to the other CTAs of the cluster. A cluster_sync must follow.
__device__ __forceinline__ void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

}  // namespace samebits::sm90
