// Numbers the work items, from lengths that only the device knows. One warp of each CTA runs it,
// and all reach the same numbering.
//
// Items follow the order of the sequences. Within one, heads go in sections whose keys fit in L2,
// and within a section the longest items go first. A CTA's items only ascend, so the warp walks
// through the sequences once, 32 at a time.
#pragma once

#include "prefill_storage.cuh"
#include "sequence.cuh"

namespace samebits::attention::prefill {

constexpr int kSectionBytes = 16 << 20;

template <typename Number>
__device__ __forceinline__ Number inclusive_sum(Number x) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const Number earlier = __shfl_up_sync(~0u, x, distance);
    if (opaque_thread_index() % kWarp >= distance) x += earlier;
  }
  return x;
}

template <typename Number>
__device__ __forceinline__ Number of_last_lane(Number x) {
  return __shfl_sync(~0u, x, kWarp - 1);
}

template <typename C>
class Scheduler {
 public:
  __device__ __forceinline__ Scheduler(const Params& params, PlannedSequence* planned)
      : params(params), planned(planned) {
    if (params.workspace.slots == 0) return;
    float cost = 0;
#pragma unroll 2
    for (int s = opaque_thread_index() % kWarp; s < params.problem.sequences.count; s += kWarp) {
      cost += cost_of(sequence_at(params.problem.sequences, s));
    }
    cost_left = of_last_lane(inclusive_sum(cost));
  }

  // Describes an item in `work`, or returns false if there are no more.
  __device__ __forceinline__ bool find(int item, Work& work) {
    while (item >= end_item) {
      if (next_sequence >= params.problem.sequences.count) return false;
      plan_next_sequences();
    }
    const int lane = opaque_thread_index() % kWarp;
    const int at = __popc(__ballot_sync(~0u, planned[lane].end_item <= item));
    if (lane == 0) describe(next_sequence - kWarp + at, planned[at], item, work);
    __syncwarp();
    return true;
  }

  __device__ __forceinline__ int next_item(int item) const {
    if (params.workspace.next_item == nullptr) return item + gridDim.x;
    if (opaque_thread_index() % kWarp == 0)
      item = gridDim.x + atomicAdd(params.workspace.next_item, 1);
    return warp_uniform(item);
  }

  // After the last item.
  __device__ __forceinline__ void finish() const {
    if (params.workspace.slots > 0 && blockIdx.x == 0) *params.workspace.split_count = splits;
  }

 private:
  const Params& params;
  PlannedSequence* planned;
  int next_sequence = 0, end_item = 0, slots = 0, splits = 0;
  float cost_left = 0;  // of the sequences not yet planned

  static __device__ __forceinline__ int segment_of(uint32_t position) {
    return position / kSegmentKeys;
  }

  // The first key that any query sees.
  __device__ __forceinline__ int first_seen(int queries, int keys) const {
    return max(keys - queries + 1 - params.window, 0);
  }

  __device__ __forceinline__ int query_tiles(int queries) const {
    return divide(queries + params.plan.tile_tokens - 1, params.plan.tile_tokens);
  }

  // Roughly the keys that one group of heads reads.
  __device__ __forceinline__ float cost_of(const Sequence& sequence) const {
    const int keys = min(max(sequence.keys - sequence.queries / 2, 0), params.window);
    return float(query_tiles(sequence.queries)) * keys;
  }

