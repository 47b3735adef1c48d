// For kernels that hold a row in registers, as norms do. A thread works on vectors of 8 consecutive
// columns. Dtypes are run-time values, so one kernel serves any mix of them.
#pragma once

#include "samebits/memory.cuh"

namespace samebits {

constexpr int kRowVector = 8;
using Float8 = float[kRowVector];

// Calls `body(i)` for each column of a vector.
template <typename Body>
__device__ __forceinline__ void each_column(Body&& body) {
  unrolled<kRowVector>(body);
}

// A block's size: the smallest power of two, from `min_threads` on, that covers a row with
// `vectors` a thread.
inline int threads_for_row(int width, int vectors, int min_threads) {
  int threads = kWarp;
  while (threads < min_threads || threads * vectors * kRowVector < width) threads *= 2;
  return threads;
}

// The dtype that T names, or the run-time one if T is void.
template <typename T>
__device__ __forceinline__ Dtype dtype_or(Dtype run_time) {
  return std::is_void_v<T> ? run_time : kDtype<T>;
}

__host__ __device__ constexpr int size_of(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

struct Row {
  char* data;
  Dtype dtype;

  __device__ __forceinline__ char* at(int column) const { return data + column * size_of(dtype); }
};

// A vector as it is stored. Nothing waits for a load until `to_floats`, so several can be in
// flight. `Aligned` says that the row is made of whole, aligned vectors.
template <bool Aligned>
struct RowVector {
  uint32_t words[kRowVector];  // 16-bit types fill the first half

  // `column` is inside the row. Columns past its end read as +0.
  __device__ __forceinline__ void load(Row row, int column, int width) {
    if constexpr (Aligned) {
      const uint4* source = reinterpret_cast<const uint4*>(row.at(column));
      set_half(0, source[0]);
      if (row.dtype == Dtype::kFloat32) set_half(1, source[1]);
    } else if (row.dtype == Dtype::kFloat32) {
      const uint32_t* source = reinterpret_cast<const uint32_t*>(row.at(column));
#pragma unroll
      for (int i = 0; i < kRowVector; ++i) words[i] = column + i < width ? source[i] : 0;
    } else {
      const uint16_t* source = reinterpret_cast<const uint16_t*>(row.at(column));
      const auto element = [&](int i) { return column + i < width ? uint32_t{source[i]} : 0; };
#pragma unroll
      for (int w = 0; w < kRowVector / 2; ++w) words[w] = element(2 * w) | element(2 * w + 1) << 16;
    }
  }

  __device__ __forceinline__ void store(Row row, int column, int width) const {
    if constexpr (Aligned) {
      uint4* target = reinterpret_cast<uint4*>(row.at(column));
      target[0] = make_uint4(words[0], words[1], words[2], words[3]);
      if (row.dtype == Dtype::kFloat32) {
        target[1] = make_uint4(words[4], words[5], words[6], words[7]);
      }
    } else if (row.dtype == Dtype::kFloat32) {
#pragma unroll
      for (int i = 0; i < kRowVector; ++i) {
        if (column + i < width) reinterpret_cast<uint32_t*>(row.at(column))[i] = words[i];
      }
    } else {
      uint16_t* target = reinterpret_cast<uint16_t*>(row.at(column));
#pragma unroll
      for (int i = 0; i < kRowVector; ++i) {
        if (column + i < width) target[i] = words[i / 2] >> 16 * (i % 2);
      }
    }
  }

  __device__ __forceinline__ void set_half(int half, uint4 bits) {
    words[4 * half] = bits.x, words[4 * half + 1] = bits.y;
    words[4 * half + 2] = bits.z, words[4 * half + 3] = bits.w;
  }

  __device__ __forceinline__ void to_floats(Dtype dtype, Float8& values) const {
    unpack_all(dtype, words, values);
  }

  __device__ __forceinline__ void from_floats(Dtype dtype, const Float8& values) {
    pack_all(dtype, values, words);
  }
};

template <bool Aligned>
__device__ __forceinline__ void load_floats(Row row, int column, int width, Float8& values) {
  RowVector<Aligned> vector;
  vector.load(row, column, width);
  vector.to_floats(row.dtype, values);
}

template <bool Aligned>
__device__ __forceinline__ void store_floats(Row row, int column, int width, const Float8& values) {
  RowVector<Aligned> vector;
  vector.from_floats(row.dtype, values);
  vector.store(row, column, width);
}

// A thread's part of a row that a block holds: vectors t, t + threads and so on. They stay in their
// stored type, since fewer registers let more blocks share an SM.
template <bool Aligned, int Vectors>
struct RowFragment {
  int width;
  Dtype dtype;
  RowVector<Aligned> vectors[Vectors];

  __device__ static int column_of(int v) { return (v * blockDim.x + threadIdx.x) * kRowVector; }

  // Calls `body(v, column)` for the vectors that start inside the row.
  template <typename Body>
  __device__ __forceinline__ void each_vector(Body&& body) const {
#pragma unroll
    for (int v = 0; v < Vectors; ++v) {
      if (column_of(v) < width) body(v, column_of(v));
    }
  }

  __device__ __forceinline__ void load(Row row) {
    each_vector([&](int v, int column) { vectors[v].load(row, column, width); });
  }

  // What a column past the row's end adds. `tree_sum` pads to a power of two with +0. A row that
  // is one already has no padding, and only -0 leaves every sum as it is.
  __device__ __forceinline__ float padding() const { return width & (width - 1) ? 0.0f : -0.0f; }

  // The thread's levels of the row's `tree_sum` of `term(value)`; `row_tree_sum` does the rest.
  // Skipping the vectors past the row's end can leave -0 for +0, so add `padding()` to the total.
  template <typename Term>
  __device__ __forceinline__ void partial_sums(Float8& sums, Term&& term) const {
    if (column_of(0) < width) return subtree<0, 1>(sums, term);
    each_column([&](int i) { sums[i] = padding(); });
  }

  // Sums vectors First, First + Step and so on.
  template <int First, int Step, typename Term>
  __device__ __forceinline__ void subtree(Float8& sums, Term&& term) const {
    if constexpr (First + Step >= Vectors) {
      vectors[First].to_floats(dtype, sums);
      each_column([&](int i) {
        sums[i] = Aligned || column_of(First) + i < width ? term(sums[i]) : padding();
      });
    } else {
      subtree<First, 2 * Step>(sums, term);
      if (column_of(First + Step) >= width) return;
      Float8 upper;
      subtree<First + Step, 2 * Step>(upper, term);
      each_column([&](int i) { sums[i] += upper[i]; });
    }
  }
};

}  // namespace samebits
