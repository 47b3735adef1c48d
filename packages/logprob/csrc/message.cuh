// The message that a vocabulary shard sends for each row, in int64 words, as in message.py:
//
//   [0, kPartWords)    a part, that is, a stored Summary: three rings of bins, then the max logit
//   kStart, kStop      the shard's range of token ids
//   [kEdges, kPicked)  the float32 logits of the two groups that the shard's boundaries split: its
//                      head, which an earlier shard began, and its tail, which a later one ends
//   [kPicked, ...)     each target's logit, if the shard has it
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

// Where the message keeps the logit of `id`, which is in the shard's head or tail.
__device__ __forceinline__ float* edge_of(int64_t* message, const Shard& shard, int id) {
  const bool in_head = id - id % kGroup < shard.start;
  return reinterpret_cast<float*>(message + kEdges) + (in_head ? 0 : kGroup) + id % kGroup;
}

__device__ __forceinline__ int ring_slot(int ring, int64_t top, int depth) {
  return ring * kBins + ((static_cast<int>(top) - depth) & (kBins - 1));
}

template <bool Stats>
__device__ __forceinline__ void store_part(int64_t* part, const Summary<Stats>& summary) {
  const bool finite = fabsf(summary.max_logit) < CUDART_INF_F;
#pragma unroll
  for (int depth = 0; depth < kBins; ++depth) {
    const auto& linear = summary.linear.sums[depth];
    part[ring_slot(0, summary.linear.top, depth)] = finite ? linear[0] : 0;
    part[ring_slot(1, summary.linear.top, depth)] = finite && Stats ? linear[Stats] : 0;
    part[ring_slot(2, summary.squares.top, depth)] =
        finite && Stats ? summary.squares.sums[depth][0] : 0;
  }
  part[kLargest] = __float_as_int(summary.max_logit + 0.0f);
}

template <bool Stats>
__device__ __forceinline__ Summary<Stats> load_part(const int64_t* part, float scale) {
  const float max_logit = fminf(__int_as_float(static_cast<int>(part[kLargest])), CUDART_INF_F);
  const int64_t exponent = group_shift(max_logit, scale).exponent;
  Summary<Stats> summary{max_logit, {exponent >> 4, {}}, {exponent >> 3, {}}};
#pragma unroll
  for (int depth = 0; depth < kBins; ++depth) {
#pragma unroll
    for (int i = 0; i < summary.kLinear; ++i) {
      summary.linear.sums[depth][i] = part[ring_slot(i, summary.linear.top, depth)];
    }
    if constexpr (Stats)
      summary.squares.sums[depth][0] = part[ring_slot(2, summary.squares.top, depth)];
  }
  return summary;
}

template <int N>
__device__ __forceinline__ void add_to_bin(Bins<N>& bins, int64_t bin, const int64_t (&values)[N]) {
  if (bin > bins.top) bins.raise_top(bin);
  const int bin_depth = min(bins.top - bin, int64_t{kBins});
#pragma unroll
  for (int depth = 0; depth < kBins; ++depth) {
#pragma unroll
    for (int i = 0; i < N; ++i) bins.sums[depth][i] += depth == bin_depth ? values[i] : 0;
  }
}

// As Accumulator::add, with the bins in registers, for kernels with no shared memory to spare.
template <bool Stats>
__device__ __forceinline__ void add_group(Summary<Stats>& summary, const float (&z)[kGroup],
                                          float scale) {
  float lanes[4];
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    lanes[i % 4] = i < 4 ? z[i] : max_nan(lanes[i % 4], z[i]);
  }
  const float max_logit = max_nan(max_nan(lanes[0], lanes[1]), max_nan(lanes[2], lanes[3]));
  summary.max_logit = fmaxf(summary.max_logit, fminf(max_logit, CUDART_INF_F));
  if (!(fabsf(max_logit) < CUDART_INF_F)) return;
  const Shift shift = group_shift(max_logit, scale);
  // A constant pivot of 0 saves a subtraction a logit.
  const GroupSums sums = shift.pivot == 0.0f
                             ? group_sums<false>(z, scale, {shift.exponent, 0.0f, shift.offset})
                             : group_sums<false>(z, scale, shift);
  if constexpr (Stats) {
    add_to_bin(summary.linear, shift.exponent >> 4, {sums.sum_exp(), sums.sum_weighted()});
    add_to_bin(summary.squares, shift.exponent >> 3, {sums.sum_squared()});
  } else {
    add_to_bin(summary.linear, shift.exponent >> 4, {sums.sum_exp()});
  }
}

}  // namespace samebits::logprob
