// A row's softmax sums, in a form that any number of threads, blocks or shards can merge in any
// order with the same bits. reference/summary.py has the same steps.
//
// Online softmax rescales a float sum whenever the maximum rises, so its bits depend on the order.
// Here each group of 32 logits is summed in float32 relative to an integer exponent K of its own,
// and that sum is converted to fixed point. It is added to the int64 bin for K, and integer
// addition is associative. A bin spans 16 exponents, and only the top four bins are kept.
//
// With y a logit in base 2 and e = 2^(y - K), there are three sums: `sum_exp` of e, `sum_weighted`
// of e * y for the entropy, and `sum_squared` of e^2. The contract calls them S, W and Q.
#pragma once

#include "elements.cuh"

namespace samebits::logprob {

constexpr int kGroup = 32;  // logits that share one exponent
constexpr int kLanes = 8;   // interleaved float32 sums in a group
constexpr int kBins = 4;    // of 16 exponents each

constexpr int64_t kNoExponent = -(int64_t{1} << 60);

// What a group subtracts before exp2, in place of its maximum. For a logit z and y = z * scale,
// y - exponent = (z - pivot) * scale + offset. The pivot is 0 unless |y| is 2^22 or more.
struct Shift {
  int64_t exponent;
  float pivot, offset;
};

__device__ __forceinline__ Shift group_shift(float max_logit, float scale) {
  const float shifted = fmaf(max_logit, scale, kRounder), whole = shifted - kRounder;
  if (fabsf(whole) < 0x1p22f) return {__float_as_int(shifted) - kRounderBits, 0.0f, -whole};
  const double y = static_cast<double>(max_logit) * scale;
  if (fabs(y) < 0x1p32) return {__double2ll_rn(y), max_logit, static_cast<float>(y - rint(y))};
  // From 2^32 on, distinct logits are so far apart that only ties with the maximum count. Any
  // exponent will do that keeps their order and puts them more than four bins apart.
  const int64_t rank = (int64_t{1} << 32) + 128 * int64_t{__float_as_int(fabsf(max_logit))};
  return {y < 0 ? -rank : rank, max_logit, 0.0f};
}

// The top bins of N sums that share their exponents. sums[depth] is bin number `top - depth`.
template <int N>
struct Bins {
  int64_t top;
  int64_t sums[kBins][N];

  __device__ static Bins empty() { return {kNoExponent, {}}; }

  // Shifts the bins down, dropping those that fall out of the top four.
  __device__ __forceinline__ void raise_top(int64_t new_top) {
    const int gap = min(new_top - top, int64_t{kBins});
    top = new_top;
#pragma unroll 1
    for (int step = 0; step < gap; ++step) {
#pragma unroll
      for (int depth = kBins - 1; depth >= 0; --depth) {
#pragma unroll
        for (int i = 0; i < N; ++i) sums[depth][i] = depth > 0 ? sums[depth - 1][i] : 0;
      }
    }
  }

  __device__ __forceinline__ void merge(Bins other) {
    raise_top(max(top, other.top));
    other.raise_top(top);
#pragma unroll
    for (int depth = 0; depth < kBins; ++depth) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[depth][i] += other.sums[depth][i];
    }
  }

  __device__ __forceinline__ void merge_warp(int64_t warp_top) {
    raise_top(warp_top);
#pragma unroll
    for (int depth = 0; depth < kBins; ++depth) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[depth][i] = warp_sum(sums[depth][i]);
    }
  }

  // redux.sync takes 32 bits, so the value is summed in three 24-bit limbs.
  __device__ __forceinline__ static int64_t warp_sum(int64_t value) {
    constexpr int kLimb = (1 << 24) - 1;
    const int64_t low = __reduce_add_sync(kAllLanes, static_cast<int>(value & kLimb));
    const int64_t middle = __reduce_add_sync(kAllLanes, static_cast<int>(value >> 24 & kLimb));
    const int64_t high = __reduce_add_sync(kAllLanes, static_cast<int>(value >> 48));
    return low + middle * (int64_t{1} << 24) + high * (int64_t{1} << 48);
  }
};

// A group's sums in fixed point. The methods scale them by the exponent's offset within its bin.
struct GroupSums {
  int bin_offset, fixed_exp, fixed_weighted, fixed_squared;

  __device__ __forceinline__ GroupSums(int64_t exponent, float e, float e_d, float e_e)
      : bin_offset(exponent & 15),
        fixed_exp(fixed(e)),
        fixed_weighted(fixed(e_d)),
        fixed_squared(fixed(e_e)) {}

  __device__ __forceinline__ int64_t sum_exp() const {
    return int64_t{fixed_exp} * (1 << bin_offset);
  }

