// A warp's running sums over the groups that it reads: see summary.cuh.
//
// Each lane's bins are ring buffers in shared memory, with bin b in slot `b % 4`. Indexing shared
// memory takes a quarter of the instructions that selecting among registers does. The lanes share
// one maximum, so the bins seldom move, and the warp doesn't diverge when they do.
#pragma once

#include "summary.cuh"

namespace samebits::logprob {

struct MinMax {
  float min_logit;  // -inf unless kPackedMinMax
  float max_logit;  // NaN if any value is
};

// 16-bit logits are compared two at a time, which makes the minimum cheap enough to find too.
template <typename T, bool Capped>
constexpr bool kPackedMinMax = sizeof(T) == 2 && !Capped;

template <typename T, bool Capped>
__device__ __forceinline__ MinMax group_min_max(const Packed<T, kGroup>& raw,
                                                const float (&z)[kGroup]) {
  if constexpr (kPackedMinMax<T, Capped>) {
    using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
    Pair low = reinterpret_cast<const Pair&>(raw.words[0]), high = low;
#pragma unroll
    for (int w = 1; w < kGroup / 2; ++w) {
      const Pair pair = reinterpret_cast<const Pair&>(raw.words[w]);
      low = __hmin2(low, pair), high = __hmax2_nan(high, pair);
    }
    return {__low2float(__hmin2(low, __lowhigh2highlow(low))),
            __low2float(__hmax2_nan(high, __lowhigh2highlow(high)))};
  } else {
    float max_logit = z[0];
#pragma unroll
    for (float value : z) max_logit = max_nan(max_logit, value);
    return {-CUDART_INF_F, max_logit};
  }
}

// `value` isn't NaN. redux.sync compares integers, so negative values' other bits are flipped.
__device__ __forceinline__ float warp_max(float value) {
  const auto flipped = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
  return __int_as_float(flipped(__reduce_max_sync(kAllLanes, flipped(__float_as_int(value)))));
}

// A warp sums all four bins at once: lane l works on the bin at depth `l / kBinLanes`.
constexpr int kBinLanes = kWarp / kBins;

__device__ __forceinline__ int64_t bin_lanes_sum(int64_t value) {
#pragma unroll
  for (int half = kBinLanes / 2; half > 0; half /= 2) value = butterfly_add(value, half);
  return value;
}

// Its methods are called by whole warps. Without `Squares`, sum_squared stays 0.
template <bool Stats, bool Squares = Stats>
class Accumulator {
  static constexpr int kLinear = Summary<Stats>::kLinear;
  static constexpr int kSums = kLinear + Squares;  // sum_exp, sum_weighted, sum_squared

 public:
  using Rings = int64_t[kSums][kBins][kWarp];

  __device__ explicit Accumulator(Rings& rings) : rings_(&rings[0][0][threadIdx.x % kWarp]) {
#pragma unroll
    for (int i = 0; i < kSums * kBins; ++i) rings_[i * kWarp] = 0;
  }

  template <typename T, bool Capped>
  __device__ __forceinline__ void add(const Packed<T, kGroup>& raw, const SoftCap<Capped>& cap,
                                      float scale) {
    constexpr bool kPacked = kPackedMinMax<T, Capped>;
    float z[kGroup];
    raw.to_floats(z);
#pragma unroll
    for (float& value : z) value = cap(value);
    const MinMax range = group_min_max<T, Capped>(raw, z);
    // Nearly every step takes the shortcut: it has no new maximum, its exponents are small, and no
    // term underflows. Both ways give the same bits, so the warp votes and doesn't diverge.
    const float shifted = fmaf(range.max_logit, scale, kRounder);
    Shift shift{int64_t{__float_as_int(shifted)} - kRounderBits, 0.0f, kRounder - shifted};
    const auto underflows = [&] {
      return kPacked && !(fmaf(range.min_logit, scale, shift.offset) >= kUnderflow);
    };
    bool counts = shifted >= min_shifted_, squares_count = shifted >= min_squared_shifted_;
    bool fast = __all_sync(kAllLanes, (range.max_logit <= shortcut_limit_) & !underflows());
    if (!fast) {
      // fminf turns a NaN into +inf, which later maxima keep.
      raise_max(warp_max(fminf(range.max_logit, CUDART_INF_F)), scale);
      // A fully masked group is computed as any other, and dropped. So is one below the four bins.
      const bool finite = fabsf(range.max_logit) < CUDART_INF_F;
      shift = group_shift(finite ? range.max_logit : 0.0f, scale);
      counts = finite && shift.exponent >= min_exponent(16);
      squares_count = finite && shift.exponent >= min_exponent(8);
      fast = __all_sync(kAllLanes, !counts | ((shift.pivot == 0.0f) & !underflows()));
    }
    // A constant pivot of 0 saves a subtraction a logit.
    const GroupSums sums =
        !fast ? group_sums<false>(z, scale, shift)
              : group_sums<kPacked>(z, scale, {shift.exponent, 0.0f, shift.offset});
    const auto add_to = [&](int ring, int bits, bool wanted, int64_t sum) {
      const int64_t total = slot(ring, shift.exponent >> bits) + sum;
      if (wanted) slot(ring, shift.exponent >> bits) = total;
    };
    add_to(0, 4, counts, sums.sum_exp());
    if constexpr (Stats) add_to(1, 4, counts, sums.sum_weighted());
    if constexpr (Squares) add_to(2, 3, squares_count, sums.sum_squared());
  }

