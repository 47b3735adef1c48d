// Clusters: CTAs that run together, and can reach each other's shared memory.
#pragma once

#include <cstdint>

namespace samebits::sm90 {

// Every thread of the cluster arrives, and later waits. Writes before the first are visible after
// the second.
__device__ __forceinline__ void cluster_arrive() {
  asm volatile("barrier.cluster.arrive;" ::: "memory");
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

}  // namespace samebits::sm90
