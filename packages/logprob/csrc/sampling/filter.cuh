// Top-k, top-p and min-p. Each is a cutoff, found without sorting.
//
// The groups' maxima are logits too, so a cutoff among them alone is a lower bound for the row's.
// Only the groups that reach the bound are read again, and a radix select over them is exact.
#pragma once

#include <cfloat>

#include "options.cuh"
#include "row.cuh"

namespace samebits::logprob::sampling {

constexpr int kBucketBits = 10, kBuckets = 1 << kBucketBits;
static_assert(kBuckets == kThreads, "each thread clears and reads one bucket");

// Integers in the order of the logits, without the low bits that are 0 in every value of T.
template <typename T>
struct Keys {
  static constexpr int kUnused = sizeof(T) == 4 ? 0 : std::is_same_v<T, __half> ? 13 : 16;

  __device__ static int of(float z) {
    const int magnitude = __float_as_int(fabsf(z)) >> kUnused;
    return z < 0.0f ? -magnitude : magnitude;
  }

  __device__ static float value(int key) {
    return copysignf(__int_as_float(abs(key) << kUnused), __int_as_float(key));
  }
};

// Shared memory has no 64-bit atomic add, so the halves are added apart, with a carry.
struct Histogram {
  uint32_t low[kBuckets], high[kBuckets];

  __device__ __forceinline__ void add(int bucket, int64_t weight) {
    const uint32_t part = weight, sum = atomicAdd(&low[bucket], part) + part;
    const uint32_t rest = (weight >> 32) + (sum < part);
    if (rest != 0) atomicAdd(&high[bucket], rest);
  }

