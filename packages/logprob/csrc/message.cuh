// The words that a vocabulary shard sends for each row: see message.py.
#pragma once

#include "shards.h"
#include "summary.cuh"

namespace samebits::logprob {

constexpr int kLargest = 3 * kBins, kPartWords = kLargest + 1;
constexpr int kStart = kPartWords, kStop = kStart + 1, kEdges = kStop + 1;
constexpr int kPicked = kEdges + kGroup;

template <typename Word>
__device__ __forceinline__ Word* message_of(Word* messages, int64_t row, const Targets& targets) {
  return messages + row * (kPicked + targets.per_row);
}

// Where the capped logit of `id` goes, if the shard's edges cut its group.
__device__ __forceinline__ float* edge_of(int64_t* message, const Shard& shard, int id) {
  const bool in_head = id - id % kGroup < shard.start;
  return reinterpret_cast<float*>(message + kEdges) + (in_head ? 0 : kGroup) + id % kGroup;
}

__device__ __forceinline__ int ring_slot(int ring, int64_t top, int age) {
  return ring * kBins + ((static_cast<int>(top) - age) & (kBins - 1));
}

template <bool Stats>
__device__ __forceinline__ void store_part(int64_t* part, const Summary<Stats>& summary) {
  const bool finite = fabsf(summary.largest) < CUDART_INF_F;
#pragma unroll
  for (int age = 0; age < kBins; ++age) {
    const auto& linear = summary.linear.sums[age];
    part[ring_slot(0, summary.linear.top, age)] = finite ? linear[0] : 0;
    part[ring_slot(1, summary.linear.top, age)] = finite && Stats ? linear[Stats] : 0;
    part[ring_slot(2, summary.squares.top, age)] =
        finite && Stats ? summary.squares.sums[age][0] : 0;
  }
  part[kLargest] = __float_as_int(summary.largest + 0.0f);
}

template <bool Stats>
__device__ __forceinline__ Summary<Stats> load_part(const int64_t* part, float scale) {
  const float largest = fminf(__int_as_float(static_cast<int>(part[kLargest])), CUDART_INF_F);
  const int64_t exponent = anchor_of(largest, scale).exponent;
  Summary<Stats> summary{largest, {exponent >> 4, {}}, {exponent >> 3, {}}};
#pragma unroll
  for (int age = 0; age < kBins; ++age) {
#pragma unroll
    for (int i = 0; i < summary.kLinear; ++i) {
      summary.linear.sums[age][i] = part[ring_slot(i, summary.linear.top, age)];
    }
    if constexpr (Stats)
      summary.squares.sums[age][0] = part[ring_slot(2, summary.squares.top, age)];
  }
  return summary;
}

template <int N>
__device__ __forceinline__ void add_to_bin(Bins<N>& bins, int64_t bin, const int64_t (&values)[N]) {
  if (bin > bins.top) bins.raise(bin);
  const int depth = min(bins.top - bin, int64_t{kBins});
#pragma unroll
  for (int age = 0; age < kBins; ++age) {
#pragma unroll
    for (int i = 0; i < N; ++i) bins.sums[age][i] += age == depth ? values[i] : 0;
  }
}

// Adds a group of capped logits where no shared memory is free for rings.
template <bool Stats>
__device__ __forceinline__ void add_group(Summary<Stats>& summary, const float (&z)[kGroup],
                                          float scale) {
  float lanes[4];
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    lanes[i % 4] = i < 4 ? z[i] : max_nan(lanes[i % 4], z[i]);
  }
  const float largest = max_nan(max_nan(lanes[0], lanes[1]), max_nan(lanes[2], lanes[3]));
  summary.largest = fmaxf(summary.largest, fminf(largest, CUDART_INF_F));
  if (!(fabsf(largest) < CUDART_INF_F)) return;
  const Anchor anchor = anchor_of(largest, scale);
  // A constant pivot of 0 saves a subtraction a logit.
  const Terms terms = anchor.pivot == 0.0f
                          ? group_terms<false>(z, scale, {anchor.exponent, 0.0f, anchor.offset})
                          : group_terms<false>(z, scale, anchor);
  if constexpr (Stats) {
    add_to_bin(summary.linear, anchor.exponent >> 4, {terms.mass(), terms.moment()});
    add_to_bin(summary.squares, anchor.exponent >> 3, {terms.square()});
  } else {
    add_to_bin(summary.linear, anchor.exponent >> 4, {terms.mass()});
  }
}

}  // namespace samebits::logprob
