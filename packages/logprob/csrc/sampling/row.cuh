// A row as its block sees it: the groups' summaries, their weights, and sums over the block.
#pragma once

#include "../accumulator.cuh"
#include "sampling.h"

namespace samebits::logprob::sampling {

constexpr int kThreads = 1024, kWarps = kThreads / kWarp;
constexpr int64_t kFar = 16 * kBins;  // a group this many exponents down counts for nothing

__device__ __forceinline__ int lane_id() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int warp_id() { return threadIdx.x / kWarp; }
__device__ __forceinline__ int64_t warp_sum(int64_t value) { return Bins<1>::warp_sum(value); }

// One value from each warp of the block, in shared memory.
template <typename Value>
struct PerWarp {
  Value values[kWarps];

  __device__ void store(Value value) {
    if (lane_id() == 0) values[warp_id()] = value;
  }

  // Gives each lane one warp's value.
  __device__ Value load(Value absent = 0) const {
    return lane_id() < kWarps ? values[lane_id()] : absent;
  }
};

// The first lane whose running sum passes `point`, or 32 if none does. The weights of the lanes
// before it are taken off `point`.
__device__ __forceinline__ int first_past(int64_t weight, int64_t& point) {
  int64_t sum = weight;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int64_t below = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane_id() >= distance) sum += below;
  }
  const int lane = __popc(__ballot_sync(kAllLanes, sum <= point));
  if (lane > 0) point -= __shfl_sync(kAllLanes, sum, lane - 1);
  return lane;
}

// The contract's e: about 1 for the logit that `shift` comes from.
__device__ __forceinline__ float term(float z, float scale, const Shift& shift) {
  return exp2_bounded(fmaxf(fmaf(z - shift.pivot, scale, shift.offset), kUnderflow));
}

// A token's probability as an integer.
__device__ __forceinline__ int64_t token_weight(float z, float scale, const Shift& shift) {
  return __float2ll_rn(term(z, scale, shift) * 0x1p39f);
}

// In the unit of `token_weight`, rounded to nearest.
__device__ __forceinline__ int64_t group_weight(int sum, int gap) {
  return ((int64_t{sum} << 16 >> min(gap, 63)) + 1) >> 1;
}

template <typename T>
struct Row {
  const T* logits;
  int width;
  Group* groups;
  const int* ids;  // the groups that are still in play, ascending; null for all
  int count;       // how many those are
  float scale, max_logit;
  Shift shift;  // of `max_logit`

  // Each warp takes this many consecutive groups, so a running sum over warps is in order.
  __device__ int share() const { return (count + kThreads - 1) / kThreads * kWarp; }

  __device__ int id(int at) const { return ids == nullptr ? at : ids[at]; }

  __device__ Group group(int at) const {
    return at < count ? groups[id(at)] : Group{-CUDART_INF_F, 0};
  }

  __device__ float logit(int token) const {
    return token < width ? static_cast<float>(logits[token]) : -CUDART_INF_F;
  }

  // Calls `body(at, group)` over the warp's share, 32 at a time. Past the end, groups are empty.
  template <typename Body>
  __device__ __forceinline__ void for_share(Body&& body) const {
    const int end = min((warp_id() + 1) * share(), count);
#pragma unroll 1
    for (int first = warp_id() * share(); first < end; first += kWarp) {
      body(first + lane_id(), group(first + lane_id()));
    }
  }

  // Calls `body(id, z)` for the groups in play. Each is spread over eight threads, as over the
  // contract's lanes. Warps stay whole: past the end, `id` is -1 and the logits are -inf.
  template <typename Body>
  __device__ __forceinline__ void for_logits(Body&& body) const {
#pragma unroll 1
    for (int first = warp_id() * kWarp / kLanes; first < count; first += kThreads / kLanes) {
      const int at = first + lane_id() / kLanes, group_id = at < count ? ids[at] : -1;
      const int token = group_id < 0 ? width : group_id * kGroup + lane_id() % kLanes;
      float z[kGroup / kLanes];
      unrolled<kGroup / kLanes>([&](int i) { z[i] = logit(token + i * kLanes); });
      body(group_id, z);
    }
  }

  // How far a group's exponent is below the row's, up to kFar.
  __device__ __forceinline__ int gap(const Group& group) const {
    if (shift.pivot == 0.0f && fabsf(shift.offset) < 0x1p21f) {  // as for all ordinary logits
      const float top = kRounder - shift.offset;
      const float own = fmaxf(fmaf(group.max_logit, scale, kRounder), top - kFar);
      return __float_as_int(top) - __float_as_int(own);
    }
    return min(shift.exponent - group_shift(group.max_logit, scale).exponent, kFar);
  }

  // A greedy row is drawn at the point 0, with weight only on its largest logits.
  __device__ __forceinline__ int64_t weight(const Group& group, bool greedy) const {
    return greedy ? group.max_logit == max_logit : group_weight(group.sum, gap(group));
  }
};

// The sums over each warp's share: its weight, and the bins that give the log-sum (summary.cuh).
struct Totals {
  PerWarp<int64_t> weights, bins[kBins];

  template <typename T>
  __device__ __forceinline__ void add_groups(const Row<T>& row, bool greedy) {
    int64_t weight = 0, own[kBins] = {};
    row.for_share([&](int, const Group& group) {
      const int below = row.gap(group) + (~row.shift.exponent & 15);  // the top bin's last exponent
      weight += row.weight(group, greedy);
      unrolled<kBins>([&](int depth) {
        own[depth] += int64_t{below >> 4 == depth ? group.sum : 0} * (1 << (~below & 15));
      });
    });
    const bool has_share = warp_id() * row.share() < row.count;
    weights.store(has_share ? warp_sum(weight) : 0);
    unrolled<kBins>([&](int depth) { bins[depth].store(has_share ? warp_sum(own[depth]) : 0); });
    __syncthreads();
  }

  __device__ __forceinline__ int64_t weight() const { return warp_sum(weights.load()); }

  __device__ __forceinline__ Summary<false> summary(float max_logit) const {
    Summary<false> result{max_logit};
    unrolled<kBins>(
        [&](int depth) { result.linear.sums[depth][0] = warp_sum(bins[depth].load()); });
    return result;
  }
};

}  // namespace samebits::logprob::sampling
