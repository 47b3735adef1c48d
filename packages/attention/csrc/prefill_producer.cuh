// The producer warpgroup. Its first warp schedules and loads q and k, and the other three load v.
#pragma once

#include "forward_keys.cuh"
#include "prefill_scheduler.cuh"

namespace samebits::attention::prefill {

// Loads an item's tiles of k or v, with a whole warp. If the call is paged, a lane has one box.
template <typename C>
class TileLoader {
 public:
  __device__ __forceinline__ TileLoader(const Params& params, Work& work)
      : params(params), work(work) {
    if (params.pages.table.data != nullptr) look_up(work.first_tile);
  }

  // Tiles must come in order.
  __device__ __forceinline__ void load(int tile, const TmaDescriptor& descriptor,
                                       Tile<C, C::kTileKeys>& target, Mbarrier& barrier) {
    if (params.pages.table.data == nullptr) {
      const int row = tile * C::kTileKeys + work.key_row_offset;
      const int head = work.kv_head, batch = work.key_batch;
      if (elect_one()) {
        barrier.arrive_and_expect_tx(sizeof(target));
#pragma unroll
        for (int block = 0; block < C::kBlocks; ++block) {
          tma_load_4d(target.blocks[block], descriptor, {block * kBoxColumns, head, row, batch},
                      barrier);
        }
      }
      __syncwarp();
      return;
    }
    const int block = threadIdx.x % C::kBlocks, key = tile * C::kTileKeys + box_offset();
    const int4 at{block * kBoxColumns, work.kv_head, page_row, page};
    if (page == kBadPage) work.spoil(key, key + params.box_keys, params.window);
    __syncwarp();
    if (elect_one()) barrier.arrive_and_expect_tx(sizeof(target));
    __syncwarp();
    if (box_offset() < C::kTileKeys) {
      tma_load_4d(target.blocks[block][box_offset()], descriptor, at, barrier);
    }
    look_up(tile + 1);
    __syncwarp();
  }

 private:
  const Params& params;
  Work& work;
  int page, page_row;

  __device__ __forceinline__ int box_offset() const {
    return threadIdx.x % kWarp / C::kBlocks * params.box_keys;
  }

  __device__ __forceinline__ bool is_seen(int key) const {
    return box_offset() < C::kTileKeys && key < work.end_key(work.tokens - 1) &&
           key + params.box_keys > work.first_key(0, params.window);
  }

