// Row addresses, and vectorised loads and stores of a dtype known at compile time.
#pragma once

#include "samebits/convert.cuh"
#include "samebits/types.h"

namespace samebits {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls `body(i)` for i in [0, N), unrolled.
template <int N, typename Body>
__device__ __forceinline__ void unrolled(Body&& body) {
#pragma unroll
  for (int i = 0; i < N; ++i) body(i);
}

// Elements in a 16-byte vector.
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

// N consecutive elements in registers, still in their stored type. Nothing waits for a load until
// `to_floats`, so several can be in flight.
template <typename T, int N>
struct Packed {
  static_assert(N % kPerVector<T> == 0, "whole vectors only");
  static constexpr int kVectors = N / kPerVector<T>, kWords = 4 * kVectors;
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
    if (column >= kPerVector<T> && column + N + kPerVector<T> <= width)
      return load_unaligned(source);
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      T elements[kPerWord<T>];
#pragma unroll
      for (int i = 0; i < kPerWord<T>; ++i) {
        const Index at = column + w * kPerWord<T> + i;
        elements[i] = at >= 0 && at < width ? row[at] : fill;
      }
      memcpy(&words[w], elements, 4);
    }
  }

  // Reads the aligned vectors that cover an unaligned `source`, and shifts them into place.
  __device__ __forceinline__ void load_unaligned(const T* source) {
    const int offset = reinterpret_cast<uintptr_t>(source) % 16;
    Packed<T, N + kPerVector<T>> wide;
    wide.load(source - offset / sizeof(T));
#pragma unroll
    for (int w = 0; w < kWords + 2; ++w) {
      wide.words[w] = offset & 8 ? wide.words[w + 2] : wide.words[w];
    }
#pragma unroll
    for (int w = 0; w < kWords + 1; ++w) {
      wide.words[w] = offset & 4 ? wide.words[w + 1] : wide.words[w];
    }
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      words[w] = __funnelshift_r(wide.words[w], wide.words[w + 1], 8 * (offset & 2));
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
      T elements[kPerWord<T>];
      memcpy(elements, &words[w], 4);
#pragma unroll
      for (int i = 0; i < kPerWord<T>; ++i) {
        const Index at = column + w * kPerWord<T> + i;
        if (at >= 0 && at < width) row[at] = elements[i];
      }
    }
  }

  __device__ __forceinline__ void to_floats(float (&values)[N]) const {
    unpack_all<T>(words, values);
  }

  __device__ __forceinline__ void from_floats(const float (&values)[N]) {
    pack_all<T>(values, words);
  }
};

// One access of 8 or 16 bytes, of whose N elements only the first `count` exist. It is one
// instruction where all exist and are aligned, and goes element by element elsewhere.
template <typename T, int N>
struct MaskedVector {
  static constexpr int kBytes = N * sizeof(T);
  static_assert(kBytes == 8 || kBytes == 16);
  struct alignas(kBytes) Vector {
    uint32_t words[kBytes / 4];
  } vector;

  static __device__ __forceinline__ bool is_whole(const T* address, int count) {
    return count >= N && reinterpret_cast<uintptr_t>(address) % kBytes == 0;
  }

  // Elements from `count` on read as +0.
  __device__ __forceinline__ void load(const T* source, int count) {
    if (is_whole(source, count)) {
      vector = *reinterpret_cast<const Vector*>(source);
      return;
    }
    T elements[N];
#pragma unroll
    for (int i = 0; i < N; ++i) elements[i] = i < count ? source[i] : T{};
    memcpy(&vector, elements, kBytes);
  }

  __device__ __forceinline__ void to_floats(float (&values)[N]) const {
    unpack_all<T>(vector.words, values);
  }

  static __device__ __forceinline__ void store(const float (&values)[N], T* target, int count) {
    Vector packed;
    pack_all<T>(values, packed.words);
    if (is_whole(target, count)) {
      *reinterpret_cast<Vector*>(target) = packed;
      return;
    }
    T elements[N];
    memcpy(elements, &packed, kBytes);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < count) target[i] = elements[i];
    }
  }
};

}  // namespace samebits
