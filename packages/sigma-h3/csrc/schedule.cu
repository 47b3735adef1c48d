// Builds the sigma schedule, dropping each point that equals the one before it. This is a stream
// compaction in two passes: count, then write. Both compute the points, which is cheaper than a
// load.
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
__device__ __forceinline__ int point_index(int round) {
  return blockIdx.x * kTile + (threadIdx.x / kWarp * kRounds + round) * kWarp + threadIdx.x % kWarp;
}

// The lanes whose point differs from the one before it.
__device__ __forceinline__ unsigned distinct_lanes(const Points& points, int i, float sigma) {
  return __ballot_sync(kAllLanes, i < points.count && (i == 0 || sigma != sigma_at(points, i - 1)));
}

// Sums one value a warp over warps [0, end). Each call needs its own `shared`.
__device__ __forceinline__ int sum_over_warps(int value, int end, int (&shared)[kWarps]) {
  const int lane = threadIdx.x % kWarp;
  if (lane == 0) shared[threadIdx.x / kWarp] = value;
  __syncthreads();
  return __reduce_add_sync(kAllLanes, lane < end ? shared[lane] : 0);
}

// Grid: one thread a point. For schedules that are known to have no duplicates.
__global__ void __launch_bounds__(kThreads) write_all_kernel(Points points, Schedule out) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  const float sigma = sigma_at(points, i);
  if (i < points.count) out.sigmas[i] = sigma;
  if (i < points.count - 1) out.timesteps[i] = 1.0f - sigma;
}

// Grid: one block a tile. Each warp counts its distinct points, and the block adds the counts.
__global__ void __launch_bounds__(kThreads) count_kernel(Points points, int* tile_counts) {
  __shared__ int counts[kWarps];
  int count = 0;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int i = point_index(round);
    count += __popc(distinct_lanes(points, i, sigma_at(points, i)));
  }
  count = sum_over_warps(count, kWarps, counts);
  if (threadIdx.x == 0) tile_counts[blockIdx.x] = count;
}

// Grid: one block a tile. Each warp writes its distinct points, at the offset that the counts of
// earlier tiles and warps give.
__global__ void __launch_bounds__(kThreads) write_distinct_kernel(Points points, Schedule out) {
  __shared__ int earlier_tiles[kWarps], earlier_warps[kWarps];
  int earlier = 0;
  for (int tile = threadIdx.x; tile < blockIdx.x; tile += kThreads) {
    earlier += out.tile_counts[tile];
  }

  float sigmas[kRounds];
  unsigned distinct[kRounds];
  int count = 0;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    sigmas[round] = sigma_at(points, point_index(round));
    distinct[round] = distinct_lanes(points, point_index(round), sigmas[round]);
    count += __popc(distinct[round]);
  }
  int next = sum_over_warps(__reduce_add_sync(kAllLanes, earlier), kWarps, earlier_tiles) +
             sum_over_warps(count, threadIdx.x / kWarp, earlier_warps);

  const unsigned lane_bit = 1u << threadIdx.x % kWarp;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    if (distinct[round] & lane_bit) {
      const int slot = next + __popc(distinct[round] & (lane_bit - 1));
      out.sigmas[slot] = sigmas[round];
      if (point_index(round) < points.count - 1) {
        out.timesteps[slot] = 1.0f - sigmas[round];
      } else {
        *out.length = slot + 1;  // the last point is the only zero, so it is never dropped
      }
    }
    next += __popc(distinct[round]);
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
