// The warps of backward's main kernel that move data: the producer and the dq writers.
#pragma once

#include "backward_storage.cuh"
#include "samebits/sm90/counter.cuh"
#include "samebits/sm90/cp_async.cuh"
#include "samebits/sm90/warpgroup.cuh"

namespace samebits::attention {

struct BackwardDescriptors {
  sm90::TmaDescriptor q, k, v, upstream;
};

// Rows from `end` on arrive as zeros.
template <typename Tile>
__device__ __forceinline__ void load_tile(Tile& tile, const sm90::TmaDescriptor& descriptor,
                                          const Heads& x, int batch, int head, int row, int end,
                                          sm90::Mbarrier& barrier) {
  const int64_t offset = batch * x.batch_stride + head * x.head_stride;
  const int4 at = sm90::floating_coord(offset, x.row_stride, row, end);
  unrolled<Tile::kBoxes>([&](int box) {
    sm90::tma_load_4d(tile.boxes[box], descriptor, {box * sm90::kBoxColumns, at.y, at.z, at.w},
                      barrier);
  });
}

// The first sequence from `s` on whose tickets reach past `ticket`, or the count of sequences.
__device__ __forceinline__ int sequence_of_ticket(const Backward& call, int ticket, int s) {
  for (;; s += kWarp) {
    const int mine = s + threadIdx.x % kWarp;
    const bool past =
        mine >= call.problem.sequences.count || ticket < call.workspace.work_ends[mine];
    if (const uint32_t lanes = __ballot_sync(kAllLanes, past)) return s + __ffs(lanes) - 1;
  }
}

struct WorkItem {
  int chunk, key_block, kv_head;
};

// Several KV heads take turns, which spaces out the items that wait for each other: as many as
// keep their chunks in L2. This changes no bit.
template <int kHeadSize>
__device__ __forceinline__ WorkItem item_at(const Backward& call,
                                            const Schedule<kHeadSize>& schedule, int index) {
  constexpr int kCachedBytes = 32 << 20;
  constexpr int kStepBytes = Schedule<kHeadSize>::kM * kHeadSize * 8;  // q, upstream and dq
  const int kv_heads = call.problem.kv_heads;
  const int together = min(max(kCachedBytes / kStepBytes / schedule.chunk_steps, 1), kv_heads);
  for (int chunk = 0;; ++chunk) {
    const Range blocks = schedule.key_blocks(chunk * schedule.chunk_steps);
    if (index < blocks.size() * kv_heads) {
      const int first_head = index / (blocks.size() * together) * together;
      const int heads = min(together, kv_heads - first_head);
      index -= first_head * blocks.size();
      return {chunk, blocks.begin + index / heads, first_head + index % heads};
    }
    index -= blocks.size() * kv_heads;
  }
}

// One warp. It draws tickets, describes each item and step, and loads their tiles.
template <int kHeadSize>
__device__ __forceinline__ void backward_producer(BackwardStorage<kHeadSize>& storage,
                                                  const Backward& call,
                                                  const BackwardDescriptors& descriptors) {
  using Storage = BackwardStorage<kHeadSize>;
  constexpr int kM = Storage::kM, kN = Storage::kN;
  const Problem& problem = call.problem;
  const BackwardWorkspace& workspace = call.workspace;
  const int query_rows = problem.sequences.query_rows, key_rows = problem.sequences.key_rows;
  const int lane = threadIdx.x % kWarp;
  uint32_t items = 0;
  Slot slot{0};

  for (int s = 0;; ++items) {
    const int ticket = sm90::warp_uniform(lane == 0 ? atomicAdd(workspace.counters, 1) : 0);
    s = sequence_of_ticket(call, ticket, s);
    if (s == problem.sequences.count) break;
    const Schedule<kHeadSize> x(call, s);
    const WorkItem item = item_at(call, x, ticket - (s > 0 ? workspace.work_ends[s - 1] : 0));
    const Range all = x.steps_that_see(item.key_block);
    const int begin = max(all.begin, item.chunk * x.chunk_steps);
    const int end = min(all.end, (item.chunk + 1) * x.chunk_steps);
    const int key = item.key_block * kN;

    storage.kv_pipeline.empty[0].wait(~items & 1);
    if (sm90::elect_one()) {
      const int64_t block = first_block_number<kN>(s, x.batch, key_rows, x.key_start + key);
      storage.items[items % 2] = {
          end - begin,
          x.keys - key,
          (int64_t{x.batch} * key_rows + x.key_start + key) * problem.kv_heads + item.kv_head,
          workspace.counters + 1 + workspace.dq_counters + block * problem.kv_heads + item.kv_head,
          item.chunk - all.begin / x.chunk_steps,
          end == all.end};
      sm90::Mbarrier& full = storage.kv_pipeline.full[0];
      full.arrive_and_expect_tx(sizeof(storage.k) + sizeof(storage.v));
      const int row = x.key_start + key, row_end = x.key_start + x.keys;
      load_tile(storage.k, descriptors.k, problem.k, x.batch, item.kv_head, row, row_end, full);
      load_tile(storage.v, descriptors.v, problem.v, x.batch, item.kv_head, row, row_end, full);
    }
    __syncwarp();

#pragma unroll 1
    for (int step = end - 1; step >= begin; --step, ++slot.count) {
      const int query_block = step / x.group, query = query_block * kM, row = x.query_start + query;
      const int head = item.kv_head * x.group + step % x.group;
      const int64_t head_row = (int64_t{x.batch} * problem.heads + head) * query_rows + row;
      const int stage = slot.stage();
      sm90::Mbarrier& full = storage.q_pipeline.full[stage];
      storage.q_pipeline.empty[stage].wait(slot.phase() ^ 1);
      if (sm90::elect_one()) {
        auto& tiles = storage.stages[stage];
        const int row_end = x.query_start + x.queries;
        full.expect_tx(sizeof(tiles));
        load_tile(tiles.q, descriptors.q, problem.q, x.batch, head, row, row_end, full);
        load_tile(tiles.upstream, descriptors.upstream, call.upstream, x.batch, head, row, row_end,
                  full);
      }
      __syncwarp();
      // Queries past the end are all zeros, which add nothing and need no mask.
#pragma unroll
      for (int i = lane; i < kM; i += kWarp) {
        const bool real = query + i < x.queries;
        const int64_t at = head_row + (real ? i : 0);
        sm90::cp_async_zfill<4>(&storage.lse[stage][stat_index(i)], call.lse + at, real);
        sm90::cp_async_zfill<4>(&storage.delta[stage][stat_index(i)], workspace.delta + at, real);
      }
      full.arrive_after_cp_async();
      if (sm90::elect_one()) {
        const int queries = min(x.queries - query, kM);
        const int first = key - x.highest - query, last = key - x.lowest - query;
        const int64_t block = first_block_number<kM>(s, x.batch, query_rows, row);
        storage.step_info(slot) = {first + kN - 1 > 0 || last < queries - 1 || key + kN > x.keys,
                                   first,
                                   last,
                                   queries * kHeadSize * int{sizeof(float)},
                                   workspace.dq_sums + head_row * kHeadSize,
                                   workspace.counters + 1 + block * problem.heads + head,
                                   item.key_block - x.first_key_block(query_block)};
        full.arrive();
      }
      __syncwarp();
    }
  }

  // Once the consumers have committed their last dq, tell them and the writers to stop.
  storage.kv_pipeline.empty[0].wait(~items & 1);
  if (lane == 0) {
    storage.items[items % 2].steps = 0;
    storage.kv_pipeline.full[0].arrive();
  }
  for (int i = 0; i < kBackwardStages; ++i, ++slot.count) {
    storage.dq_empty(slot.stage()).wait(slot.phase() ^ 1);
    if (lane == 0) storage.step_info(slot).dq_bytes = 0;
    for (int warp = 0; warp < kBackwardConsumerWarps; ++warp) {  // in the consumers' place
      storage.dq_pipeline.full[slot.stage()].arrive();
    }
  }
}

// One thread for each stage. It waits for its turn, and adds a step's dq to the sum in global
// memory. The first key block stores, so nothing has to be zeroed.
template <int kHeadSize>
__device__ __forceinline__ void dq_writer(BackwardStorage<kHeadSize>& storage, int stage) {
  for (Slot slot{uint32_t(stage)};; slot.count += kBackwardStages) {
    storage.dq_pipeline.full[stage].wait(slot.phase());
    const StepInfo info = storage.step_info(slot);
    if (info.dq_bytes == 0) return;
    if (info.turn == 0) {
      sm90::tma_store_bulk(info.dq_sums, storage.dq(stage), info.dq_bytes);
    } else {
      sm90::counter_wait(info.counter, info.turn);
      sm90::fence_proxy_async_global();
      sm90::tma_add_bulk(info.dq_sums, storage.dq(stage), info.dq_bytes);
    }
    sm90::tma_store_wait<0>();
    storage.dq_empty(stage).arrive();
    sm90::tma_store_wait_written();
    sm90::fence_proxy_async_global();
    sm90::counter_increment(info.counter);
  }
}

}  // namespace samebits::attention
