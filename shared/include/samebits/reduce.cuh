// Sums in a fixed order, over a thread's values, a warp or a block. docs/numerics.md defines the
// two orders: `tree` adds the upper half to the lower half, and `pairwise` adds neighbours.
#pragma once

#include "samebits/memory.cuh"

namespace samebits {

// One butterfly step: adds the value of lane `lane ^ distance`.
template <typename T>
__device__ __forceinline__ T butterfly_add(T value, int distance) {
  return value + __shfl_xor_sync(kAllLanes, value, distance);
}

// One butterfly step of two sums, for one shuffle. Lanes whose bit `distance` is clear get the sum
// of `first`, and the others that of `second`.
__device__ __forceinline__ float butterfly_add(float first, float second, int distance) {
  const bool keeps_second = threadIdx.x & distance;
  return (keeps_second ? second : first) +
         __shfl_xor_sync(kAllLanes, keeps_second ? first : second, distance);
}

// Overwrites `values`.
template <typename T, int N>
__device__ __forceinline__ T tree_sum(T (&values)[N]) {
  static_assert((N & (N - 1)) == 0, "pad to a power of two");
#pragma unroll
  for (int half = N / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      if (i < half) values[i] += values[i + half];
    }
  }
  return values[0];
}

// Every lane gets the sum.
template <typename T>
__device__ __forceinline__ T warp_tree_sum(T value) {
#pragma unroll
  for (int half = kWarp / 2; half > 0; half /= 2) value = butterfly_add(value, half);
  return value;
}

// Sums one value a thread. Only warp 0 gets the sum. A second call needs a barrier before it.
template <int Threads, typename T>
__device__ __forceinline__ T block_tree_sum(T value) {
  __shared__ T all[Threads];
  all[threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.x >= kWarp) return value;
  T by_warp[Threads / kWarp];
#pragma unroll
  for (int warp = 0; warp < Threads / kWarp; ++warp)
    by_warp[warp] = all[warp * kWarp + threadIdx.x];
  return warp_tree_sum(tree_sum(by_warp));
}

__device__ __forceinline__ float4 add4(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// Sums a row whose columns [8 t, 8 t + 8) are in thread t, in a block of 32 * 2^n threads. One warp
// adds across warps, then lanes, then the 8 columns, and calls `finish(sum)`. Every thread gets
// what that returns. `scratch` (two float4 a thread) and `result` are in shared memory.
template <typename Finish>
__device__ __forceinline__ float row_tree_sum(const float (&values)[8], float4* scratch,
                                              float* result, Finish&& finish) {
  const int threads = blockDim.x;
  float4* own = scratch + threadIdx.x;
  own[0] = {values[0], values[1], values[2], values[3]};
  own[threads] = {values[4], values[5], values[6], values[7]};
  __syncthreads();
  // A hash of the block's index picks the warp, to spread the work over the SM's four schedulers.
  if (threadIdx.x / kWarp == (blockIdx.x * 0x9E3779B1u >> 16 & threads / kWarp - 1)) {
    float4* first = scratch + threadIdx.x % kWarp;
    const auto across_warps = [threads](float4* column) {
#pragma unroll 1
      for (int half = threads / 2; half >= 4 * kWarp; half /= 2) {
#pragma unroll 1
        for (int at = 0; at < half; at += kWarp) column[at] = add4(column[at], column[at + half]);
      }
      if (threads == kWarp) return column[0];
      if (threads == 2 * kWarp) return add4(column[0], column[kWarp]);
      return add4(add4(column[0], column[2 * kWarp]), add4(column[kWarp], column[3 * kWarp]));
    };
    const float4 low = across_warps(first), high = across_warps(first + threads);
    // Each of the first three steps also halves the values a lane holds, so that lane l is left
    // with column l / 4 alone.
    const float even =
        butterfly_add(butterfly_add(low.x, high.x, 16), butterfly_add(low.z, high.z, 16), 8);
    const float odd =
        butterfly_add(butterfly_add(low.y, high.y, 16), butterfly_add(low.w, high.w, 16), 8);
    const float column = butterfly_add(butterfly_add(butterfly_add(even, odd, 4), 2), 1);
    const float finished = finish(butterfly_add(butterfly_add(butterfly_add(column, 16), 8), 4));
    if (threadIdx.x % kWarp == 0) *result = finished;
  }
  __syncthreads();
  return *result;
}

// Of the `Count` values from `First` on.
template <int N, int First = 0, int Count = N>
__device__ __forceinline__ float pairwise_sum(const float (&values)[N]) {
  static_assert((Count & (Count - 1)) == 0, "pad to a power of two");
  if constexpr (Count == 1) {
    return values[First];
  } else {
    constexpr int kHalf = Count / 2;
    return pairwise_sum<N, First, kHalf>(values) + pairwise_sum<N, First + kHalf, kHalf>(values);
  }
}

// Over each aligned group of `Lanes` lanes, all of which get the sum.
template <int Lanes = kWarp>
__device__ __forceinline__ float warp_pairwise_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) value = butterfly_add(value, distance);
  return value;
}

// The same for each of N values, in groups whose size is a power of two known only at run time.
template <int N>
__device__ __forceinline__ void group_pairwise_sums(float (&values)[N], int lanes) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance >= lanes) break;
    unrolled<N>([&](int i) { values[i] = butterfly_add(values[i], distance); });
  }
}

// Two sums for the shuffles of one: even lanes get that of `first`, and odd lanes that of `second`.
__device__ __forceinline__ float warp_pairwise_sums(float first, float second) {
  float sum = butterfly_add(first, second, 1);
#pragma unroll
  for (int distance = 2; distance < kWarp; distance *= 2) sum = butterfly_add(sum, distance);
  return sum;
}

// The same over a block. `warp_sums` is in shared memory, and holds 0 for absent warps. Calls that
// alternate between two such buffers need no barrier between them.
__device__ __forceinline__ float block_pairwise_sums(float first, float second,
                                                     float (&warp_sums)[kWarp][2]) {
  const int lane = threadIdx.x % kWarp;
  const float sum = warp_pairwise_sums(first, second);
  if (lane < 2) warp_sums[threadIdx.x / kWarp][lane] = sum;
  __syncthreads();
  return warp_pairwise_sums(warp_sums[lane][0], warp_sums[lane][1]);
}

}  // namespace samebits