  __device__ __forceinline__ void plan_next_sequences() {
    const int lane = opaque_thread_index() % kWarp, s = next_sequence + lane;
    Sequence sequence{};
    int shift = 0;
    if (s < params.problem.sequences.count) {
      sequence = sequence_at(params.problem.sequences, s);
      shift = clamped_index(params.dropped_keys, s, 0, 0, INT_MAX) % kSegmentKeys;
    }
    int pieces = query_tiles(sequence.queries), first_slot = -1;

    if (const int capacity = params.workspace.slots; capacity > 0) {
      const int segments = segment_of(shift + max(sequence.keys - 1, 0)) + 1 -
                           segment_of(shift + first_seen(sequence.queries, sequence.keys));
      bool split = pieces == 1 && segments > 1 && sequence.queries <= sequence.keys;
      // A split costs traffic, so it is only for a sequence that would finish after the rest.
      const float cost = cost_of(sequence), up_to_here = inclusive_sum(cost);
      split &= cost * gridDim.x > (cost_left - up_to_here + cost) * params.head_groups;
      cost_left -= of_last_lane(up_to_here);
      const int64_t needed = int64_t{segments} * (sequence.queries * params.problem.heads);
      const int wanted = split && needed <= capacity ? needed : 0;
      const int end_slot = slots + inclusive_sum(wanted);
      slots = min(of_last_lane(end_slot), capacity);
      split = wanted > 0 && end_slot <= capacity;
      const uint32_t splitting = __ballot_sync(~0u, split);
      if (split) {
        pieces = segments, first_slot = end_slot - wanted;
        if (blockIdx.x == 0) {
          params.workspace.splits[splits + __popc(splitting & ((1u << lane) - 1))] = {
              sequence.batch, sequence.query_start, sequence.queries, first_slot, segments};
        }
      }
      splits += __popc(splitting);
    }

    const int end = end_item + inclusive_sum(pieces * params.head_groups);
    planned[lane] = {sequence.query_start,
                     sequence.queries,
                     sequence.key_start,
                     sequence.keys,
                     shift,
                     pieces,
                     first_slot,
                     end};
    end_item = of_last_lane(end);
    next_sequence += kWarp;
    __syncwarp();
  }

  __device__ __forceinline__ void describe(int s, const PlannedSequence& sequence, int item,
                                           Work& work) const {
    const PrefillPlan& plan = params.plan;
    const bool split = sequence.first_slot >= 0;

    // Counts back from the sequence's last item, so that a short section comes first.
    const uint32_t back = sequence.end_item - 1 - item, groups = params.head_groups;
    const uint32_t fitting = kSectionBytes / (4 * C::kHeadSize) / uint32_t(sequence.keys + 1) + 1;
    const uint32_t full = split ? groups : min(fitting * params.groups_per_kv_head, groups);
    const uint32_t first_group = back / (full * sequence.pieces) * full;
    const uint32_t within = back - first_group * sequence.pieces;
    const uint32_t section = min(full, groups - first_group);
    const int piece = within / section;
    const int group = first_group + within % section, first_head = group * plan.tile_heads;

    const int first_token = split ? 0 : piece * plan.tile_tokens;
    const int batch = params.problem.sequences.packed ? 0 : s;
    Work w;
    w.tokens = min(plan.tile_tokens, sequence.queries - first_token);
    w.key_begin = sequence.shift, w.key_end = sequence.shift + sequence.keys;
    w.diagonal = w.key_end - (params.problem.causal ? sequence.queries - first_token : 0);
    const auto tile_below = [](int key) { return uint32_t(max(key, 0)) / C::kTileKeys; };
    const auto tile_above = [&](int key) { return tile_below(key + C::kTileKeys - 1); };
    w.clear_begin = tile_above(w.first_key(w.tokens - 1, params.window));
    w.clear_end = tile_below(w.end_key(0));
    w.first_tile = tile_below(w.first_key(0, params.window));
    // Queries that see no key still run one tile, which is all masked.
    w.end_tile = max(int(tile_above(w.end_key(w.tokens - 1))), w.first_tile + 1);
    w.slot = -1;
    if (split) {
      const int index = sequence.pieces - 1 - piece;
      const int begin = (segment_of(w.first_tile * C::kTileKeys) + index) * C::kSegmentTiles;
      w.first_tile = max(w.first_tile, begin);
      w.end_tile = min(w.end_tile, begin + C::kSegmentTiles);
      w.slot = sequence.first_slot + index * sequence.queries * params.problem.heads + first_head;
    }
    w.batch = batch, w.first_row = sequence.query_start + first_token, w.first_head = first_head;
    w.kv_head = divide(group, params.groups_per_kv_head);
    w.key_batch = params.pages.table.data ? s : batch;
    w.key_row_offset = sequence.key_start - sequence.shift;
    for (uint32_t& word : w.spoiled) word = 0;
    work = w;
  }
};

}  // namespace samebits::attention::prefill
