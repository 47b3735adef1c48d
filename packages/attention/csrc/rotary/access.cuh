// The widest access that a tensor's addresses allow, and a thread's place in the work.
#pragma once

#include "rotary.h"
#include "samebits/launch.cuh"
#include "samebits/memory.cuh"

namespace samebits::rotary {

constexpr int kThreads = 256;

// N elements that one instruction moves.
template <typename T, int N>
struct alignas(sizeof(T) * N) Vector {
  T elements[N];
};

inline int item_size(const Rows& rows) { return rows.dtype == Dtype::kFloat32 ? 4 : 2; }

// The OR of the address and of all steps, in elements: a power of two divides it if it divides
// each.
inline int64_t offsets_of(const Rows& rows) {
  const int64_t start = reinterpret_cast<uintptr_t>(rows.data) / item_size(rows);
  return start | rows.width | rows.inner_stride | rows.middle_stride | rows.outer_stride;
}

inline int64_t offsets_of(const Tokens& x) { return offsets_of(x.first_heads) | x.head_stride; }

// Threads are numbered by token, then by head or group of heads, then by place in the head.
struct Place {
  int64_t token;
  int head, column;
};

__device__ __forceinline__ Place thread_place(unsigned heads, unsigned columns) {
  const uint64_t thread = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const uint64_t token = thread / (heads * columns);
  const unsigned in_token = thread - token * (heads * columns);
  return {int64_t(token), int(in_token / columns), int(in_token % columns)};
}

}  // namespace samebits::rotary
