// The producer warpgroup of fused_backward.cu. While the consumers work on one stage, it stores the
// gradients that they left in the other, and fills it with the next chunk.
//
// Its time is all latency, since the consumers keep shared memory busy. So it handles rows in
// batches, whose loads and shuffles overlap.
#pragma once

#include "dqkg_producer.cuh"
#include "fused_backward_storage.cuh"
#include "samebits/sm90/cluster.cuh"
#include "scan_producer.cuh"

namespace samebits::linattn {

// A thread's vectors of `kRows` rows, which are 16 apart.
template <int kRows>
struct RowBatch {
  uint4 vectors[kRows][kHeadTiles];

  template <typename Load>
  __device__ __forceinline__ explicit RowBatch(Load load) {
#pragma unroll
    for (int at = 0; at < kRows * kHeadTiles; ++at)
      vectors[at / kHeadTiles][at % kHeadTiles] = load(at / kHeadTiles, at % kHeadTiles);
  }
};

// For 32 rows of q or k: sums their gradients over the cluster's value heads in order, takes them
// back through the norm, and stores them.
template <typename T>
__device__ __forceinline__ void reduce_and_store_part(SmemTile* tiles, int first, const Call& call,
                                                      const TokenTensor& x, const TokenTensor& out,
                                                      const Chunk& chunk, int key_head, int group) {
  constexpr int kRows = 2;
  const auto present = [&](int i) { return thread_row(first + i) < chunk.count; };
  const auto rows_of = [&](const TokenTensor& y) {
    char* start = new_row(y, chunk, key_head, thread_row(first)) + 2 * thread_column();
    return [start, step = 16 * y.token_bytes](int i, int p) -> uint4& {
      return *reinterpret_cast<uint4*>(start + i * step + 2 * p * kTileWidth);
    };
  };
  // A head that the group lacks is -0, which changes no sum.
  const auto of_head = [&](int rank) {
    const uint4* start = map_shared_rank(&thread_vector(tiles[0], first), min(rank, group - 1));
    constexpr uint32_t kZeros = 0x80008000;
    return RowBatch<kRows>([&](int i, int p) {
      return rank < group ? start[(p * kChunk + 16 * i) * 8]
                          : uint4{kZeros, kZeros, kZeros, kZeros};
    });
  };
  const auto input = rows_of(x);
  const RowBatch<kRows> inputs(
      [&](int i, int p) { return call.normalize && present(i) ? input(i, p) : uint4{}; });
  const RowBatch<kRows> earliest = of_head(0), second = of_head(1);
  AccFragment grad[kRows][kHeadTiles];
  const auto take = [&](const RowBatch<kRows>& head, bool adds) {
#pragma unroll
    for (int at = 0; at < kRows * kHeadTiles; ++at) {
      const AccFragment term = upcast<T>(head.vectors[at / kHeadTiles][at % kHeadTiles]);
      AccFragment& sum = grad[at / kHeadTiles][at % kHeadTiles];
      sum = adds ? term + sum : term;
    }
  };
  take(earliest, false), take(second, true);
#pragma unroll 1
  for (int rank = 2; rank < group; ++rank) take(of_head(rank), true);
  if (call.normalize) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      norm_backward(grad[i], {upcast<T>(inputs.vectors[i][0]), upcast<T>(inputs.vectors[i][1])});
  }
  const auto result = rows_of(out);
#pragma unroll
  for (int at = 0; at < kRows * kHeadTiles; ++at) {
    const int i = at / kHeadTiles, p = at % kHeadTiles;
    if (present(i)) result(i, p) = as_vector(downcast<T>(grad[i][p]));
  }
}

