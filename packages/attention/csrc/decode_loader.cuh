// The decode kernel's shapes and shared memory, and its loads of keys and values.
#pragma once

#include "forward_keys.cuh"
#include "samebits/memory.cuh"
#include "samebits/sm90/cp_async.cuh"
#include "samebits/sm90/pipeline.cuh"
#include "samebits/sm90/tma.cuh"
#include "samebits/sm90/warpgroup.cuh"
#include "softmax.cuh"

namespace samebits::attention::decode {

using namespace sm90;

constexpr int kRows = 16;      // queries in a tile
constexpr int kWarpKeys = 16;  // so a warp's keys lie in one page

template <typename Element, int kSize, int kTilesAhead>
struct Config {
  using T = Element;
  static constexpr int kHeadSize = kSize, kVectors = kSize / 8, kTileKeys = tile_keys(kSize);
  static constexpr int kSegmentTiles = kSegmentKeys / kTileKeys;
  static constexpr int kLookahead = kTilesAhead, kBuffers = 2 * kLookahead + 1;
  static constexpr int kCtasPerSm = kLookahead == 1 ? 2 : 1;
  static constexpr int kWarps = kTileKeys / kWarpKeys, kThreads = kWarps * kWarp;
  static constexpr int kColumnBlocks = kVectors / kWarps;  // of 8 columns, in a warp's output
};

struct Params : Forward {
  DecodePlan plan;
  TmaDescriptor keys, values;
  Scales scales;
  int window;  // kNoWindow for none
  int group_size;
};

// One box for all of a warp's channels, since TMA's time goes by the number of small boxes.
// Its coordinates are (channel in a block of 64, row, block, head, batch or page).
inline TmaDescriptor describe_keys(const Forward& call, const Heads& x) {
  using Size = cuuint64_t;
  const KeyShape shape = key_shape(call);
  const int blocks = call.problem.head_size / kBoxColumns;
  return encode_tma_descriptor<5>(
      x.data,
      {kBoxColumns, Size(shape.rows), Size(blocks), Size(call.problem.kv_heads),
       Size(shape.batches)},
      {Size(2 * x.row_stride), 2 * kBoxColumns, Size(2 * x.head_stride), Size(2 * x.batch_stride)},
      kWarpKeys, blocks);
}

// Such boxes as TMA writes them, with the 128-byte swizzle.
template <typename C, int kCount>
struct alignas(1024) Tile {
  uint4 boxes[kCount / kWarpKeys][C::kVectors / 8][kWarpKeys][8];

  __device__ __forceinline__ uint4* at(uint32_t row, uint32_t vector) {
    return &boxes[row / kWarpKeys][vector / 8][row % kWarpKeys][(vector ^ row) % 8];
  }
};

template <typename C>
using Buffer = Tile<C, C::kTileKeys>;

template <typename C>
struct Storage {
  Buffer<C> buffers[C::kBuffers];  // a ring, in which k and v alternate
  union {
    Tile<C, kRows> queries;
    // The padding spreads the rows over the banks.
    struct alignas(32) {
      float2 sums[C::kHeadSize / 2];
      Stats stats;
    } inbox[kRows];
  };
  float4 maxima[kRows][C::kWarps / 4];
  uint4 probabilities[C::kWarps][kWarp];
  float2 sums[C::kWarps][kWarp];
  Mbarrier loaded[C::kBuffers], received;

  __device__ __forceinline__ Buffer<C>& buffer(PipelineState at) { return buffers[at.index()]; }
  __device__ __forceinline__ void wait(PipelineState at) { loaded[at.index()].wait(at.phase()); }
};

// A sequence's keys, named by their position, from which tiles and segments count.
struct Keys {
  int sequence, batch, head;
  int begin, end;  // those that any query sees
  int row_offset;  // from a position to a row of k and v
};

struct Query {
  int row, head;
  int end_key;  // after the last that it sees
};

// A tile of a sequence's queries, which are numbered by token and then by head of the group.
struct Queries {
  const Params& params;
  const Sequence& sequence;
  const Keys& keys;
  int first;

  __device__ __forceinline__ int count() const {
    return min(sequence.queries * params.group_size - first, kRows);
  }

