// Clusters: CTAs that run together, and can reach each other's shared memory.
#pragma once

#include "samebits/sm90/mbarrier.cuh"

namespace samebits::sm90 {

// Every thread of the cluster arrives, and later waits. Writes before the first are visible after
// the second.
__device__ __forceinline__ void cluster_arrive() {
  asm volatile("barrier.cluster.arrive;" ::: "memory");
}

// An arrival that makes no write visible, and so costs no fence.
__device__ __forceinline__ void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ __forceinline__ void cluster_wait() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

// The same variable in CTA `rank` of the cluster, which must have started and not yet exited.
template <typename T>
__device__ __forceinline__ T* map_shared_rank(T* pointer, int rank) {
  T* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(pointer), "r"(rank));
  return remote;
}

// Like `Mbarrier::arrive_remote`, but a thread that waits with `wait_acquire_cluster` then sees the
// writes that this one has made or seen.
__device__ __forceinline__ void arrive_release_cluster(Mbarrier& barrier, int rank) {
  asm volatile(
      "{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [remote];}" ::"r"(
          smem_address(&barrier)),
      "r"(rank)
      : "memory");
}

__device__ __forceinline__ void wait_acquire_cluster(Mbarrier& barrier, int parity) {
  uint32_t done;
  do {
    asm volatile(
        "{.reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
        "selp.b32 %0, 1, 0, p;}"
        : "=r"(done)
        : "r"(smem_address(&barrier)), "r"(parity)
        : "memory");
  } while (!done);
}

// Stores to the same place in CTA `rank`, and counts the 8 bytes on its barrier, as TMA would.
__device__ __forceinline__ void store_remote(void* target, float2 value, Mbarrier& barrier,
                                             int rank) {
  asm volatile(
      "{.reg .b32 target, barrier;"
      "mapa.shared::cluster.u32 target, %0, %4; mapa.shared::cluster.u32 barrier, %3, %4;"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [target], {%1, %2}, "
      "[barrier];}" ::"r"(smem_address(target)),
      "f"(value.x), "f"(value.y), "r"(smem_address(&barrier)), "r"(rank)
      : "memory");
}

}  // namespace samebits::sm90
