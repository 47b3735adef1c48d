// Sums a row's exponentials as integers, so that threads and blocks may split it anywhere.
// reference/summary.py has the same steps.
#pragma once

#include "elements.cuh"

namespace samebits::logprob {

constexpr int kGroup = 32;  // logits that share one exponent
constexpr int kLanes = 8;   // running sums in a group
constexpr int kBins = 4;    // of 16 exponents each

constexpr int64_t kNoExponent = -(int64_t{1} << 60);

// For a group's base-2 logits y: y - exponent = (z - pivot) * scale + offset.
struct Anchor {
  int64_t exponent;
  float pivot, offset;
};

__device__ __forceinline__ Anchor anchor_of(float largest, float scale) {
  const float shifted = fmaf(largest, scale, kRounder), whole = shifted - kRounder;
  if (fabsf(whole) < 0x1p22f) return {__float_as_int(shifted) - kRounderBits, 0.0f, -whole};
  const double y = static_cast<double>(largest) * scale;
  if (fabs(y) < 0x1p32) return {__double2ll_rn(y), largest, static_cast<float>(y - rint(y))};
  // A huge group only ever meets its ties, so any exponent that keeps order and distance will do.
  const int64_t rank = (int64_t{1} << 32) + 128 * int64_t{__float_as_int(fabsf(largest))};
  return {y < 0 ? -rank : rank, largest, 0.0f};
}

// The highest bins of N sums that share their exponents. sums[age] is `age` bins below the top.
template <int N>
struct Bins {
  int64_t top;
  int64_t sums[kBins][N];

  __device__ static Bins empty() { return {kNoExponent, {}}; }

  __device__ __forceinline__ void raise(int64_t new_top) {
    const int gap = min(new_top - top, int64_t{kBins});
    top = new_top;
#pragma unroll 1
    for (int step = 0; step < gap; ++step) {
#pragma unroll
      for (int age = kBins - 1; age >= 0; --age) {
#pragma unroll
        for (int i = 0; i < N; ++i) sums[age][i] = age > 0 ? sums[age - 1][i] : 0;
      }
    }
  }

  __device__ __forceinline__ void merge(Bins other) {
    raise(max(top, other.top));
    other.raise(top);
#pragma unroll
    for (int age = 0; age < kBins; ++age) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[age][i] += other.sums[age][i];
    }
  }

  __device__ __forceinline__ void merge_warp(int64_t warp_top) {
    raise(warp_top);
#pragma unroll
    for (int age = 0; age < kBins; ++age) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[age][i] = warp_sum(sums[age][i]);
    }
  }

  // In three limbs, each small enough for one 32-bit warp reduction.
  __device__ __forceinline__ static int64_t warp_sum(int64_t value) {
    constexpr int kLimb = (1 << 24) - 1;
    const int64_t low = __reduce_add_sync(kAllLanes, static_cast<int>(value & kLimb));
    const int64_t middle = __reduce_add_sync(kAllLanes, static_cast<int>(value >> 24 & kLimb));
    const int64_t high = __reduce_add_sync(kAllLanes, static_cast<int>(value >> 48));
    return low + middle * (int64_t{1} << 24) + high * (int64_t{1} << 48);
  }
};

// A group's sums in fixed point. Each is then multiplied to its place in a bin.
struct Terms {
  int place, whole_mass, whole_moment, whole_square;

  __device__ __forceinline__ Terms(int64_t exponent, float e, float e_d, float e_e)
      : place(exponent & 15),
        whole_mass(fixed(e)),
        whole_moment(fixed(e_d)),
        whole_square(fixed(e_e)) {}

  __device__ __forceinline__ int64_t mass() const { return int64_t{whole_mass} * (1 << place); }

  __device__ __forceinline__ int64_t moment() const {
    return int64_t{whole_moment} * (1 << place) +
           int64_t{whole_mass} * ((place - 15) * (1 << place));
  }

  __device__ __forceinline__ int64_t square() const {
    return int64_t{whole_square} * (1 << (2 * place & 15));
  }

  __device__ __forceinline__ static int fixed(float sum) { return __float2int_rn(sum * 0x1p24f); }
};

// The caller of the Ordinary form knows that the pivot is 0 and that no term underflows.
template <bool Ordinary>
__device__ __forceinline__ Terms group_terms(const float (&z)[kGroup], float scale, Anchor anchor) {
  float mass[kLanes], moment[kLanes], square[kLanes];
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    const float d = Ordinary ? fmaf(z[i], scale, anchor.offset)
                             : fmaxf(fmaf(z[i] - anchor.pivot, scale, anchor.offset), kUnderflow);
    const float e = exp2_bounded(d);
    const int lane = i % kLanes;
    mass[lane] = i < kLanes ? e : mass[lane] + e;
    moment[lane] = i < kLanes ? e * d : fmaf(e, d, moment[lane]);
    square[lane] = i < kLanes ? e * e : fmaf(e, e, square[lane]);
  }
  return {anchor.exponent, tree_sum(mass), tree_sum(moment), tree_sum(square)};
}

template <bool Stats>
struct Summary {
  static constexpr int kLinear = Stats ? 2 : 1;
  float largest;         // +inf after a NaN
  Bins<kLinear> linear;  // of e, and of e * y
  Bins<1> squares;       // of e^2

  __device__ static Summary empty() {
    return {-CUDART_INF_F, Bins<kLinear>::empty(), Bins<1>::empty()};
  }

  __device__ __forceinline__ void merge(const Summary& other) {
    largest = fmaxf(largest, other.largest);
    linear.merge(other.linear);
    if constexpr (Stats) squares.merge(other.squares);
  }

  // Leaves the warp's summary in every lane.
  __device__ __forceinline__ void merge_warp(float scale) {
#pragma unroll
    for (int half = kWarp / 2; half > 0; half /= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, half));
    }
    const int64_t exponent = anchor_of(largest, scale).exponent;
    linear.merge_warp(exponent >> 4);
    if constexpr (Stats) squares.merge_warp(exponent >> 3);
  }

  // Measured against the largest logit's own term, so that a certain token gets exactly 0.
  __device__ __forceinline__ RowState finish(float scale, float temperature) const {
    const Anchor anchor = anchor_of(largest, scale);
    const float d = fmaf(largest - anchor.pivot, scale, anchor.offset), e = exp2_bounded(d);
    const Terms own(anchor.exponent, e, e * d, e * e);

    double mass = 0.0, moment = 0.0, square = 0.0;
#pragma unroll
    for (int age = kBins - 1; age >= 0; --age) {
      const double in_bin = linear.sums[age][0];
      mass = mass * 0x1p-16 + in_bin;
      moment = moment * 0x1p-16 + (linear.sums[age][kLinear - 1] - 16.0 * age * in_bin);
      square = square * 0x1p-16 + squares.sums[age][0];
    }
    const double ratio = mass / own.mass(), log_sum = portable_log(ratio);
    RowState state{largest + 0.0f, static_cast<float>(log_sum), 1.0f / temperature, 0.0f, 0.0f};
    if constexpr (Stats) {
      const double mean_gap = moment / mass - static_cast<double>(own.moment()) / own.mass();
      state.entropy = fmaxf(static_cast<float>(log_sum - mean_gap * kLn2), 0.0f);
      state.sum_p_squared =
          fminf(static_cast<float>(square / own.square() / (ratio * ratio)), 1.0f);
    }
    return state;
  }
};

}  // namespace samebits::logprob
