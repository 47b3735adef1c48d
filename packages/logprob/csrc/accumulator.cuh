// One thread's running sums over the groups that it reads: see summary.cuh.
//
// Each sum's bins are a ring buffer in shared memory, with bin b in slot `b % 4`. Indexing shared
// memory takes a quarter of the instructions that selecting among registers does.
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
    return {fminf(__low2float(low), __high2float(low)),
            max_nan(__low2float(high), __high2float(high))};
  } else {
    float max_logit = z[0];
#pragma unroll
    for (float value : z) max_logit = max_nan(max_logit, value);
    return {-CUDART_INF_F, max_logit};
  }
}

template <bool Stats>
class Accumulator {
  static constexpr int kLinear = Summary<Stats>::kLinear;
  static constexpr int kSums = Stats ? 3 : 1;  // sum_exp, sum_weighted, sum_squared

 public:
  static constexpr int kBytesPerThread = kSums * kBins * sizeof(int64_t);

  __device__ explicit Accumulator(int64_t* block_rings) : rings_(block_rings + threadIdx.x) {
#pragma unroll
    for (int i = 0; i < kSums * kBins; ++i) rings_[i * blockDim.x] = 0;
  }

  template <typename T, bool Capped>
  __device__ __forceinline__ void add(const Packed<T, kGroup>& raw, const SoftCap<Capped>& cap,
                                      float scale) {
    float z[kGroup];
    raw.to_floats(z);
#pragma unroll
    for (float& value : z) value = cap(value);
    const MinMax range = group_min_max<T, Capped>(raw, z);
    // fminf turns a NaN into +inf, which later maxima keep.
    max_logit_ = fmaxf(max_logit_, fminf(range.max_logit, CUDART_INF_F));
    if (!(fabsf(range.max_logit) < CUDART_INF_F)) return;
    const Shift shift = group_shift(range.max_logit, scale);
    if (shift.exponent > max_exponent_) raise_top(shift.exponent);
    if (shift.exponent < min_exponent_) return;  // below the four bins, as finfo.min masks are

    // Both paths give the same bits, so the warp votes on one and doesn't diverge.
    const bool fast =
        shift.pivot == 0.0f && fmaf(range.min_logit, scale, shift.offset) >= kUnderflow;
    const GroupSums sums = kPackedMinMax<T, Capped> && __all_sync(__activemask(), fast)
                               ? group_sums<true>(z, scale, shift)
                               : group_sums<false>(z, scale, shift);
    slot(0, shift.exponent >> 4) += sums.sum_exp();
    if constexpr (Stats) {
      slot(1, shift.exponent >> 4) += sums.sum_weighted();
      if (shift.exponent >= min_squared_exponent_) {
        slot(2, shift.exponent >> 3) += sums.sum_squared();
      }
    }
  }

  __device__ __forceinline__ Summary<Stats> summary() {
    Summary<Stats> result{max_logit_, {max_exponent_ >> 4, {}}, {max_exponent_ >> 3, {}}};
#pragma unroll
    for (int depth = 0; depth < kBins; ++depth) {
#pragma unroll
      for (int i = 0; i < kLinear; ++i)
        result.linear.sums[depth][i] = slot(i, result.linear.top - depth);
      if constexpr (Stats) result.squares.sums[depth][0] = slot(2, result.squares.top - depth);
    }
    return result;
  }

 private:
  __device__ __forceinline__ int64_t& slot(int ring, int64_t bin) {
    return rings_[(ring * kBins + (static_cast<int>(bin) & (kBins - 1))) * blockDim.x];
  }

  // Makes room for a higher exponent, by clearing the slots that its new bins take over.
  __device__ __forceinline__ void raise_top(int64_t exponent) {
    if (max_exponent_ != kNoExponent) {
#pragma unroll
      for (int ring = 0; ring < kSums; ++ring) {
        const int bits = ring == 2 ? 3 : 4;
        const int gap = min((exponent >> bits) - (max_exponent_ >> bits), int64_t{kBins});
#pragma unroll 1
        for (int depth = 0; depth < gap; ++depth) slot(ring, (exponent >> bits) - depth) = 0;
      }
    }
    max_exponent_ = exponent | (Stats ? 7 : 15);
    min_exponent_ = (exponent | 15) + 1 - 16 * kBins;
    min_squared_exponent_ = (exponent | 7) + 1 - 8 * kBins;
  }

  int64_t* rings_;
  float max_logit_ = -INFINITY;
  // The range of exponents that the current bins cover.
  int64_t max_exponent_ = kNoExponent, min_exponent_ = 0, min_squared_exponent_ = 0;
};

}  // namespace samebits::logprob
