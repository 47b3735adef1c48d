// Hands a persistent CTA its tiles, for dense and grouped products alike.
#pragma once

#include <climits>
#include <stdexcept>

#include "matmul.h"
#include "samebits/memory.cuh"

namespace samebits::matmul {

struct Range {
  int start, stop;
};

// A group's rows, clamped so that no offsets can lead outside `[0, rows)`. The rows before the
// first offset are group -1, and those from the last on are group `groups`.
__device__ __forceinline__ Range group_rows(const Offsets& offsets, int group, int rows) {
  const auto offset = [&](int index) -> int {
    if (index < 0) return 0;
    if (index > offsets.groups) return rows;
    const int64_t value = offsets.dtype == Dtype::kInt64
                              ? static_cast<const int64_t*>(offsets.data)[index]
                              : static_cast<const int32_t*>(offsets.data)[index];
    return value < 0 ? 0 : value > rows ? rows : value;
  };
  const int start = offset(group);
  return {start, max(start, offset(group + 1))};
}

// Lets the scheduler's windows miss the cache together, and not one after another.
__device__ __forceinline__ void prefetch_offsets(const Offsets& offsets) {
  const int index = threadIdx.x * 4, bytes = offsets.dtype == Dtype::kInt64 ? 8 : 4;
  if (offsets.data != nullptr && index <= offsets.groups) {
    prefetch_to_l2(static_cast<const char*>(offsets.data) + index * bytes);
  }
}

// One CTA's tile. In a cluster it may lie below the output, and the CTA still loads its share.
struct Work {
  Range rows;  // `stop` may be below `start`
  int column;
  Range k;    // empty for rows in no group
  int group;  // or -1 for rows in no group
};

// A cluster has 1 or 2 CTAs, so no division need delay the first load.
__device__ __forceinline__ unsigned per_cluster(unsigned value, const Plan& plan) {
  return value >> (plan.cluster_size - 1);
}

__device__ __forceinline__ unsigned cluster_rank(const Plan& plan) {
  return blockIdx.x & (plan.cluster_size - 1);
}

inline void check_plan(const Product& product, const Plan& plan) {
  if (plan.cluster_size != 1 && plan.cluster_size != 2) {
    throw std::invalid_argument("samebits: a cluster must have 1 or 2 CTAs");
  }
  // The scheduler adds up the tiles of 32 groups, which malformed offsets can each give every row.
  if (ceil_div(product.m, plan.block_m) * ceil_div(product.n, plan.block_n) > INT_MAX / 64) {
    throw std::length_error("samebits: more than 2^25 tiles in a product");
  }
}

// Tiles are numbered group by group, and clusters take them in turn. Each warp runs its own
// scheduler, with all its lanes: they hold a window of 32 groups, so no table limits their number.
template <unsigned kBlockM, unsigned kBlockN>
class Scheduler {
 public:
  __device__ Scheduler(const Product& product, const Plan& plan)
      : product_(product), plan_(plan), item_(per_cluster(blockIdx.x, plan)) {}

  __device__ __forceinline__ bool next(Work& work) {
    Range rows{0, product_.m};
    work.k = {0, product_.k};
    work.group = 0;
    int index = item_;
    if (product_.offsets.data == nullptr) {
      if (item_ >= tiles_m(rows) * tiles_n()) return false;
    } else {
      if (!move_window()) return false;
      const int lane = __popc(__ballot_sync(kAllLanes, tiles_.stop <= item_));
      const Range range{__shfl_sync(kAllLanes, range_.start, lane),
                        __shfl_sync(kAllLanes, range_.stop, lane)};
      index = item_ - __shfl_sync(kAllLanes, tiles_.start, lane);
      work.group = first_group_ + lane;
      if (product_.offsets_cut_k) {
        work.k = range;
      } else {
        rows = range;
      }
      if (!has_weight(work.group)) work.group = -1, work.k.stop = 0;
    }
    place(work, rows, index);
    item_ += plan_.clusters;
    return true;
  }

 private:
  __device__ __forceinline__ bool has_weight(int group) const {
    return group >= 0 && group < product_.offsets.groups;
  }

  __device__ __forceinline__ int tiles_m(Range rows) const {
    const unsigned tiles = (rows.stop - rows.start + kBlockM - 1) / kBlockM;
    return per_cluster(tiles + plan_.cluster_size - 1, plan_);
  }

  __device__ __forceinline__ int tiles_n() const { return (product_.n + kBlockN - 1) / kBlockN; }

  // Moves on to the window that holds `item_`. False if none does.
  __device__ __forceinline__ bool move_window() {
    const int lane = threadIdx.x % kWarp;
    for (int total; item_ >= (total = __shfl_sync(kAllLanes, tiles_.stop, kWarp - 1));) {
      item_ -= total;
      first_group_ += kWarp;
      if (first_group_ > product_.offsets.groups) return false;
      const int group = first_group_ + lane;
      range_ =
          group_rows(product_.offsets, group, product_.offsets_cut_k ? product_.k : product_.m);
      const Range every_row{0, has_weight(group) ? product_.m : 0};
      const int count = tiles_m(product_.offsets_cut_k ? every_row : range_) * tiles_n();
      int sum = count;
#pragma unroll
      for (int distance = 1; distance < kWarp; distance *= 2) {
        const int below = __shfl_up_sync(kAllLanes, sum, distance);
        if (lane >= distance) sum += below;
      }
      tiles_ = {sum - count, sum};
    }
    return true;
  }

  // A group's tiles are numbered down `group_m` rows of them, then across.
  __device__ __forceinline__ void place(Work& work, Range rows, unsigned index) const {
    const unsigned per_band = plan_.group_m * tiles_n();
    const unsigned first = index / per_band * plan_.group_m, in_band = index % per_band;
    const unsigned height = min(tiles_m(rows) - first, unsigned(plan_.group_m));
    const int tile_m = (first + in_band % height) * plan_.cluster_size + cluster_rank(plan_);
    work.rows.start = rows.start + tile_m * kBlockM;
    work.rows.stop = min(work.rows.start + int{kBlockM}, rows.stop);
    work.column = in_band / height * kBlockN;
    // TMA is slow to fill in zeros, so a last tile moves left. The overlap gets its bits twice.
    const int last = product_.n - int{kBlockN};
    if (last >= 0 && last % 8 == 0) work.column = min(work.column, last);
  }

  const Product& product_;
  const Plan& plan_;
  int item_;  // the next tile, counted from the window's first
  int first_group_ = -1 - kWarp;
  Range range_{}, tiles_{};  // of this lane's group
};

// Which matrix of b, and of out, a tile belongs to.
__device__ __forceinline__ int b_batch(const Product& product, const Work& work) {
  return product.offsets_cut_k ? 0 : work.group;
}

__device__ __forceinline__ int out_batch(const Product& product, const Work& work) {
  return product.offsets_cut_k ? work.group : 0;
}

}  // namespace samebits::matmul
