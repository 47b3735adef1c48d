// How backward divides a sequence into work items, and the order of its sums.
//
// A step is one block of queries in one of a KV head's query heads. Steps are numbered with the
// head changing fastest, and cut into equal chunks of at most `chunk_steps`. A work item is one
// block of keys, in one KV head, against the steps of one chunk that see it.
//
// dq adds its key blocks in ascending order. dk and dv take a chunk's steps in descending order,
// and add the chunks in ascending order. All of this follows from the sequence's own lengths.
//
// CTAs draw tickets, which number the items by chunk and then by key block. So an item only waits
// for items that are running or done, however few CTAs are resident. And since a causal chunk's
// items all begin at its last step, the one to wait for is already ahead.
#pragma once

#include "backward.h"
#include "sequence.cuh"

namespace samebits::attention {

// Queries in a step, and keys in a work item.
__host__ __device__ constexpr int backward_block_m(int head_size) {
  return head_size == 64 ? 128 : 64;
}
__host__ __device__ constexpr int backward_block_n(int head_size) {
  return head_size == 256 ? 64 : 128;
}

// A sequence, less the queries that see no key and the keys that no query sees.
struct Band : Sequence {
  int lowest, highest;  // query i sees key j if lowest <= j - i <= highest
};

__device__ __forceinline__ Band band_at(const Problem& problem, int s) {
  Sequence x = sequence_at(problem.sequences, s);
  if (x.queries == 0 || x.keys == 0) x.queries = x.keys = 0;
  if (!problem.causal) return {x, -x.queries, x.keys};
  const int window = problem.window > 0 ? min(problem.window, x.keys) : x.keys;
  const int blind = max(x.queries - x.keys, 0), unseen = max(x.keys - x.queries - window + 1, 0);
  x.query_start += blind, x.queries -= blind;
  if (x.keys > 0) x.key_start += unseen, x.keys -= unseen;
  return {x, x.keys - x.queries - window + 1, x.keys - x.queries};
}

struct Range {
  int begin, end;
  __device__ __forceinline__ int size() const { return end - begin; }
};

template <int kHeadSize>
struct Schedule : Band {
  static constexpr int kM = backward_block_m(kHeadSize), kN = backward_block_n(kHeadSize);
  int group;  // query heads for each KV head
  int steps, chunk_steps;

  __device__ __forceinline__ Schedule(const Backward& call, int s)
      : Band(band_at(call.problem, s)), group(call.problem.heads / call.problem.kv_heads) {
    steps = (queries + kM - 1) / kM * group;
    const int chunks = max((steps + call.chunk_steps - 1) / call.chunk_steps, 1);
    chunk_steps = (steps + chunks - 1) / chunks;
  }

  __device__ __forceinline__ int first_key_block(int query_block) const {
    return max(query_block * kM + lowest, 0) / kN;
  }

  // Those of the chunk that begins at `step`.
  __device__ __forceinline__ Range key_blocks(int step) const {
    const int last_query = (min(step + chunk_steps, steps) - 1) / group * kM + kM - 1;
    return {first_key_block(step / group), min(last_query + highest, keys - 1) / kN + 1};
  }

  // In all chunks.
  __device__ __forceinline__ Range steps_that_see(int key_block) const {
    const int first_query = max(key_block * kN - highest, 0);
    const int last_query = min(key_block * kN + kN - 1 - lowest, queries - 1);
    return {first_query / kM * group, (last_query / kM + 1) * group};
  }

  // For one KV head.
  __device__ __forceinline__ int count_items() const {
    int items = 0;
    for (int step = 0; step < steps; step += chunk_steps) items += key_blocks(step).size();
    return items;
  }
};

// Numbers the blocks of all sequences, for their counters. No two share a number unless their
// sequences overlap, and then a counter only runs ahead, which can't make anyone wait forever.
template <int kBlock>
__device__ __forceinline__ int64_t first_block_number(int s, int batch, int rows, int start) {
  return int64_t{batch} * (rows / kBlock) + s + start / kBlock;
}

// A row of `dq_sums` swaps its groups of 8 channels, to avoid bank conflicts on its way there.
// `query` counts from the band's start.
__device__ __forceinline__ int swizzled_channel(int query, int channel) {
  return channel ^ (query & 3) * 8;
}

}  // namespace samebits::attention
