// Merges the summaries of a row's warps, and then those of its cluster's blocks. With few rows the
// GPU waits for this one warp, so its lanes divide the bins among them: see `bin_lanes_sum`.
#pragma once

#include "accumulator.cuh"
#include "samebits/sm90/cluster.cuh"

namespace samebits::logprob {

constexpr int kMaxThreads = 384;
constexpr int kMaxCluster = 16;

template <bool Stats>
struct alignas(16) SharedStorage {
  Summary<Stats> of_warps[kMaxThreads / kWarp];
  Summary<Stats> of_blocks[kMaxCluster];  // in a cluster's first block
  sm90::Mbarrier received;                // counts their bytes
  Summary<Stats> of_row;
};

// Sums one member of the summaries, as the four bins from `top` down.
template <bool Stats, int N>
__device__ __forceinline__ void merge_bins(const Summary<Stats>* summaries, int count,
                                           Bins<N> Summary<Stats>::* member, int64_t top,
                                           Bins<N>& total) {
  static_assert(kMaxThreads / kWarp <= kMaxCluster);
  const int depth = threadIdx.x / kBinLanes, first = threadIdx.x % kBinLanes;
  int64_t sums[N] = {};
  unrolled<kMaxCluster / kBinLanes>([&](int step) {
    const int at = first + step * kBinLanes;
    const Bins<N>& own = summaries[at < count ? at : 0].*member;
    const int64_t own_depth = own.top - (top - depth);
    const bool counts = at < count && own_depth >= 0;
    unrolled<N>([&](int i) { sums[i] += counts ? own.sums[own_depth & (kBins - 1)][i] : 0; });
  });
  unrolled<N>([&](int i) { sums[i] = bin_lanes_sum(sums[i]); });
  if (threadIdx.x == 0) total.top = top;
  if (first == 0) unrolled<N>([&](int i) { total.sums[depth][i] = sums[i]; });
}

// Called by warp 0. All are in shared memory, and every lane may then read `total`.
template <bool Stats>
__device__ __forceinline__ void merge_summaries(const Summary<Stats>* summaries, int count,
                                                float scale, Summary<Stats>& total) {
  const float max_logit = warp_max(summaries[threadIdx.x < count ? threadIdx.x : 0].max_logit);
  const int64_t exponent = group_shift(max_logit, scale).exponent;
  merge_bins(summaries, count, &Summary<Stats>::linear, exponent >> 4, total.linear);
  if constexpr (Stats) {
    merge_bins(summaries, count, &Summary<Stats>::squares, exponent >> 3, total.squares);
  }
  if (threadIdx.x == 0) total.max_logit = max_logit;
  __syncwarp();
}

// Called by all threads, once each warp has stored its summary. Returns true in the first warp of
// the cluster's first block, which may then read `shared.of_row`.
template <bool Stats>
__device__ __forceinline__ bool merge_row(SharedStorage<Stats>& shared, float scale, int warp,
                                          int rank, int blocks_per_row) {
  __syncthreads();
  if (warp != 0) return false;
  Summary<Stats>& own = blocks_per_row == 1 ? shared.of_row : shared.of_blocks[rank];
  merge_summaries(shared.of_warps, blockDim.x / kWarp, scale, own);
#if __CUDA_ARCH__ >= 900
  if (blocks_per_row == 1) return true;
  // The first block counts the bytes as they arrive, which spares a cluster barrier and its fence.
  if (rank != 0) {
    if (threadIdx.x < sizeof(own) / sizeof(float2)) {
      float2* words = reinterpret_cast<float2*>(&own) + threadIdx.x;
      sm90::store_remote(words, *words, shared.received, 0);
    }
    return false;
  }
  if (threadIdx.x == 0) shared.received.arrive_and_expect_tx((blocks_per_row - 1) * sizeof(own));
  shared.received.wait(0);
  merge_summaries(shared.of_blocks, blocks_per_row, scale, shared.of_row);
#endif
  return true;
}

}  // namespace samebits::logprob
