// Finding rows, and moving 16-byte vectors between memory and float32 registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "samebits/types.h"

namespace samebits {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <typename T>
constexpr int kPerVector = 16 / sizeof(T);

template <typename T>
__device__ __forceinline__ T* row_start(const Rows& rows, int64_t row) {
  T* data = static_cast<T*>(rows.data);
  if (row < rows.inner) return data + row * rows.inner_stride;  // most tensors have one level
  const int64_t above = row / rows.inner, outer = above / rows.middle;
  return data + (row - above * rows.inner) * rows.inner_stride +
         (above - outer * rows.middle) * rows.middle_stride + outer * rows.outer_stride;
}

__host__ __device__ inline bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

// How many elements `address` lies past a vector boundary.
template <typename T>
__device__ __forceinline__ int misalignment(const T* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 / sizeof(T);
}

// Whether every row starts and ends on a vector boundary.
template <typename T>
__host__ __device__ bool is_aligned(const Rows& rows) {
  const int64_t steps = rows.width | rows.inner_stride | rows.middle_stride | rows.outer_stride;
  return is_aligned(rows.data) && steps % kPerVector<T> == 0;
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The elements of one 32-bit word, as float32.
template <typename T>
__device__ __forceinline__ void unpack(uint32_t word, float* values) {
  if constexpr (std::is_same_v<T, float>) {
    values[0] = __uint_as_float(word);
  } else if constexpr (std::is_same_v<T, __half>) {
    const float2 pair = __half22float2(reinterpret_cast<const __half2&>(word));
    values[0] = pair.x, values[1] = pair.y;
  } else {
    values[0] = __uint_as_float(word << 16), values[1] = __uint_as_float(word & 0xffff0000u);
  }
}

// One word of T, rounded to nearest even.
template <typename T>
__device__ __forceinline__ uint32_t pack(const float* values) {
  if constexpr (std::is_same_v<T, float>) {
    return __float_as_uint(values[0]);
  } else if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(values[0], values[1]);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(values[0], values[1]);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

// N consecutive elements in registers, still in their stored type.
template <typename T, int N>
struct Packed {
  static_assert(N % kPerVector<T> == 0, "whole vectors only");
  static constexpr int kVectors = N / kPerVector<T>, kWords = 4 * kVectors;
  static constexpr int kPerWord = 4 / sizeof(T);
  uint32_t words[kWords];

  // `source` is aligned.
  __device__ __forceinline__ void load(const T* source) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const uint4 vector = reinterpret_cast<const uint4*>(source)[v];
      words[4 * v] = vector.x, words[4 * v + 1] = vector.y;
      words[4 * v + 2] = vector.z, words[4 * v + 3] = vector.w;
    }
  }

  // Columns [column, column + N) of a row with any alignment. Those outside [0, width) get `fill`.
  template <typename Index>
  __device__ __forceinline__ void load_window(const T* row, Index column, Index width, T fill) {
    const T* source = row + column;
    if (is_aligned(source) && column >= 0 && column + N <= width) return load(source);
    if (column >= kPerVector<T> && column + N + kPerVector<T> <= width) return load_around(source);
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      T elements[kPerWord];
#pragma unroll
      for (int i = 0; i < kPerWord; ++i) {
        const Index at = column + w * kPerWord + i;
        elements[i] = at >= 0 && at < width ? row[at] : fill;
      }
      memcpy(&words[w], elements, 4);
    }
  }

  // Reads the aligned vectors that cover an unaligned `source`, and shifts them into place.
  __device__ __forceinline__ void load_around(const T* source) {
    const int skew = reinterpret_cast<uintptr_t>(source) % 16;
    Packed<T, N + kPerVector<T>> wide;
    wide.load(source - skew / sizeof(T));
#pragma unroll
    for (int w = 0; w < kWords + 2; ++w) {
      wide.words[w] = skew & 8 ? wide.words[w + 2] : wide.words[w];
    }
#pragma unroll
    for (int w = 0; w < kWords + 1; ++w) {
      wide.words[w] = skew & 4 ? wide.words[w + 1] : wide.words[w];
    }
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      words[w] = __funnelshift_r(wide.words[w], wide.words[w + 1], 8 * (skew & 2));
    }
  }

  // `target` is aligned.
  __device__ __forceinline__ void store(T* target) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      reinterpret_cast<uint4*>(target)[v] =
          make_uint4(words[4 * v], words[4 * v + 1], words[4 * v + 2], words[4 * v + 3]);
    }
  }

  // The counterpart of load_window. It is fast only where `row + column` is aligned.
  template <typename Index>
  __device__ __forceinline__ void store_window(T* row, Index column, Index width) const {
    if (is_aligned(row + column) && column >= 0 && column + N <= width) return store(row + column);
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      T elements[kPerWord];
      memcpy(elements, &words[w], 4);
#pragma unroll
      for (int i = 0; i < kPerWord; ++i) {
        const Index at = column + w * kPerWord + i;
        if (at >= 0 && at < width) row[at] = elements[i];
      }
    }
  }

  __device__ __forceinline__ void to_floats(float (&values)[N]) const {
#pragma unroll
    for (int w = 0; w < kWords; ++w) unpack<T>(words[w], &values[w * kPerWord]);
  }

  __device__ __forceinline__ void from_floats(const float (&values)[N]) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) words[w] = pack<T>(&values[w * kPerWord]);
  }
};

}  // namespace samebits
