// Where the sequences lie, and each token's place in its own.
#pragma once

#include "conv.h"
#include "samebits/memory.cuh"

namespace samebits::conv {

constexpr int kHistory = kMostTaps - 1;

// A token's reach is the number of earlier tokens of its sequence, up to kHistory, or one of these.
// Padding gives zeros. A token with a bad slot or malformed offsets is broken, and gives NaN.
constexpr int kPadding = -1, kBroken = -2;

// In two words, since a branch on the type would keep the loads from overlapping others.
__device__ __forceinline__ int64_t integer_at(const Integers& integers, int64_t index) {
  const int* words = integers.data + (index * integers.stride << integers.is_int64);
  const int low = words[0], high = words[integers.is_int64];
  return int64_t{integers.is_int64 ? high : low >> 31} << 32 | static_cast<uint32_t>(low);
}

struct Sequence {
  int64_t start, end, slot;
  int fault;  // kPadding, kBroken, or 0

  __device__ __forceinline__ Sequence(const Problem& problem, const State& state, int64_t index)
      : start(0), end(problem.length), slot(index) {
    if (problem.cu_seqlens.data) {
      start = integer_at(problem.cu_seqlens, index),
      end = integer_at(problem.cu_seqlens, index + 1);
    }
    if (state.slots.data) slot = integer_at(state.slots, index);
    const bool bad_slot = state.data && (slot < -1 || slot >= state.count);
    const bool bad_offsets = start < 0 || end < start || end > problem.length;
    fault = bad_slot || bad_offsets ? kBroken : slot == -1 ? kPadding : 0;
  }
};

__device__ __forceinline__ int reach_of(const Problem& problem, const State& state, int64_t row,
                                        int token) {
  if (token >= problem.length) return kPadding;
  int64_t index = row;
  if (problem.cu_seqlens.data) {
    // The last offset that is at most `token`, or the first.
    for (int64_t above = problem.sequences + 1; above - index > 1;) {
      const int64_t middle = (index + above) / 2;
      (integer_at(problem.cu_seqlens, middle) <= token ? index : above) = middle;
    }
    if (index == problem.sequences) return kPadding;
  }
  const Sequence sequence(problem, state, index);
  if (token < sequence.start) return kBroken;
  return sequence.fault ? sequence.fault : min(token - static_cast<int>(sequence.start), kHistory);
}

// The reaches of four tokens, a byte each.
struct Reaches {
  uint32_t word;

  __device__ __forceinline__ int operator[](int i) const { return int8_t(word >> 8 * i); }
  __device__ __forceinline__ bool all_full() const { return word == kHistory * 0x01010101u; }
};

}  // namespace samebits::conv
