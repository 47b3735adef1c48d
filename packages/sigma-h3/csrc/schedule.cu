// A point costs a few instructions and no read, so kernels recompute points instead of passing
// them on: one pass counts those that stay, and a second writes them where the counts say.
#include "samebits/launch.cuh"
#include "samebits/memory.cuh"
#include "sigma_h3.h"

namespace samebits::sigma_h3 {
namespace {

constexpr int kTile = 4096;  // as SCHEDULE_TILE in contract.py
constexpr int kThreads = 512, kWarps = kThreads / kWarp, kRounds = kTile / kThreads;

__device__ __forceinline__ float sigma_at(const Points& points, int i) {
  const float base = i < points.count / 2 ? fmaf(points.step, i, 1.0f)
                                          : 0.0f - points.step * (points.count - 1 - i);
  return points.a * base / (1.0f + points.b * base);
}

// A warp takes consecutive points, 32 in each round.
__device__ __forceinline__ int point_of(int round) {
  return blockIdx.x * kTile + (threadIdx.x / kWarp * kRounds + round) * kWarp + threadIdx.x % kWarp;
}

// The lanes whose point differs from the one before it.
__device__ __forceinline__ unsigned lanes_that_stay(const Points& points, int i, float sigma) {
  return __ballot_sync(kAllLanes, i < points.count && (i == 0 || sigma != sigma_at(points, i - 1)));
}

// Adds up a value that each warp has, over the warps below `end`. Call it once for each `shared`.
__device__ __forceinline__ int sum_of_warps(int value, int end, int (&shared)[kWarps]) {
  const int lane = threadIdx.x % kWarp;
  if (lane == 0) shared[threadIdx.x / kWarp] = value;
  __syncthreads();
  return __reduce_add_sync(kAllLanes, lane < end ? shared[lane] : 0);
}

// Grid: points / kThreads. A thread writes one point.
__global__ void __launch_bounds__(kThreads) write_all_kernel(Points points, Schedule out) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  const float sigma = sigma_at(points, i);
  if (i < points.count) out.sigmas[i] = sigma;
  if (i < points.count - 1) out.timesteps[i] = 1.0f - sigma;
}

// Grid: tiles. A block counts the points of its tile that stay.
__global__ void __launch_bounds__(kThreads) count_kernel(Points points, int* tile_counts) {
  __shared__ int counts[kWarps];
  int count = 0;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int i = point_of(round);
    count += __popc(lanes_that_stay(points, i, sigma_at(points, i)));
  }
  count = sum_of_warps(count, kWarps, counts);
  if (threadIdx.x == 0) tile_counts[blockIdx.x] = count;
}

// Grid: tiles. A block writes the points of its tile that stay, after those of earlier tiles.
__global__ void __launch_bounds__(kThreads) write_distinct_kernel(Points points, Schedule out) {
  __shared__ int earlier_tiles[kWarps], earlier_warps[kWarps];
  int earlier = 0;
  for (int tile = threadIdx.x; tile < blockIdx.x; tile += kThreads) {
    earlier += out.tile_counts[tile];
  }

  float sigmas[kRounds];
  unsigned staying[kRounds];
  int count = 0;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    sigmas[round] = sigma_at(points, point_of(round));
    staying[round] = lanes_that_stay(points, point_of(round), sigmas[round]);
    count += __popc(staying[round]);
  }
  int next = sum_of_warps(__reduce_add_sync(kAllLanes, earlier), kWarps, earlier_tiles) +
             sum_of_warps(count, threadIdx.x / kWarp, earlier_warps);

  const unsigned lane_bit = 1u << threadIdx.x % kWarp;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    if (staying[round] & lane_bit) {
      const int slot = next + __popc(staying[round] & (lane_bit - 1));
      out.sigmas[slot] = sigmas[round];
      if (point_of(round) < points.count - 1) {
        out.timesteps[slot] = 1.0f - sigmas[round];
      } else {
        *out.length = slot + 1;  // the last point is the only zero, so it always stays
      }
    }
    next += __popc(staying[round]);
  }
}

}  // namespace

void build_schedule(const Points& points, const Schedule& out, Stream stream) {
  if (out.length == nullptr) {
    return launch(write_all_kernel, {ceil_div(points.count, kThreads), kThreads}, stream, points,
                  out);
  }
  const int64_t tiles = ceil_div(points.count, kTile);
  if (tiles > 1) launch(count_kernel, {tiles - 1, kThreads}, stream, points, out.tile_counts);
  launch(write_distinct_kernel, {tiles, kThreads}, stream, points, out);
}

}  // namespace samebits::sigma_h3
