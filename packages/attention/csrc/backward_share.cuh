// Which part of each product a consumer warpgroup, and a thread of it, holds in backward.
#pragma once

#include "backward_storage.cuh"
#include "samebits/sm90/warpgroup.cuh"
#include "samebits/sm90/wgmma.cuh"

namespace samebits::attention {

template <int kHeadSize>
struct Share {
  using Storage = BackwardStorage<kHeadSize>;
  static constexpr int kM = Storage::kM, kRows = sm90::kWgmmaM;
  // The columns of the scores, of dk and dv, and of dq. Each has kRows rows.
  static constexpr int kQueries = Storage::kSplitsChannels ? kM / 2 : kM;
  static constexpr int kChannels = Storage::kSplitsChannels ? kHeadSize / 2 : kHeadSize;
  static constexpr int kDqChannels = kM == kRows ? kHeadSize / 2 : kHeadSize;

  using Scores = sm90::Accumulator<kQueries>;
  using Fragments = sm90::Fragment[kQueries / sm90::kWgmmaK];
  using Sums = sm90::Accumulator<kChannels>;
  using Dq = sm90::Accumulator<kDqChannels>;

  int warpgroup;

  __device__ __forceinline__ int first_key() const { return warpgroup * (Storage::kN - kRows); }
  __device__ __forceinline__ int first_query() const { return warpgroup * (kM - kQueries); }
  __device__ __forceinline__ int first_channel() const {
    return warpgroup * (kHeadSize - kChannels);
  }
  __device__ __forceinline__ int first_dq_query() const { return warpgroup * (kM - kRows); }
  __device__ __forceinline__ int first_dq_channel() const {
    return warpgroup * (kHeadSize - kDqChannels);
  }

  // A thread holds this row of an accumulator, and the one 8 further on.
  static __device__ __forceinline__ int thread_row() {
    const uint32_t thread = sm90::opaque_thread_index();
    return thread / kWarp % sm90::kWarpgroupWarps * 16 + thread % kWarp / 4;
  }

  // It holds this column and the next, of every 8.
  static __device__ __forceinline__ int thread_column() { return threadIdx.x % 4 * 2; }

  __device__ __forceinline__ int thread_key(int half) const {
    return first_key() + thread_row() + 8 * half;
  }
};

}  // namespace samebits::attention
