// Forward's arithmetic outside the products. Every path to a result goes through these functions,
// which is why they all give the same bits. Logits are in units of log2.
#pragma once

#include <cfloat>

#include "attention.h"
#include "samebits/convert.cuh"
#include "samebits/sm90/fast_math.cuh"
#include "samebits/sm90/mma.cuh"

namespace samebits::attention {

constexpr float kLog2E = 1.4426950408889634f;

// tanh(x), given 2 log2(e) x. The error of tanh.approx, times a cap of 50, would show in float16.
__device__ __forceinline__ float tanh_of_scaled(float scaled) {
  return fmaf(-2.0f, sm90::fast_reciprocal(sm90::fast_exp2(scaled) + 1.0f), 1.0f);
}

// A logit is `to_logit * score`, or with a soft cap `to_logit * tanh_of_scaled(to_tanh * score)`.
struct Scales {
  float to_tanh;  // 0 for no cap
  float to_logit;
};

inline Scales scales_of(const Problem& problem) {
  if (problem.softcap == 0) return {0, problem.scale * kLog2E};
  return {2 * kLog2E * problem.scale / problem.softcap, problem.softcap * kLog2E};
}

// The largest logit of some keys, and the sum of `exp2(logit - max)`.
struct alignas(8) Stats {
  float max, sum;
};

// The maximum starts finite, so that masked keys need no special case.
__device__ __forceinline__ Stats no_keys() { return {-FLT_MAX, 0.0f}; }

// The bits depend on these two: the keys after which online softmax restarts, and those in a tile.
constexpr int kSegmentKeys = 1024;
__host__ __device__ constexpr int tile_keys(int head_size) { return head_size == 256 ? 64 : 128; }

// A thread has two rows of a tile: its element i is in row `row_of(i)`. Four lanes share a row.
__host__ __device__ constexpr int row_of(int i) { return i / 2 % 2; }

// The largest of each row's values, over the four lanes that share it.
template <int kCount>
__device__ __forceinline__ void row_maxima(const float (&values)[kCount], float (&maxima)[2]) {
  float largest[4];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    largest[i % 4] = i < 4 ? values[i] : fmaxf(largest[i % 4], values[i]);
  }
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float own = fmaxf(largest[2 * row], largest[2 * row + 1]);
    const float pair = fmaxf(own, __shfl_xor_sync(~0u, own, 1));
    maxima[row] = fmaxf(pair, __shfl_xor_sync(~0u, pair, 2));
  }
}

// Begins a tile of online softmax, given its largest scores: rescales what earlier tiles summed.
// Until the segment ends, `stats[row].sum` covers this thread's columns only.
template <int kCount>
__device__ __forceinline__ void raise_maxima(const float (&maxima)[2], float to_logit,
                                             Stats (&stats)[2], float (&output)[kCount]) {
  float rescale[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float top = fmaxf(stats[row].max, maxima[row] * to_logit);
    rescale[row] = sm90::fast_exp2(stats[row].max - top);
    stats[row] = {top, stats[row].sum * rescale[row]};
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) output[i] *= rescale[row_of(i)];
}

// The probabilities of 16 keys, and this thread's sum of them for each row. A tile adds these sums
// to its stats in the keys' order.
struct Probabilities {
  sm90::Fragment rounded;
  float2 sums;
};

template <typename T>
__device__ __forceinline__ Probabilities probabilities_of(const float* scores, float to_logit,
                                                          const Stats (&stats)[2]) {
  float p[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    p[i] = sm90::fast_exp2(fmaf(scores[i], to_logit, -stats[row_of(i)].max));
  }
  return {{pack<T>(p), pack<T>(p + 2), pack<T>(p + 4), pack<T>(p + 6)},
          {(p[0] + p[1]) + (p[4] + p[5]), (p[2] + p[3]) + (p[6] + p[7])}};
}

// Ends a segment: adds the sums of the four lanes that share a row.
__device__ __forceinline__ Stats of_whole_row(Stats stats) {
  stats.sum += __shfl_xor_sync(~0u, stats.sum, 1);
  stats.sum += __shfl_xor_sync(~0u, stats.sum, 2);
  return stats;
}

// Adds a segment to the total of the earlier ones. If either saw no key, the other keeps its bits.
struct Fold {
  float total_weight, segment_weight;

  __device__ __forceinline__ float operator()(float total, float segment) const {
    return fmaf(segment, segment_weight, total * total_weight);
  }
};

// Updates `total`, and returns the fold for the outputs.
__device__ __forceinline__ Fold fold_stats(Stats& total, Stats segment) {
  const float top = fmaxf(total.max, segment.max);
  const Fold fold{sm90::fast_exp2(total.max - top), sm90::fast_exp2(segment.max - top)};
  total = {top, fold(total.sum, segment.sum)};
  return fold;
}

template <typename T>
__device__ __forceinline__ float sink_of(const Problem& problem, int head) {
  if (problem.sinks == nullptr) return -INFINITY;
  return kLog2E * (problem.sinks_dtype == Dtype::kFloat32
                       ? static_cast<const float*>(problem.sinks)[head]
                       : static_cast<float>(static_cast<const T*>(problem.sinks)[head]));
}

struct Normalizer {
  float factor, lse;
};

// The sink folds last, as a segment of one key with no value.
__device__ __forceinline__ Normalizer normalizer_of(Stats total, float sink) {
  const Fold fold = fold_stats(total, {sink, 1.0f});
  return {fold.total_weight * sm90::fast_reciprocal(total.sum), total.max + __log2f(total.sum)};
}

// `a * b + c` on words of two T.
template <typename T>
__device__ __forceinline__ uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  const Pair sum = __hfma2(reinterpret_cast<const Pair&>(a), reinterpret_cast<const Pair&>(b),
                           reinterpret_cast<const Pair&>(c));
  return reinterpret_cast<const uint32_t&>(sum);
}

// A `check` that starts at 0 stays 0 while the pairs are finite.
template <typename T>
__device__ __forceinline__ uint32_t check_finite(uint32_t pair, uint32_t check) {
  return fma_pair<T>(pair, 0, check);
}

// Turns -0 into +0, or everything into NaN.
template <typename T>
__device__ __forceinline__ uint32_t canonical(uint32_t pair, bool spoiled) {
  constexpr uint32_t kOnes = std::is_same_v<T, __half> ? 0x3c003c00 : 0x3f803f80;
  return fma_pair<T>(pair, kOnes, spoiled ? 0x7fff7fff : 0);
}

}  // namespace samebits::attention
