// The contract's scores and weights, for a warp that holds one token.
#pragma once

#include "elements.cuh"
#include "moe.h"
#include "samebits/numerics.cuh"
#include "samebits/reduce.cuh"
#include "samebits/sigmoid.cuh"

namespace samebits::moe {

constexpr float kSigmoidEpsilon = 1e-20f;  // as in contract.py

// A lane holds the experts lane, lane + 32 and so on.
__device__ __forceinline__ int expert_of(int i) { return i * kWarp + lane_index(); }

template <int N>
__device__ __forceinline__ void load_experts(const Rows& rows, int64_t row, float absent,
                                             float (&values)[N]) {
  const int width = rows.width;
  with_row(rows, row, [&](auto* start) {
    std::decay_t<decltype(*start)> stored[N];  // converted later, so that the loads overlap
    unrolled<N>([&](int i) { stored[i] = start[min(expert_of(i), width - 1)]; });
    unrolled<N>([&](int i) { values[i] = expert_of(i) < width ? float(stored[i]) : absent; });
  });
}

__device__ __forceinline__ float warp_max(float value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = max_nan(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

__device__ __forceinline__ float exponential(float x) { return portable_exp2(x * float(kLog2e)); }

__device__ __forceinline__ float sigmoid(float x) {
  Sigmoid sigmoid(max_nan(x, kLowestSigmoidArgument));
  // Else the compiler skips this work where x saturates, with a branch for each value.
  asm volatile("" : "+f"(sigmoid.reciprocal));
  return sigmoid.times(1.0f);
}

// The softmax over all of a token's experts.
struct Softmax {
  float highest, total;

  // Absent experts are -inf.
  template <int N>
  __device__ __forceinline__ void fit(const float (&logits)[N]) {
    highest = logits[0];
    unrolled<N>([&](int i) { highest = max_nan(highest, logits[i]); });
    highest = warp_max(highest);
    float terms[N];
    unrolled<N>([&](int i) { terms[i] = exponential(logits[i] - highest); });
    total = warp_tree_sum(tree_sum(terms));
  }

  __device__ __forceinline__ float operator()(float logit) const {
    return exponential(logit - highest) / total;
  }
};

__device__ __forceinline__ bool weighs_by_all_experts(const Scoring& scoring) {
  return !scoring.sigmoid && !scoring.normalize;
}

// A lane's choice. `share` is its weight before the scale, and 0 unless `valid`.
struct Weight {
  float score, total, share;

  __device__ __forceinline__ Weight(const Scoring& scoring, const Softmax& softmax, float logit,
                                    bool valid) {
    if (scoring.sigmoid) {
      score = sigmoid(logit);
    } else if (scoring.normalize) {
      score = exponential(logit - warp_max(valid ? logit : -CUDART_INF_F));
    } else {
      score = softmax(logit);
    }
    total = 1.0f;
    if (scoring.normalize) {
      total = warp_tree_sum(valid ? score : 0.0f) + (scoring.sigmoid ? kSigmoidEpsilon : 0.0f);
    }
    share = valid ? score / total : 0.0f;
  }
};

// Calls `body` with the number of experts that a lane holds, as a compile-time constant.
template <typename Body>
void with_experts_per_lane(int64_t experts, Body&& body) {
  if (experts <= 4 * kWarp) return body(std::integral_constant<int, 4>{});
  if (experts <= 8 * kWarp) return body(std::integral_constant<int, 8>{});
  if (experts <= 16 * kWarp) return body(std::integral_constant<int, 16>{});
  body(std::integral_constant<int, 32>{});
}

}  // namespace samebits::moe
