// The producer warpgroup of fused_backward.cu. While the consumers work on one stage, it stores the
// gradients that they left in the other, and fills it with the next chunk.
#pragma once

#include "dqkg_producer.cuh"
#include "fused_backward_storage.cuh"
#include "samebits/sm90/cluster.cuh"
#include "scan_producer.cuh"

namespace samebits::linattn {

// Sums the gradients of q and k over the cluster's value heads in order, and takes them back
// through the norm. The CTAs share this work in parts of 16 rows.
template <typename T>
__device__ __forceinline__ void reduce_and_store_group(FusedStorage& smem, int done,
                                                       const Call& call,
                                                       const FusedBackwardParams& grads,
                                                       int group) {
  constexpr int kParts = 2 * kRowsPerThread;
  Stage<Rule::kGdn>& stage = smem.stages[done % 2];
  const Chunk chunk = smem.work.chunk(done);
  const int key_head = smem.work.key_head, thread = thread_index() % kWarpgroupThreads;
  const auto is_k = [](int part) { return part >= kRowsPerThread; };
  const auto row_of = [](int part) { return thread_row(part % kRowsPerThread); };
  uint4 next[kHeadTiles];
  const auto load_input = [&](int part) {
    const char* row = new_row(is_k(part) ? call.k : call.q, chunk, key_head, row_of(part));
    const bool wanted = call.normalize && part < kParts && row_of(part) < chunk.count;
#pragma unroll
    for (int p = 0; p < kHeadTiles; ++p) {
      const int column = p * kTileWidth + thread_column();
      next[p] = wanted ? *reinterpret_cast<const uint4*>(row + 2 * column) : uint4{};
    }
  };

  const int own_rank = warp_uniform(smem.work.head - key_head * group);
  if (group > 1 && thread < group) arrive_release_cluster(smem.group_ready, thread);
  __syncwarp();
  load_input(own_rank);
  if (group > 1) wait_acquire_cluster(smem.group_ready, done % 2);
  TICK(8);
#pragma unroll 1
  for (int part = own_rank; part < kParts; part += group) {
    SmemTile* tiles = is_k(part) ? stage.k_tiles : stage.q_tiles;
    const uint4* own = &thread_vector(tiles[0], part % kRowsPerThread);
    const auto of_head = [&](int rank, int p) {
      return upcast<T>(map_shared_rank(own, rank)[p * kChunk * 8]);
    };
    AccFragment grad[kHeadTiles] = {of_head(0, 0), of_head(0, 1)};
#pragma unroll 1
    for (int rank = 1; rank < group; ++rank) {
#pragma unroll
      for (int p = 0; p < kHeadTiles; ++p) grad[p] = of_head(rank, p) + grad[p];
    }
    const AccFragment input[kHeadTiles] = {upcast<T>(next[0]), upcast<T>(next[1])};
    load_input(part + group);
    if (call.normalize) norm_backward(grad, input);
    store_row<T>(grad, new_row(is_k(part) ? grads.k : grads.q, chunk, key_head, row_of(part)),
                 row_of(part) < chunk.count ? kMaxHeadDim : 0);
  }
  TICK(9);
  if (group == 1) return;
  warpgroup_sync();
  if (thread < group) smem.group_read.arrive_remote(thread);
  smem.group_read.wait(done % 2);
}

template <typename T>
__device__ __forceinline__ void drain_stage(FusedStorage& smem, int done, const Call& call,
                                            const FusedBackwardParams& grads, int group) {
  const int index = done % 2, head = smem.work.head;
  Stage<Rule::kGdn>& stage = smem.stages[index];
  const Chunk chunk = smem.work.chunk(done);
  if (call.normalize) {
    prefetch_rows(call.q, chunk, smem.work.key_head, kMaxHeadDim);
    prefetch_rows(call.k, chunk, smem.work.key_head, kMaxHeadDim);
  }
  smem.stage_done[index].wait(done / 2 % 2);
  TICK(7);
  if (call.normalize || group > 1) return reduce_and_store_group<T>(smem, done, call, grads, group);
#pragma unroll
  for (int p = 0; p < kHeadTiles; ++p) {
    store_rows(stage.q_tiles[p], grads.q, chunk, head, p * kTileWidth, kMaxHeadDim);
    store_rows(stage.k_tiles[p], grads.k, chunk, head, p * kTileWidth, kMaxHeadDim);
  }
}

// The consumers load these late, into single buffers.
__device__ __forceinline__ void prefetch_step_operands(const FusedWork& work, int done,
                                                       const Call& call,
                                                       const FusedBackwardParams& grads) {
  constexpr int kLine = 128;
  const char* state = work.state(done) + thread_index() % kWarpgroupThreads * kLine;
#ifdef BULK
  if (thread_index() % kWarpgroupThreads == 96)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(work.state(done)), "r"(kStateBytes));
  __syncwarp();
#else
#pragma unroll
  for (int at = 0; at < kStateBytes; at += kWarpgroupThreads * kLine) prefetch_to_l2(state + at);
#endif
  prefetch_rows(call.v, work.chunk(done), work.head, kMaxHeadDim);
  prefetch_rows(grads.grad_output, work.chunk(done), work.head, kMaxHeadDim);
}

