// A team is the threads that hold one row in their registers: part of a warp, or several warps.
#pragma once

#include "samebits/reduce.cuh"
#include "samebits/row.cuh"

namespace samebits::norm {

// A team of `1 << lane_bits` lanes in each of `warps` warps.
struct TeamShape {
  int width, lane_bits, warps;
  int warps_padded;  // to a power of two

  TeamShape(int64_t row_width, int vectors) : width(row_width), lane_bits(0), warps_padded(1) {
    const int threads = ceil_div(width, vectors * kRowVector);
    while (1 << lane_bits < min(threads, kWarp)) ++lane_bits;
    warps = ceil_div(threads, kWarp);
    while (warps_padded < warps) warps_padded *= 2;
  }

  __host__ __device__ int threads() const { return warps << lane_bits; }
};

// Each warp of a team holds a run of columns. Its lanes take the run's vectors in turn, so that
// their loads are contiguous.
template <int Vectors>
struct Team {
  const TeamShape& shape;
  int index;  // in the block
  int member, first_column;

  __device__ __forceinline__ explicit Team(const TeamShape& team_shape) : shape(team_shape) {
    index = threadIdx.x >> shape.lane_bits;
    if (shape.warps > 1) index = shape.threads() == blockDim.x ? 0 : index / shape.warps;
    member = threadIdx.x - index * shape.threads();
    first_column = (member / kWarp * kWarp * Vectors + member % kWarp) * kRowVector;
  }

  __device__ __forceinline__ int column_of(int v) const {
    return first_column + (v * kRowVector << shape.lane_bits);
  }

  // Makes the compiler derive each vector's offsets and bounds again. Holding them would spill.
  __device__ __forceinline__ void forget_columns() {
    if (Vectors > 1) asm volatile("" : "+r"(first_column));
  }

  // Calls `body(v, column)` for the thread's vectors that start before `end`.
  template <typename Body>
  __device__ __forceinline__ void each_vector(int end, Body&& body) const {
    unrolled<Vectors>([&](int v) {
      if (column_of(v) < end) body(v, column_of(v));
    });
  }

  // Finishes N of the contract's row means. `sums[n][v]` is the pairwise sum of vector v, or 0.
  // The whole block calls it. Calls that alternate between two `warp_sums` need no barrier between.
  template <int N>
  __device__ __forceinline__ void means(float (&sums)[N][Vectors], float (&warp_sums)[N][kWarp],
                                        float (&result)[N]) const {
    group_pairwise_sums(reinterpret_cast<float (&)[N * Vectors]>(sums), 1 << shape.lane_bits);
    unrolled<N>([&](int n) { result[n] = pairwise_sum(sums[n]); });
    if (shape.warps > 1) {
      const int warp = threadIdx.x % kWarp & shape.warps_padded - 1;
      if (threadIdx.x % kWarp == 0) {
        unrolled<N>([&](int n) { warp_sums[n][threadIdx.x / kWarp] = result[n]; });
      }
      __syncthreads();
      unrolled<N>([&](int n) {
        result[n] = warp < shape.warps ? warp_sums[n][index * shape.warps + warp] : 0.0f;
      });
      group_pairwise_sums(result, shape.warps_padded);
    }
    unrolled<N>([&](int n) { result[n] = (result[n] + 0.0f) / shape.width; });
  }
};

// The pairwise sum of `term(i)` over the columns of a vector that are inside the row.
template <bool Aligned, typename Term>
__device__ __forceinline__ float vector_sum(int column, int width, Term&& term) {
  Float8 terms;
  each_column([&](int i) { terms[i] = Aligned || column + i < width ? term(i) : 0.0f; });
  return pairwise_sum(terms);
}

}  // namespace samebits::norm
