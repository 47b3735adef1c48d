// The kernel that finishes the sequences which the prefill kernel split into segments.
#pragma once

#include "forward.h"
#include "samebits/memory.cuh"
#include "samebits/sm90/grid_dependency.cuh"
#include "softmax.cuh"

namespace samebits::attention::prefill {

// Grid: any number of blocks, which share the split sequences' heads. A thread has two channels.
//
// The fold is a chain, so time goes on latency: a warp loads 32 segments at once, and each lane
// works out one segment's weights.
template <typename T>
__global__ void __launch_bounds__(128) fold_kernel(const Forward call, const Workspace workspace) {
  const Problem& problem = call.problem;
  const int heads = problem.heads, pairs = blockDim.x, lane = threadIdx.x % kWarp;
  const auto* partials = reinterpret_cast<const float2*>(workspace.partials) + threadIdx.x;
  const auto* stats = reinterpret_cast<const Stats*>(workspace.partials) + workspace.slots * pairs;
  sm90::grid_dependency_wait();

  const int units = *workspace.split_count * heads;
  for (int unit = blockIdx.x; unit < units; unit += gridDim.x) {
    const Split split = workspace.splits[unit / heads];
    const int head = unit % heads, step = split.queries * heads;
    const float sink = sink_of<T>(problem, head);
    for (int query = 0; query < split.queries; ++query) {
      Stats total = no_keys();
      float2 output{};
      for (int first = 0; first < split.segments; first += kWarp) {
        const int slot = split.first_slot + first * step + query * heads + head;
        const int count = split.segments - first;
        const Stats own = lane < count ? stats[slot + lane * step] : no_keys();
        float2 segments[kWarp];
#pragma unroll
        for (int i = 0; i < kWarp; ++i) {
          segments[i] = i < count ? partials[(slot + i * step) * pairs] : float2{};
        }
        // The maximum before this lane's segment.
        float before = __shfl_up_sync(~0u, own.max, 1);
        if (lane == 0) before = total.max;
#pragma unroll
        for (int distance = 1; distance < kWarp; distance *= 2) {
          before = fmaxf(before, __shfl_up_sync(~0u, before, distance));
        }
        Stats after{before, 0.0f};
        const Fold own_fold = fold_stats(after, own);
        total.max = __shfl_sync(~0u, after.max, kWarp - 1);
#pragma unroll
        for (int i = 0; i < kWarp; ++i) {
          const Fold fold{__shfl_sync(~0u, own_fold.total_weight, i),
                          __shfl_sync(~0u, own_fold.segment_weight, i)};
          total.sum = fold(total.sum, __shfl_sync(~0u, own.sum, i));
          output = {fold(output.x, segments[i].x), fold(output.y, segments[i].y)};
        }
      }

      const Normalizer normalizer = normalizer_of(total, sink);
      const float values[] = {output.x * normalizer.factor, output.y * normalizer.factor};
      const uint32_t pair = pack<T>(values);
      const bool spoiled = __syncthreads_or(check_finite<T>(pair, 0) != 0);
      const int64_t rows = problem.sequences.query_rows, row = split.first_row + query;
      auto* result = static_cast<uint32_t*>(call.result) + threadIdx.x;
      result[((split.batch * rows + row) * heads + head) * pairs] = canonical<T>(pair, spoiled);
      if (threadIdx.x == 0) {
        call.lse[(int64_t{split.batch} * heads + head) * rows + row] =
            spoiled ? NAN : normalizer.lse;
      }
    }
  }
}

}  // namespace samebits::attention::prefill
