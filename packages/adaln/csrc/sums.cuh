// The two orders in which a row is summed. Neither depends on the number of threads.
#pragma once

#include "vectors.cuh"

namespace samebits::adaln {

// Lanes whose bit `distance` is set add up the `upper` values, and the others the `lower` ones:
// one level of two trees for one shuffle.
__device__ __forceinline__ float exchange(float lower, float upper, int distance) {
  const bool keeps_upper = threadIdx.x & distance;
  return (keeps_upper ? upper : lower) +
         __shfl_xor_sync(kAllLanes, keeps_upper ? lower : upper, distance);
}

__device__ __forceinline__ float butterfly(float value, int distance) {
  return value + __shfl_xor_sync(kAllLanes, value, distance);
}

__device__ __forceinline__ float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// Finishes forward's halving tree, given columns [8 t, 8 t + 8) of what is left in thread t. Its
// levels cross the warps, then the lanes, then the vector. One warp does them all and calls
// `finish(sum)`, whose result every thread gets. `scratch` has two elements a thread.
template <typename Finish>
__device__ __forceinline__ float halving_sum(const Floats& values, float4* scratch, float* result,
                                             Finish&& finish) {
  const int threads = blockDim.x;
  float4* mine = scratch + threadIdx.x;
  mine[0] = {values[0], values[1], values[2], values[3]};
  mine[threads] = {values[4], values[5], values[6], values[7]};
  __syncthreads();
  // Blocks differ in the warp that does it, which spreads the work over a processor's schedulers.
  if (threadIdx.x / kWarp == (blockIdx.x * 0x9E3779B1u >> 16 & threads / kWarp - 1)) {
    float4* first = scratch + threadIdx.x % kWarp;
    const auto across_warps = [threads](float4* column) {
#pragma unroll 1
      for (int half = threads / 2; half >= 4 * kWarp; half /= 2) {
#pragma unroll 1
        for (int at = 0; at < half; at += kWarp) column[at] = column[at] + column[at + half];
      }
      if (threads == kWarp) return column[0];
      if (threads == 2 * kWarp) return column[0] + column[kWarp];
      return (column[0] + column[2 * kWarp]) + (column[kWarp] + column[3 * kWarp]);
    };
    const float4 low = across_warps(first), high = across_warps(first + threads);
    // Lane bits 16, 8 and 4 are summed over and come to stand for column bits 4, 2 and 1.
    const float even = exchange(exchange(low.x, high.x, 16), exchange(low.z, high.z, 16), 8);
    const float odd = exchange(exchange(low.y, high.y, 16), exchange(low.w, high.w, 16), 8);
    const float column = butterfly(butterfly(exchange(even, odd, 4), 2), 1);
    const float finished = finish(butterfly(butterfly(butterfly(column, 16), 8), 4));
    if (threadIdx.x % kWarp == 0) *result = finished;
  }
  __syncthreads();
  return *result;
}

// Backward adds neighbours, so its levels cross the vector, then the lanes, then the warps.
__device__ __forceinline__ float pairwise_sum(const Floats& v) {
  return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
}

// Two pairwise sums over a warp: even lanes get the first, and odd lanes the second.
__device__ __forceinline__ float pairwise_sums(float first, float second) {
  float sum = exchange(first, second, 1);
#pragma unroll
  for (int distance = 2; distance < kWarp; distance *= 2) sum = butterfly(sum, distance);
  return sum;
}

}  // namespace samebits::adaln
