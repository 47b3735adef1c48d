// The results of the rows that are in no sequence.
#pragma once

#include "forward.h"
#include "samebits/memory.cuh"
#include "sequence.cuh"

namespace samebits::attention {

// The rows are shared among `warps` warps of the grid, of which this is number `warp`.
__device__ __forceinline__ void store_padding(const Forward& call, int warp, int warps) {
  const Sequences& all = call.problem.sequences;
  if (all.query_starts.data == nullptr && all.query_ends.data == nullptr) return;
  const int heads = call.problem.heads, vectors = heads * call.problem.head_size / 8;
  const int lane = threadIdx.x % kWarp, batches = all.packed ? 1 : all.count;
  const int warps_per_batch = max(warps / batches, 1);
#pragma unroll 1
  for (int unit = warp; unit < batches * warps_per_batch; unit += warps) {
    const int batch = unit / warps_per_batch;
    const Sequence last = sequence_at(all, all.packed ? all.count - 1 : batch);
    const int end = last.query_start + last.queries;
    const int start = min(sequence_at(all, batch).query_start, end);
#pragma unroll 1
    for (int i = unit % warps_per_batch; i < all.query_rows - (end - start); i += warps_per_batch) {
      const int row = i < start ? i : i + (end - start);
      uint4* result =
          static_cast<uint4*>(call.result) + (int64_t{batch} * all.query_rows + row) * vectors;
#pragma unroll 1
      for (int vector = lane; vector < vectors; vector += kWarp) result[vector] = {};
#pragma unroll 1
      for (int head = lane; head < heads; head += kWarp) {
        call.lse[(int64_t{batch} * heads + head) * all.query_rows + row] = INFINITY;
      }
    }
  }
  __syncwarp();
}

}  // namespace samebits::attention