  // Counts y from the bin's last exponent, so that all groups of a bin share an origin.
  __device__ __forceinline__ int64_t sum_weighted() const {
    return int64_t{fixed_weighted} * (1 << bin_offset) +
           int64_t{fixed_exp} * ((bin_offset - 15) * (1 << bin_offset));
  }

  __device__ __forceinline__ int64_t sum_squared() const {
    return int64_t{fixed_squared} * (1 << (2 * bin_offset & 15));
  }

  __device__ __forceinline__ static int fixed(float sum) { return __float2int_rn(sum * 0x1p24f); }
};

// `Fast` saves two instructions a logit. It needs a pivot of 0, and no term that underflows.
template <bool Fast>
__device__ __forceinline__ GroupSums group_sums(const float (&z)[kGroup], float scale,
                                                Shift shift) {
  float sum_exp[kLanes], sum_weighted[kLanes], sum_squared[kLanes];
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    const float d = Fast ? fmaf(z[i], scale, shift.offset)
                         : fmaxf(fmaf(z[i] - shift.pivot, scale, shift.offset), kUnderflow);
    const float e = exp2_bounded(d);
    const int lane = i % kLanes;
    sum_exp[lane] = i < kLanes ? e : sum_exp[lane] + e;
    sum_weighted[lane] = i < kLanes ? e * d : fmaf(e, d, sum_weighted[lane]);
    sum_squared[lane] = i < kLanes ? e * e : fmaf(e, e, sum_squared[lane]);
  }
  return {shift.exponent, tree_sum(sum_exp), tree_sum(sum_weighted), tree_sum(sum_squared)};
}

// The running state of a softmax over some of a row's groups. Without `Stats` it has only sum_exp.
template <bool Stats>
struct Summary {
  static constexpr int kLinear = Stats ? 2 : 1;
  float max_logit;       // +inf after a NaN
  Bins<kLinear> linear;  // sum_exp and sum_weighted: bin K / 16
  Bins<1> squares;       // sum_squared: bin 2K / 16

  __device__ static Summary empty() {
    return {-CUDART_INF_F, Bins<kLinear>::empty(), Bins<1>::empty()};
  }

  __device__ __forceinline__ void merge(const Summary& other) {
    max_logit = fmaxf(max_logit, other.max_logit);
    linear.merge(other.linear);
    if constexpr (Stats) squares.merge(other.squares);
  }

  // Leaves the warp's summary in every lane.
  __device__ __forceinline__ void merge_warp(float scale) {
#pragma unroll
    for (int half = kWarp / 2; half > 0; half /= 2) {
      max_logit = fmaxf(max_logit, __shfl_xor_sync(kAllLanes, max_logit, half));
    }
    const int64_t exponent = group_shift(max_logit, scale).exponent;
    linear.merge_warp(exponent >> 4);
    if constexpr (Stats) squares.merge_warp(exponent >> 3);
  }

  // Needs the whole row. Each sum is divided by the maximum's own term, rounded in the same way, so
  // that a token of probability 1 gets a log-prob of exactly 0.
  __device__ __forceinline__ RowState finish(float scale, float temperature) const {
    const Shift shift = group_shift(max_logit, scale);
    const float d = fmaf(max_logit - shift.pivot, scale, shift.offset), e = exp2_bounded(d);
    const GroupSums max_term(shift.exponent, e, e * d, e * e);

    double sum_exp = 0.0, sum_weighted = 0.0, sum_squared = 0.0;
#pragma unroll
    for (int depth = kBins - 1; depth >= 0; --depth) {
      const double in_bin = linear.sums[depth][0];
      sum_exp = sum_exp * 0x1p-16 + in_bin;
      sum_weighted =
          sum_weighted * 0x1p-16 + (linear.sums[depth][kLinear - 1] - 16.0 * depth * in_bin);
      sum_squared = sum_squared * 0x1p-16 + squares.sums[depth][0];
    }
    const double ratio = sum_exp / max_term.sum_exp(), log_sum = portable_log(ratio);
    RowState state{max_logit + 0.0f, static_cast<float>(log_sum), 1.0f / temperature, 0.0f, 0.0f};
    if constexpr (Stats) {
      const double mean_log2_gap =
          sum_weighted / sum_exp -
          static_cast<double>(max_term.sum_weighted()) / max_term.sum_exp();
      state.entropy = fmaxf(static_cast<float>(log_sum - mean_log2_gap * kLn2), 0.0f);
      state.sum_p_squared =
          fminf(static_cast<float>(sum_squared / max_term.sum_squared() / (ratio * ratio)), 1.0f);
    }
    return state;
  }
};

}  // namespace samebits::logprob
