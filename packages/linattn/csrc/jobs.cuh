// How a scan's work is shared out. A job is one head of one sequence. No bit depends on any of it.
#pragma once

#include <algorithm>

#include "dispatch.cuh"
#include "hold.cuh"
#include "state.cuh"

namespace samebits::linattn {

constexpr int kMostJobs = 48;  // of one block

struct Schedule {
  int jobs, blocks;
  int split;      // 1 if a head's two panels of values are separate jobs, to use more of the GPU
  int panels;     // of values in a job
  bool is_short;  // most jobs have few chunks, so reading their states is much of the work
  int readers;    // of each slot's length, if blocks past `blocks` hold the new tokens; else 0
};

inline Schedule schedule_of(const Call& call, const Cache& cache, Stream stream) {
  const Sizes& sizes = call.sizes;
  const int64_t heads = int64_t{sizes.sequences} * sizes.heads;
  const int available = multiprocessors(stream), panels = ceil_div(sizes.value_dim, kPanelWidth);
  const int split = panels == 2 && 2 * heads <= available;
  const int64_t jobs = (heads + (call.offsets.data ? sizes.heads : 0)) << split;
  if (jobs > INT_MAX / 2) throw std::length_error("samebits: more than 2^30 heads in a call");
  // Short jobs share a block so that they overlap. Long ones are balanced by the GPU's scheduler.
  const bool is_short = int64_t{sizes.batch} * sizes.tokens < int64_t{4 * kChunk} * sizes.sequences;
  const int64_t waves = ceil_div(jobs, available * kMostJobs);
  const int blocks = is_short ? std::min(jobs, waves * available) : jobs;
  const int readers = scan_holds(call, cache) ? (sizes.heads << split) + 1 : 0;
  return {static_cast<int>(jobs), blocks, split, panels >> split, is_short, readers};
}

struct alignas(16) Job {
  Sequence sequence;
  int head, key_head, left;  // `left` is its first value channel
  int number, chunks, first_chunk;
  int carried;   // chunks whose next state is wanted: all, or all but the last
  float* first;  // the state to start from, if it has one and needs it
};

// A block's jobs, read once for all of its warps.
struct Jobs {
  Job list[kMostJobs];

  static __device__ __forceinline__ bool has(const Schedule& schedule, int at) {
    return blockIdx.x + at * schedule.blocks < schedule.jobs;
  }

  // For one warpgroup, after its other work, since this waits for memory.
  __device__ __forceinline__ void count_tokens(const Cache& cache, const Schedule& schedule) const {
    const int at = thread() % kWarpgroup;
    if (!schedule.readers || at >= kMostJobs || !has(schedule, at)) return;
    if (const int slot = list[at].sequence.slot; slot >= 0)
      count_token(cache, slot, schedule.readers);
  }

  // A barrier has to follow.
  __device__ __forceinline__ void read(const Call& call, const Cache& cache, const Scan& scan,
                                       const Schedule& schedule) {
    if (thread() >= kMostJobs || blockIdx.x + int64_t{thread()} * schedule.blocks >= schedule.jobs)
      return;
    const Sizes& sizes = call.sizes;
    const uint32_t index = blockIdx.x + thread() * schedule.blocks, pair = index >> schedule.split;
    const int number = pair / sizes.heads, head = pair % sizes.heads;
    const Sequence sequence = sequence_of(call, cache, number);
    // Without new tokens, an open chunk is replayed only for a final state.
    const bool wanted = sequence.slot >= 0 && (sequence.length > 0 || scan.last);
    const int chunks = wanted ? (sequence.held + sequence.length + kChunk - 1) / kChunk : 0;
    const int key_head = head / (sizes.heads / sizes.key_heads);
    const int left = (index & schedule.split) * kPanelWidth;
    const bool commits = cache.lengths && sequence.whole_chunks() == chunks;
    const int carried = scan.last || scan.saved.states || commits ? chunks : max(chunks - 1, 0);
    float* first = wanted && scan.first
                       ? state_at(scan.first + sequence.slot * scan.first_stride, sizes, 0, head)
                       : nullptr;
    list[thread()] = {sequence, head, key_head, left, number, chunks, first_chunk(call, number),
                      carried,  first};
  }
};

}  // namespace samebits::linattn
