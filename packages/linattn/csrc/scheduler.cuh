// The scan's tile scheduler. A work tile is one head of one sequence, or half of its value
// channels. No bit depends on the schedule.
#pragma once

#include <algorithm>

#include "dispatch.cuh"
#include "sequences.cuh"
#include "state.cuh"

namespace samebits::linattn {

constexpr int kMaxWorkTiles = 48;  // for one CTA

struct Schedule {
  int work_tiles, ctas;
  int split;        // 1 if each head is two work tiles, to fill more SMs
  int value_tiles;  // blocks of 64 value channels in a work tile
  bool is_short;    // few chunks a sequence, so loading states is much of the work
};

inline Schedule make_schedule(const Call& call, Stream stream) {
  const Sizes& sizes = call.sizes;
  const int64_t heads = int64_t{sizes.sequences} * sizes.heads;
  const int available = multiprocessors(stream),
            value_tiles = ceil_div(sizes.value_dim, kTileWidth);
  const int split = value_tiles == 2 && 2 * heads <= available;
  const int64_t work_tiles = (heads + (call.offsets.data ? sizes.heads : 0)) << split;
  if (work_tiles > INT_MAX / 2) throw std::length_error("samebits: more than 2^30 heads in a call");
  // Short work tiles share a persistent CTA, so that one's loads overlap another's arithmetic. Long
  // ones get a CTA each, and the hardware balances them.
  const bool is_short = int64_t{sizes.batch} * sizes.tokens < int64_t{4 * kChunk} * sizes.sequences;
  const int64_t waves = ceil_div(work_tiles, available * kMaxWorkTiles);
  const int ctas = is_short ? std::min(work_tiles, waves * available) : work_tiles;
  return {static_cast<int>(work_tiles), ctas, split, value_tiles >> split, is_short};
}

struct alignas(16) WorkTile {
  Sequence sequence;
  int head, key_head, value_start;
  int number, chunks, first_chunk;
  int state_steps;  // chunks whose next state is needed: all, or all but the last
  float* state_in;  // null if it starts from zeros or has nothing to compute
};

__device__ __forceinline__ WorkTile get_work_tile(const Call& call, const Cache& cache,
                                                  const ScanParams& scan, uint32_t index,
                                                  int split) {
  const Sizes& sizes = call.sizes;
  const uint32_t pair = index >> split;
  const int number = pair / sizes.heads, head = pair % sizes.heads;
  const Sequence sequence = get_sequence(call, cache, number);
  // Without new tokens, an open chunk is replayed only for a final state.
  const bool wanted = sequence.slot >= 0 && (sequence.length > 0 || scan.state_out);
  const int chunks = wanted ? (sequence.cached + sequence.length + kChunk - 1) / kChunk : 0;
  const int key_head = head / (sizes.heads / sizes.key_heads);
  const int value_start = (index & split) * kTileWidth;
  const bool commits = cache.lengths && sequence.whole_chunks() == chunks;
  const int state_steps =
      scan.state_out || scan.saved.states || commits ? chunks : max(chunks - 1, 0);
  float* state_in =
      wanted && scan.state_in
          ? state_at(scan.state_in + sequence.slot * scan.state_in_stride, sizes, 0, head)
          : nullptr;
  return {sequence,    head,    key_head, value_start, number, chunks, first_chunk(call, number),
          state_steps, state_in};
}

// A CTA's work tiles, looked up once and kept in shared memory.
struct WorkList {
  WorkTile list[kMaxWorkTiles];

  static __device__ __forceinline__ bool has(const Schedule& schedule, int at) {
    return blockIdx.x + at * schedule.ctas < schedule.work_tiles;
  }

  // Thread i looks up work tile i. A barrier must follow.
  __device__ __forceinline__ void read(const Call& call, const Cache& cache, const ScanParams& scan,
                                       const Schedule& schedule) {
    if (thread_index() >= kMaxWorkTiles ||
        blockIdx.x + int64_t{thread_index()} * schedule.ctas >= schedule.work_tiles)
      return;
    const uint32_t index = blockIdx.x + thread_index() * schedule.ctas;
    list[thread_index()] = get_work_tile(call, cache, scan, index, schedule.split);
  }
};

}  // namespace samebits::linattn