// Stores the gradients that a step left in its stage. A cluster's CTAs share the parts of q and k.
template <typename T>
__device__ __forceinline__ void drain_stage(FusedStorage& smem, int done, const Call& call,
                                            const FusedBackwardParams& grads,
                                            const FusedDescriptors& descriptors) {
  const int index = done & 1, head = smem.work.head, key_head = smem.work.key_head;
  const int group = warp_uniform(smem.work.group);
  __builtin_assume(group > 0);  // so that the first head is loaded without a branch
  const int thread = thread_index() % kWarpgroupThreads;
  KeyStage<Rule::kGdn>& stage = smem.stages[index];
  const Chunk chunk = smem.work.chunk(done);
  if (call.normalize) {
    prefetch_rows(call.q, chunk, key_head, kMaxHeadDim);
    prefetch_rows(call.k, chunk, key_head, kMaxHeadDim);
  }
  smem.stage_done[index].wait(done / 2 % 2);
  if (group > 1 && thread < group) arrive_release_cluster(smem.group_ready, thread);
  __syncwarp();
  if (warp_uniform(warp()) == 1) {
    store_scalar_gradients<Rule::kGdn>(smem.rows[index], smem.grad_gates[index], grads.g, grads.b,
                                       chunk, head);
  }
  if (group == 1 && !call.normalize) {
#pragma unroll 1
    for (int p = 0; p < kHeadTiles; ++p) {
      store_tile(stage.q_tiles[p], descriptors.grad_q, grads.q, chunk, head, p);
      store_tile(stage.k_tiles[p], descriptors.grad_k, grads.k, chunk, head, p);
    }
    tma_store_wait<0>();
    return warpgroup_sync();
  }

  if (group > 1) wait_acquire_cluster(smem.group_ready, done & 1);
#pragma unroll 1
  for (int part = warp_uniform(head - key_head * group); part < 4; part += group) {
    const bool is_k = part >= 2;
    reduce_and_store_part<T>(is_k ? stage.k_tiles : stage.q_tiles, part % 2 * 2, call,
                             is_k ? call.k : call.q, is_k ? grads.k : grads.q, chunk, key_head,
                             group);
  }
  warpgroup_sync();
  if (group == 1) return;
  if (thread < group) smem.group_read.arrive_remote(thread);
  smem.group_read.wait(done & 1);
}

// The consumers load the state late, into a single buffer.
__device__ __forceinline__ void prefetch_state(const char* state) {
  constexpr int kLine = 128;
  const char* first = state + thread_index() % kWarpgroupThreads * kLine;
#pragma unroll
  for (int at = 0; at < kStateBytes; at += kWarpgroupThreads * kLine) prefetch_to_l2(first + at);
}

// Loads q and k, and applies the norm and the gates.
template <typename T>
__device__ __forceinline__ void fill_stage(FusedStorage& smem, int done, const Call& call,
                                           const FusedDescriptors& descriptors) {
  const FusedWork& work = smem.work;
  const int index = done & 1, warp_id = warp_uniform(thread_index()) / 32 % 4;
  KeyStage<Rule::kGdn>& stage = smem.stages[index];
  const Chunk chunk = work.chunk(done);
  if (warp_id < 2) {
    RowScalars<Rule::kGdn> scalars;
    scalars.load(call, {}, chunk, work.head);
    if (warp_id == 0) {
      write_row_factors(stage, smem.scratch, scalars, call, chunk);
    } else {
      write_row_scalars(smem.rows[index], scalars, call, chunk);
    }
  } else if (warp_id == 2 && elect_one()) {
    const int4 q = work.q, k = work.k;
    smem.keys_loaded.arrive_and_expect_tx(2 * kRowsBytes);
    tma_load_tiles(stage.k_tiles, descriptors.inputs.k, k, chunk.token, smem.keys_loaded);
    tma_load_tiles(stage.q_tiles, descriptors.inputs.q, q, chunk.token, smem.keys_loaded);
    smem.chunks[index] = chunk;
  }
  __syncwarp();
  prefetch_state(work.state(done));
  smem.keys_loaded.wait(index);
  if (call.normalize) {
#pragma unroll 1
    for (int is_k = 0; is_k < 2; ++is_k)
      normalize_thread_rows<T, kRowsPerThread>(is_k ? stage.k_tiles : stage.q_tiles, 0, 0);
    fence_proxy_async();
  }
  warpgroup_sync();
}

// Computes a_qk and the inverse, and hands the stage to the consumers.
template <typename T>
__device__ __forceinline__ void finish_stage(FusedStorage& smem, int index, float scale) {
  scalar_gate_intra<T, /*kUsesQ=*/true>(smem.stages[index], smem.scratch, scale);
  invert<T>(smem.stages[index].inverse, smem.scratch);
  fence_proxy_async();
  smem.stage_full[index].arrive();
}

template <typename T>
__device__ __forceinline__ void produce_fused(FusedStorage& smem, const Call& call,
                                              const FusedBackwardParams& grads,
                                              const FusedDescriptors& descriptors) {
  const FusedWork& work = smem.work;
  for (int done = 0; warp_uniform(done < work.chunks + 2); ++done) {
    const bool fills = warp_uniform(done < work.chunks);
    if (fills) {
      const Chunk chunk = work.chunk(done);
      prefetch_rows(call.g, chunk, work.head, 1);
      prefetch_rows(call.b, chunk, work.head, 1);
    }
    if (done >= 2) drain_stage<T>(opaque_storage(), done - 2, call, grads, descriptors);
    if (!fills) continue;
    fill_stage<T>(opaque_storage(), done, call, descriptors);
    finish_stage<T>(opaque_storage(), done & 1, call.scale);
  }
}

}  // namespace samebits::linattn