  __device__ int64_t operator[](int bucket) const {
    return int64_t{high[bucket]} << 32 | low[bucket];
  }
};

// What the logits from a cutoff up must reach: a count, or a sum of weights.
struct Goal {
  int64_t target;
  bool by_weight;
};

// The largest logit from which up the goal is reached, or `floor` if that is larger. Only the
// groups' maxima count if `maxima_only`. Each pass narrows the range of keys to one of its buckets.
template <typename T>
__device__ __forceinline__ float select(const Row<T>& row, Goal goal, float floor,
                                        bool maxima_only) {
  __shared__ Histogram histogram;
  __shared__ PerWarp<int64_t> warp_sums;
  __shared__ int found;
  int top = Keys<T>::of(row.max_logit);
  uint32_t span = static_cast<uint32_t>(top) - Keys<T>::of(fmaxf(floor, -FLT_MAX));
  int64_t point = goal.target - 1;  // only the first warp's copy is kept up to date
  while (true) {
    histogram.low[threadIdx.x] = histogram.high[threadIdx.x] = 0;
    __syncthreads();
    const int shift = max(32 - __clz(span) - kBucketBits, 0);
    const auto add = [&](float z) {
      const uint32_t depth = static_cast<uint32_t>(top) - Keys<T>::of(z);
      if (depth > span) return;
      if (goal.by_weight)
        return histogram.add(depth >> shift, token_weight(z, row.scale, row.shift));
      atomicAdd(&histogram.low[depth >> shift], 1);
    };
    if (maxima_only) {
      row.for_share([&](int, const Group& group) { add(group.max_logit); });
    } else {
      row.for_logits(
          [&](int, const auto& z) { unrolled<kGroup / kLanes>([&](int i) { add(z[i]); }); });
    }
    __syncthreads();
    warp_sums.store(warp_sum(histogram[threadIdx.x]));
    __syncthreads();
    if (warp_id() == 0) {
      int bucket = first_past(warp_sums.load(), point) * kWarp;
      if (bucket < kBuckets) bucket += first_past(histogram[bucket + lane_id()], point);
      if (lane_id() == 0) found = bucket;
    }
    __syncthreads();
    if (found >= kBuckets) return floor;
    const uint32_t skipped = static_cast<uint32_t>(found) << shift;
    top -= skipped, span = min(span - skipped, (1u << shift) - 1);
    if (shift == 0) return fmaxf(Keys<T>::value(top), floor);
  }
}

// Leaves in play only the groups that have a finite logit from `bound` up.
template <typename T>
__device__ __forceinline__ void list_groups(Row<T>& row, float bound, int* ids) {
  __shared__ PerWarp<int> counts;
  bound = fmaxf(bound, -FLT_MAX);
  int own = 0;
  row.for_share([&](int, const Group& group) { own += group.max_logit >= bound; });
  own = __reduce_add_sync(kAllLanes, own);
  counts.store(own);
  __syncthreads();
  if (own != 0) {
    int place = __reduce_add_sync(kAllLanes, lane_id() < warp_id() ? counts.load() : 0);
    row.for_share([&](int at, const Group& group) {
      const unsigned kept = __ballot_sync(kAllLanes, group.max_logit >= bound);
      if (group.max_logit >= bound) ids[place + __popc(kept & ((1u << lane_id()) - 1))] = at;
      place += __popc(kept);
    });
  }
  row.ids = ids, row.count = __reduce_add_sync(kAllLanes, counts.load());
  __syncthreads();
}

// Sums the groups in play again, without their logits below `cutoff`.
template <typename T>
__device__ __forceinline__ void mask_groups(const Row<T>& row, float cutoff) {
  row.for_logits([&](int id, const auto& z) {
    const Shift shift = group_shift(id < 0 ? 0.0f : row.groups[id].max_logit, row.scale);
    float sum = 0.0f;
    for (const float logit : z) sum += logit < cutoff ? 0.0f : term(logit, row.scale, shift);
    sum = butterfly_add(butterfly_add(butterfly_add(sum, 4), 2), 1);
    if (id >= 0 && lane_id() % kLanes == 0) row.groups[id].sum = GroupSums::fixed(sum);
  });
  __syncthreads();
}

// The logit that has `ratio` times the largest probability.
__device__ __forceinline__ float logit_at(double ratio, float max_logit, float temperature) {
  return static_cast<float>(max_logit + static_cast<double>(temperature) * portable_log(ratio));
}

__device__ __forceinline__ Goal top_p_goal(float top_p, int64_t total) {
  return {max(__double2ll_ru(top_p * static_cast<double>(total)), 1ll), true};
}

// Returns the cutoff, and leaves `row` and `kept` as those of the logits from there up.
// `min_maximum` is the smallest of the groups' maxima.
template <typename T>
__device__ __forceinline__ float filter(Row<T>& row, const Settings& settings, float min_maximum,
                                        int* ids, const Totals& whole, Totals& kept) {
  const float least = logit_at(settings.min_p, row.max_logit, settings.temperature);
  bool counting = settings.top_k > 0;
  Goal goal{settings.top_k, false};
  float floor = least;
  if (counting) {
    floor = settings.top_k <= row.count ? min_maximum : -CUDART_INF_F;
  } else if (settings.top_p < 1.0f) {
    const int64_t total = whole.weight();
    goal = top_p_goal(settings.top_p, total);
    // Tokens too light to make up the excess even if all were like them lie below the cutoff. The
    // margins cover the rounding between the groups' weights and the tokens'.
    const int64_t excess = total - goal.target - (total >> 14) - row.width;
    const double ratio = static_cast<double>(max(excess, int64_t{0})) * 0x1p-40 / row.width;
    floor = fmaxf(floor, logit_at(fmin(ratio, 1.0), row.max_logit, settings.temperature));
  }

  // One loop for the bound, top-k and top-p, so that the code is there once.
  for (bool bounding = true;; bounding = false) {
    if (counting || settings.top_p < 1.0f) floor = select(row, goal, floor, bounding);
    if (bounding) {
      list_groups(row, floor, ids);
      continue;
    }
    const bool last = !counting || settings.top_p == 1.0f;
    if (last) floor = fmaxf(floor, least);
    mask_groups(row, floor);
    kept.add_groups(row, false);
    if (last) return floor + 0.0f;  // turns -0 into +0
    counting = false, floor = fmaxf(floor, least), goal = top_p_goal(settings.top_p, kept.weight());
  }
}

}  // namespace samebits::logprob::sampling