  __device__ __forceinline__ Query at(int tile_row) const {
    const int index = first + min(tile_row, count() - 1),
              token = uint32_t(index) / params.group_size;
    return {sequence.query_start + token, index + (keys.head - token) * params.group_size,
            keys.end - (params.problem.causal ? sequence.queries - 1 - token : 0)};
  }
};

// The tile's row for this thread's row 0 or 1 of an accumulator.
__device__ __forceinline__ int tile_row_of(int row) { return threadIdx.x % kWarp / 4 + 8 * row; }

template <typename C>
using Output = float[4 * C::kColumnBlocks];

// Each warp loads its own 16 keys of the CTA's tiles, in order.
template <typename C>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Params& params, const Keys& keys, int first_tile,
                                    PipelineState state)
      : params(params), keys(keys), first_tile(first_tile), state(state) {}

  __device__ __forceinline__ void load_next() {
    if (count % kWarp == 0) look_up();
    const int batch = __shfl_sync(~0u, own_batch, count), row = __shfl_sync(~0u, own_row, count);
    bad_pages = bad_pages << 1 | (batch == kBadPage);
    if (tile_at(count++) * C::kTileKeys >= keys.end) return;
    const int warp = warp_uniform(threadIdx.x / kWarp);
    auto& storage = shared_storage<Storage<C>>();
#pragma unroll
    for (const TmaDescriptor* descriptor : {&params.keys, &params.values}) {
      if (elect_one()) {
        Mbarrier& barrier = storage.loaded[state.index()];
        barrier.arrive_and_expect_tx(sizeof(Buffer<C>) / C::kWarps);
        tma_load_5d(storage.buffer(state).boxes[warp], *descriptor, {0, row, 0, keys.head}, batch,
                    barrier);
      }
      __syncwarp();
      state.advance();
    }
  }

  // Of the oldest tile in flight.
  __device__ __forceinline__ bool has_bad_page() const {
    return bad_pages >> (C::kLookahead - 1) & 1;
  }

 private:
  const Params& params;
  const Keys& keys;
  const int first_tile;
  PipelineState state;
  uint32_t count = 0, bad_pages = 0;
  int own_batch, own_row;  // each lane has looked up one of 32 tiles

  // The CTA's nth tile: it skips the segments of the cluster's other CTAs.
  __device__ __forceinline__ int tile_at(int n) const {
    const int whole_segments = ((first_tile & (C::kSegmentTiles - 1)) + n) & -C::kSegmentTiles;
    return first_tile + n + whole_segments * (params.plan.cluster - 1);
  }

  __device__ __forceinline__ void look_up() {
    const int key =
        tile_at(count + threadIdx.x % kWarp) * C::kTileKeys + threadIdx.x / kWarp * kWarpKeys;
    own_batch = keys.batch, own_row = key + keys.row_offset;
    if (key >= keys.end || key + kWarpKeys <= keys.begin) {
      own_batch = kUnusedPage;
    } else if (params.pages.table.data != nullptr) {
      const int column = uint32_t(key) / params.pages.size;
      own_batch = page_at(params.pages, keys.sequence, column);
      own_row -= column * params.pages.size;
    }
    __syncwarp();
  }
};

// A masked key has a probability of 0, but 0 x NaN is NaN. So this moves what isn't finite from the
// warp's values to its keys, where the mask deals with it.
template <typename C>
__device__ __forceinline__ void clean_values(Buffer<C>& k, Buffer<C>& v) {
  const uint32_t lane = threadIdx.x % kWarp,
                 key = threadIdx.x / kWarp * kWarpKeys + lane % kWarpKeys;
#pragma unroll 4
  for (uint32_t vector = lane / kWarpKeys; vector < C::kVectors; vector += kWarp / kWarpKeys) {
    const uint4 values = *v.at(key, vector);
    uint32_t check = 0;
    for (uint32_t pair : {values.x, values.y, values.z, values.w}) {
      check = check_finite<typename C::T>(pair, check);
    }
    if (check != 0) *v.at(key, vector) = {}, *k.at(key, vector) = {~0u, ~0u, ~0u, ~0u};
  }
  fence_proxy_async();
  __syncwarp();
}

}  // namespace samebits::attention::decode
