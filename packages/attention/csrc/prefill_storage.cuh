// The prefill kernel's shapes, its work items and its shared memory.
#pragma once

#include "forward.h"
#include "samebits/memory.cuh"
#include "samebits/sm90/pipeline.cuh"
#include "samebits/sm90/tma.cuh"
#include "samebits/sm90/warpgroup.cuh"
#include "samebits/sm90/wgmma.cuh"
#include "softmax.cuh"

namespace samebits::attention::prefill {

using namespace sm90;

constexpr int kWarpRows = 16;
constexpr int kValueWarps = kWarpgroupWarps - 1, kValueBarrier = 1;
constexpr int kWorkStages = 3;
constexpr int kMostTileRows = 192;

// Each consumer thread's float4s of shared memory, for the first columns of its total.
constexpr int kSharedVectors = 8;

template <typename Element, int kSize>
struct Config {
  using T = Element;
  static constexpr int kHeadSize = kSize, kBlocks = kSize / kBoxColumns;
  static constexpr int kTileKeys = tile_keys(kSize), kStages = kSize == 64 ? 4 : 2;
  static constexpr int kSegmentTiles = kSegmentKeys / kTileKeys;
  static constexpr int kConsumers = kSize == 256 ? 2 : 3, kTileRows = kConsumers * kWgmmaM;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
  static constexpr int kLaunchRegisters = kConsumers == 2 ? 168 : 128;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 160;
  static constexpr bool kQueriesInRegisters = kSize == 64;
  static constexpr int kStagedColumns = kSize == 64 ? 64 : 128;
};

// For a divisor that never changes. Hoisting its reciprocal out of the producer's loops would
// spill.
__device__ __forceinline__ uint32_t divide(uint32_t x, uint32_t divisor) {
  asm volatile("" : "+r"(divisor));
  return x / divisor;
}

// The kernel's one parameter.
struct Params : Forward {
  PrefillPlan plan;
  Workspace workspace;
  TmaDescriptor queries, keys, values;  // (channel, head, row, batch or page)
  Scales scales;
  int window;       // kNoWindow for none
  int box_keys;     // a tile of keys arrives in boxes of this many
  int head_groups;  // of tile_heads heads each
  int groups_per_kv_head;
  int token_magic;  // divides a row by tile_heads

  __device__ __forceinline__ int token_of(int row) const { return row * token_magic >> 16; }
};

// A tile of queries and the keys to run it over. Keys are named by their position, from which
// tiles and segments count.
struct alignas(16) Work {
  int first_tile, end_tile;    // equal if there is no more work
  int clear_begin, clear_end;  // the tiles that every query sees whole
  int key_begin, key_end;
  int diagonal;  // the last key that the first token may see
  int tokens;
  int batch, first_row, first_head;
  int slot;  // of the first token and head, or -1 if this item gives the final result
  int kv_head;
  int key_batch;                         // or if paged, the sequence
  int key_row_offset;                    // from a position to a row of k and v
  uint32_t spoiled[kMostTileRows / 32];  // a bit for each token that must give NaN

  __device__ __forceinline__ int first_key(int token, int window) const {
    return max(key_begin, diagonal + token + 1 - window);
  }
  __device__ __forceinline__ int end_key(int token) const {
    return min(key_end, diagonal + token + 1);
  }
  __device__ __forceinline__ bool is_masked(int tile) const {
    return tile < clear_begin || tile >= clear_end;
  }

  // Marks the tokens that see any of these keys.
  __device__ __forceinline__ void spoil(int begin, int end, int window) {
    if (end <= key_begin || begin >= key_end) return;
    const int first = max(begin - diagonal, 0), last = min(end - diagonal + window - 1, tokens);
#pragma unroll 1
    for (int token = first; token < last; ++token) atomicOr(&spoiled[token / 32], 1u << token % 32);
  }
};

// What the scheduler has worked out about a sequence.
struct PlannedSequence {
  int query_start, queries, key_start, keys;
  int shift;       // the first key's position
  int pieces;      // query tiles, or if it is split, segments
  int first_slot;  // -1 unless it is split
  int end_item;
};

// As TMA writes it: blocks of 64 channels, with the 128-byte swizzle.
template <typename C, int kRows>
struct alignas(1024) Tile {
  typename C::T blocks[C::kBlocks][kRows][kBoxColumns];
};

template <typename C>
struct Storage {
  Tile<C, C::kTileRows> queries;
  Tile<C, C::kTileKeys> keys[C::kStages], values[C::kStages];
  union {
    float4 totals[kSharedVectors][kWarp];
    uint4 staged[kWarpRows][C::kStagedColumns / 8];  // a result on its way out
  } warps[C::kConsumerWarps];
  Stats total_stats[C::kTileRows];

  Work work[kWorkStages];
  PlannedSequence planned[kWarp];
  Pipeline<kWorkStages> work_pipeline;
  Pipeline<1> query_pipeline;
  Pipeline<C::kStages> key_pipeline, value_pipeline;
  Mbarrier masked_values_loaded;
};

// One arrival for the whole warp, for a stage that only its wgmmas have read.
template <int kStages>
__device__ __forceinline__ void warp_release(Pipeline<kStages>& pipeline, PipelineState state) {
  __syncwarp();
  if (threadIdx.x % kWarp == 0) pipeline.consumer_release(state);
}

}  // namespace samebits::attention::prefill
