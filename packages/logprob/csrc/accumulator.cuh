// One thread's running sums over the groups that it reads.
//
// The bins live in shared memory as rings: slot `b % 4` holds bin b. Indexing them costs a quarter
// of the instructions that selecting among registers does.
#pragma once

#include "summary.cuh"

namespace samebits::logprob {

struct Extremes {
  float smallest;  // or -inf, if finding it isn't worth the instructions
  float largest;   // NaN if any value is
};

template <typename T, bool Capped>
constexpr bool kComparesPairs = sizeof(T) == 2 && !Capped;

template <typename T, bool Capped>
__device__ __forceinline__ Extremes extremes_of(const Packed<T, kGroup>& raw,
                                                const float (&z)[kGroup]) {
  if constexpr (kComparesPairs<T, Capped>) {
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
    float largest = z[0];
#pragma unroll
    for (float value : z) largest = max_nan(largest, value);
    return {-CUDART_INF_F, largest};
  }
}

template <bool Stats>
class Accumulator {
  static constexpr int kLinear = Summary<Stats>::kLinear;
  static constexpr int kRings = Stats ? 3 : 1;  // mass, moment, square

 public:
  static constexpr int kBytesPerThread = kRings * kBins * sizeof(int64_t);

  __device__ explicit Accumulator(int64_t* block_rings) : rings_(block_rings + threadIdx.x) {
#pragma unroll
    for (int i = 0; i < kRings * kBins; ++i) rings_[i * blockDim.x] = 0;
  }

  template <typename T, bool Capped>
  __device__ __forceinline__ void add(const Packed<T, kGroup>& raw, const SoftCap<Capped>& cap,
                                      float scale) {
    float z[kGroup];
    raw.to_floats(z);
#pragma unroll
    for (float& value : z) value = cap(value);
    const Extremes extremes = extremes_of<T, Capped>(raw, z);
    largest_ = fmaxf(largest_, fminf(extremes.largest, CUDART_INF_F));
    if (!(fabsf(extremes.largest) < CUDART_INF_F)) return;
    const Anchor anchor = anchor_of(extremes.largest, scale);
    if (anchor.exponent > ceiling_) raise(anchor.exponent);
    if (anchor.exponent < linear_floor_) return;  // out of reach, as masks of finfo.min are

    // Both forms give an ordinary group the same bits, so a warp takes one of them together.
    const bool ordinary =
        anchor.pivot == 0.0f && fmaf(extremes.smallest, scale, anchor.offset) >= kUnderflow;
    const Terms terms = kComparesPairs<T, Capped> && __all_sync(__activemask(), ordinary)
                            ? group_terms<true>(z, scale, anchor)
                            : group_terms<false>(z, scale, anchor);
    slot(0, anchor.exponent >> 4) += terms.mass();
    if constexpr (Stats) {
      slot(1, anchor.exponent >> 4) += terms.moment();
      if (anchor.exponent >= square_floor_) slot(2, anchor.exponent >> 3) += terms.square();
    }
  }

  __device__ __forceinline__ Summary<Stats> summary() {
    Summary<Stats> result{largest_, {ceiling_ >> 4, {}}, {ceiling_ >> 3, {}}};
#pragma unroll
    for (int age = 0; age < kBins; ++age) {
#pragma unroll
      for (int i = 0; i < kLinear; ++i)
        result.linear.sums[age][i] = slot(i, result.linear.top - age);
      if constexpr (Stats) result.squares.sums[age][0] = slot(2, result.squares.top - age);
    }
    return result;
  }

 private:
  __device__ __forceinline__ int64_t& slot(int ring, int64_t bin) {
    return rings_[(ring * kBins + (static_cast<int>(bin) & (kBins - 1))) * blockDim.x];
  }

  // Makes room for a higher exponent, by clearing the slots that its new bins take over.
  __device__ __forceinline__ void raise(int64_t exponent) {
    if (ceiling_ != kNoExponent) {
#pragma unroll
      for (int ring = 0; ring < kRings; ++ring) {
        const int shift = ring == 2 ? 3 : 4;
        const int gap = min((exponent >> shift) - (ceiling_ >> shift), int64_t{kBins});
#pragma unroll 1
        for (int age = 0; age < gap; ++age) slot(ring, (exponent >> shift) - age) = 0;
      }
    }
    ceiling_ = exponent | (Stats ? 7 : 15);
    linear_floor_ = (exponent | 15) + 1 - 16 * kBins;
    square_floor_ = (exponent | 7) + 1 - 8 * kBins;
  }

  int64_t* rings_;
  float largest_ = -INFINITY;
  // The exponents that the rings can take as they stand.
  int64_t ceiling_ = kNoExponent, linear_floor_ = 0, square_floor_ = 0;
};

}  // namespace samebits::logprob
