// The widest access that a tensor's addresses allow, and a thread's place in the work.
#pragma once

#include "rotary.h"
#include "samebits/launch.cuh"
#include "samebits/memory.cuh"

namespace samebits::rotary {

constexpr int kThreads = 128;

// N elements that one instruction moves. They are held as words, so that nothing waits for a load
// before `to_floats`.
template <typename T, int N>
struct Vector {
  static constexpr int kBytes = N * sizeof(T);
  std::conditional_t<
      kBytes == 16, uint4,
      std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, T>>>
      bits;
  using Bits = decltype(bits);

  __device__ __forceinline__ void load(const T* source) {
    bits = *reinterpret_cast<const Bits*>(source);
  }
  __device__ __forceinline__ void store(T* target) const {
    *reinterpret_cast<Bits*>(target) = bits;
  }

  __device__ __forceinline__ void to_floats(float* values) const {
    if constexpr (kBytes == 2) values[0] = bits;
    const uint32_t* words = reinterpret_cast<const uint32_t*>(&bits);
    unrolled<kBytes / 4>([&](int w) { unpack<T>(words[w], values + w * kPerWord<T>); });
  }

  __device__ __forceinline__ void from_floats(const float* values) {
    if constexpr (kBytes == 2) bits = values[0];
    uint32_t* words = reinterpret_cast<uint32_t*>(&bits);
    unrolled<kBytes / 4>([&](int w) { words[w] = pack<T>(values + w * kPerWord<T>); });
  }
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