template <typename T>
__device__ __forceinline__ void produce_fused(FusedStorage& smem, const Call& call,
                                              const FusedBackwardParams& grads, int group) {
  const FusedWork& work = smem.work;
  const int warp_id = warp_uniform(warp());
  for (int done = 0; warp_uniform(done < work.chunks + 2); ++done) {
    const int index = done % 2;
    Stage<Rule::kGdn>& stage = smem.stages[index];
    const bool fills = warp_uniform(done < work.chunks);
    TICKS_ON;
    TICK(0);
    if (fills) {
      prefetch_rows(call.q, work.chunk(done), work.key_head, kMaxHeadDim);
      prefetch_rows(call.k, work.chunk(done), work.key_head, kMaxHeadDim);
      prefetch_rows(call.g, work.chunk(done), work.head, 1);
      prefetch_rows(call.b, work.chunk(done), work.head, 1);
    }
    if (done >= 2) drain_stage<T>(smem, done - 2, call, grads, group);
    TICK(1);

    const Chunk chunk = work.chunk(done);
    RowScalars<Rule::kGdn> scalars;
    if (fills) {
      if (warp_id < 2) scalars.load(call, {}, chunk, work.head);
      copy_rows(stage.k_tiles, kHeadTiles, call.k, {}, chunk, work.key_head, 0, kMaxHeadDim);
      copy_rows(stage.q_tiles, kHeadTiles, call.q, {}, chunk, work.key_head, 0, kMaxHeadDim);
      cp_async_commit();
#ifndef NO_PREFETCH
      prefetch_step_operands(work, done, call, grads);
#endif
    }
    if (done >= 2 && warp_id == 1) {
      store_scalar_gradients<Rule::kGdn>(smem.rows[index], smem.grad_gates[index], grads.g, grads.b,
                                         work.chunk(done - 2), work.head);
    }
    if (!fills) continue;
    TICK(2);
    if (warp_id == 0) write_row_factors(stage, smem.scratch, scalars, call, chunk);
    if (warp_id == 1) write_row_scalars(smem.rows[index], scalars, call, chunk);
    if (thread_index() % kWarpgroupThreads == 64) smem.chunks[index] = chunk;
    __syncwarp();
    cp_async_wait<0>();
    TICK(3);
#pragma unroll 1
    for (int which = 0; which < 2 * call.normalize; ++which)
      normalize_rows<T>(which ? stage.k_tiles : stage.q_tiles, chunk);
    fence_proxy_async();
    warpgroup_sync();
    TICK(4);
    scalar_gate_intra<T, /*kUsesQ=*/true>(stage, smem.scratch, call.scale);
    TICK(5);
    invert<T>(stage, smem.scratch);
    fence_proxy_async();
    smem.stage_full[index].arrive();
    TICK(6);
  }
}

}  // namespace samebits::linattn
