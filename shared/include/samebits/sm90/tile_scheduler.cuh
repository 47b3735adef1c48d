// The persistent scheduler of a dense GEMM.
#pragma once

#include "samebits/sm90/gemm_config.cuh"

namespace samebits::sm90 {

// A work item is a cluster's rows, kBlockM for each CTA, and every `splits`-th tile of columns.
// Clusters take the items in turn. Consecutive items cover `group_m` clusters' rows before they
// move along n, so that those rows of A stay in L2.
template <int kBlockM, int kBlockN>
struct DenseScheduler {
  int clusters, cluster_size, splits, group_m;
  int m_blocks;        // of a cluster's rows
  int n_begin, n_end;  // n_begin may be negative
  int k_blocks;

  struct Work {
    int m, split;
  };

  template <typename Body>
  __device__ __forceinline__ void for_each_work(Body&& body) const {
    const int cluster = blockIdx.x / cluster_size, rank = blockIdx.x % cluster_size;
#pragma unroll 1
    for (int item = cluster; item < m_blocks * splits; item += clusters) {
      const int first_block = item / (group_m * splits) * group_m;
      const int group_size = min(group_m, m_blocks - first_block);
      const int in_group = item - first_block * splits, block = first_block + in_group % group_size;
      body(Work{(block * cluster_size + rank) * kBlockM, in_group / group_size});
    }
  }

  template <typename Body>
  __device__ __forceinline__ void for_each_tile(const Work& work, Body&& body) const {
#pragma unroll 1
    for (int n = n_begin + work.split * kBlockN; n < n_end; n += splits * kBlockN) {
      body(Tile{{work.m}, {n}, k_blocks});
    }
  }
};

}  // namespace samebits::sm90