  __device__ __forceinline__ void look_up(int tile) {
    const uint32_t key = tile * C::kTileKeys + box_offset();
    const int column = divide(key, params.pages.size);
    page = kUnusedPage, page_row = key - column * params.pages.size;
    if (tile < work.end_tile && is_seen(key)) page = page_at(params.pages, work.key_batch, column);
  }
};

template <typename C>
__device__ __forceinline__ void load_queries(const Params& params, const Work& work,
                                             Storage<C>& storage, PipelineState state) {
  storage.query_pipeline.producer_acquire(state);
  const int head = work.first_head, row = work.first_row, batch = work.batch;
  if (elect_one()) {
    const int rows = params.plan.tile_tokens * params.plan.tile_heads;
    Mbarrier& barrier = storage.query_pipeline.producer_expect(state, rows * C::kHeadSize * 2);
#pragma unroll
    for (int block = 0; block < C::kBlocks; ++block) {
      tma_load_4d(storage.queries.blocks[block], params.queries,
                  {block * kBoxColumns, head, row, batch}, barrier);
    }
  }
  __syncwarp();
}

template <typename C>
__device__ __forceinline__ void schedule_and_load_keys(const Params& params, Storage<C>& storage) {
  Scheduler<C> scheduler(params, storage.planned);
  PipelineState work_state{kWorkStages}, query_state{1}, key_state{C::kStages};
  for (int item = blockIdx.x;; item = scheduler.next_item(item)) {
    storage.work_pipeline.producer_acquire(work_state);
    Work& work = storage.work[work_state.index()];
    const bool found = scheduler.find(item, work);
    if (threadIdx.x % kWarp == 0) {
      if (!found) work.first_tile = work.end_tile = 0, scheduler.finish();
      storage.work_pipeline.producer_commit(work_state);
    }
    __syncwarp();
    if (!found) return;
    work_state.advance();

    TileLoader<C> loader(params, work);
    const int first_tile = work.first_tile, end_tile = work.end_tile;
#pragma unroll 1
    for (int tile = first_tile; tile < end_tile; ++tile, key_state.advance()) {
      const int stage = key_state.index();
      storage.key_pipeline.producer_acquire(key_state);
      loader.load(tile, params.keys, storage.keys[stage], storage.key_pipeline.full[stage]);
      if (tile == first_tile) load_queries(params, work, storage, query_state);
    }
    query_state.advance();
  }
}

// A masked key has a probability of 0, but 0 x NaN is NaN. So this zeroes what isn't finite among
// the keys that some query can't see, and marks the queries that do see it.
template <typename C>
__device__ __forceinline__ void clean_values(const Params& params, Work& work, int tile,
                                             Tile<C, C::kTileKeys>& values) {
  constexpr int kVectors = kBoxColumns / 8;  // in a block's row
  const int start = tile * C::kTileKeys, thread = threadIdx.x - (C::kThreads - kValueWarps * kWarp);
  const int seen_by_all = tile < work.clear_begin ? 0 : max(work.end_key(0) - start, 0);
  const auto vector_at = [&](int block, int row) -> uint4& {
    return reinterpret_cast<uint4*>(values.blocks[block][row])[thread % kVectors];
  };
#pragma unroll 2
  for (int row = seen_by_all + thread / kVectors; row < C::kTileKeys;
       row += kValueWarps * kWarp / kVectors) {
    uint32_t check = 0;
#pragma unroll
    for (int block = 0; block < C::kBlocks; ++block) {
      const uint4 vector = vector_at(block, row);
      for (uint32_t pair : {vector.x, vector.y, vector.z, vector.w}) {
        check = check_finite<typename C::T>(pair, check);
      }
    }
    if (check != 0) {
#pragma unroll
      for (int block = 0; block < C::kBlocks; ++block) vector_at(block, row) = {};
      work.spoil(start + row, start + row + 1, params.window);
    }
  }
  fence_proxy_async();
}

// The first of these warps issues the loads. A masked tile stops with all of them to be cleaned.
template <typename C>
__device__ __forceinline__ void load_values(const Params& params, Storage<C>& storage,
                                            bool issues) {
  PipelineState work_state{kWorkStages}, state{C::kStages};
  for (int masked_phase = 0;; work_state.advance()) {
    storage.work_pipeline.consumer_wait(work_state);
    Work& work = storage.work[work_state.index()];
    const int first_tile = work.first_tile, end_tile = work.end_tile;
    if (first_tile == end_tile) return;

    TileLoader<C> loader(params, work);
#pragma unroll 1
    for (int tile = first_tile; tile < end_tile; ++tile, state.advance()) {
      const bool masked = work.is_masked(tile);
      auto& values = storage.values[state.index()];
      if (issues) {
        storage.value_pipeline.producer_acquire(state);
        Mbarrier& full = storage.value_pipeline.full[state.index()];
        loader.load(tile, params.values, values, masked ? storage.masked_values_loaded : full);
      }
      if (!masked) continue;
      named_barrier_sync<kValueWarps * kWarp>(kValueBarrier);  // cheaper to wait at than to poll
      storage.masked_values_loaded.wait(masked_phase);
      masked_phase ^= 1;
      clean_values<C>(params, work, tile, values);
      __syncwarp();
      named_barrier_sync<kValueWarps * kWarp>(kValueBarrier);
      if (issues && elect_one()) storage.value_pipeline.producer_commit(state);
    }
    storage.work_pipeline.consumer_release(work_state);
  }
}

}  // namespace samebits::attention::prefill