  // Sums the lanes' bins into `out`, in shared memory. Without `Stats`, it skips squares.sums.
  __device__ __forceinline__ void store_summary(Summary<Stats>& out) {
    const int lane = threadIdx.x % kWarp, depth = lane / kBinLanes, first = lane % kBinLanes;
    int64_t sums[3] = {};
    __syncwarp();
    unrolled<kSums>([&](int ring) {
      const int64_t* lanes = &slot(ring, (max_exponent_ >> (ring == 2 ? 3 : 4)) - depth) - lane;
      unrolled<kWarp / kBinLanes>([&](int i) { sums[ring] += lanes[first + i * kBinLanes]; });
      sums[ring] = bin_lanes_sum(sums[ring]);
    });
    if (lane == 0) {
      out.max_logit = max_logit_;
      out.linear.top = max_exponent_ >> 4, out.squares.top = max_exponent_ >> 3;
    }
    if (first == 0) {
      unrolled<kLinear>([&](int i) { out.linear.sums[depth][i] = sums[i]; });
      if (Stats) out.squares.sums[depth][0] = sums[2];
    }
  }

 private:
  __device__ __forceinline__ int64_t& slot(int ring, int64_t bin) {
    return rings_[(ring * kBins + (static_cast<int>(bin) & (kBins - 1))) * kWarp];
  }

  // The lowest that counts, in bins of `span` exponents.
  __device__ __forceinline__ int64_t min_exponent(int span) const {
    return (max_exponent_ | (span - 1)) + 1 - span * kBins;
  }

  // Makes room for a higher maximum, by clearing the slots that its new bins take over.
  __device__ __forceinline__ void raise_max(float max_logit, float scale) {
    if (!(max_logit > max_logit_)) return;
    const int64_t exponent = group_shift(max_logit, scale).exponent;
    if (max_exponent_ != kNoExponent && exponent >> 3 != max_exponent_ >> 3) {
#pragma unroll
      for (int ring = 0; ring < kSums; ++ring) {
        const int bits = ring == 2 ? 3 : 4;
        const int gap = min((exponent >> bits) - (max_exponent_ >> bits), int64_t{kBins});
#pragma unroll 1
        for (int depth = 0; depth < gap; ++depth) slot(ring, (exponent >> bits) - depth) = 0;
      }
    }
    max_logit_ = max_logit, max_exponent_ = exponent;
    // With a small maximum, every exponent that counts is below 2^22. A NaN bars the shortcut.
    shortcut_limit_ = abs(exponent) < 1 << 21 ? max_logit : CUDART_NAN_F;
    min_shifted_ = __int_as_float(kRounderBits + static_cast<unsigned>(min_exponent(16)));
    min_squared_shifted_ = __int_as_float(kRounderBits + static_cast<unsigned>(min_exponent(8)));
  }

  int64_t* rings_;
  float max_logit_ = -INFINITY;
  int64_t max_exponent_ = kNoExponent;
  // The shortcut's bounds: the largest logit, and the lowest exponents that count, plus kRounder.
  float shortcut_limit_ = NAN, min_shifted_ = 0.0f, min_squared_shifted_ = 0.0f;
};

}  // namespace samebits::logprob
