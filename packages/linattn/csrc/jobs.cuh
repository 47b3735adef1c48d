// How a scan's work is shared out. A job is one head of one sequence. No bit depends on any of it.
#pragma once

#include <algorithm>

#include "dispatch.cuh"
#include "sequences.cuh"

namespace samebits::linattn {

constexpr int kMostJobs = 48;  // of one block

struct Schedule {
  int jobs, blocks;
  int split;      // 1 if a head's two panels of values are separate jobs, to use more of the GPU
  int panels;     // of values in a job
  bool is_short;  // most jobs have few chunks, so reading their states is much of the work
};

inline Schedule schedule_of(const Call& call, Stream stream) {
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
  return {static_cast<int>(jobs), blocks, split, panels >> split, is_short};
}

struct alignas(16) Job {
  Sequence sequence;
  int head, key_head, left;  // `left` is its first value channel
  int number, chunks, first_chunk;
};

// A block's jobs, read once for all of its warps.
struct Jobs {
  Job list[kMostJobs];

  static __device__ __forceinline__ bool has(const Schedule& schedule, int at) {
    return blockIdx.x + at * gridDim.x < schedule.jobs;
  }

  // A barrier has to follow.
  __device__ __forceinline__ void read(const Call& call, const Cache& cache, const Scan& scan,
                                       const Schedule& schedule) {
    if (thread() >= kMostJobs || blockIdx.x + int64_t{thread()} * gridDim.x >= schedule.jobs)
      return;
    const Sizes& sizes = call.sizes;
    const uint32_t index = blockIdx.x + thread() * gridDim.x, pair = index >> schedule.split;
    const int number = pair / sizes.heads, head = pair % sizes.heads;
    const Sequence sequence = sequence_of(call, cache, number);
    // Without new tokens, an open chunk is replayed only for a final state.
    const bool wanted = sequence.slot >= 0 && (sequence.length > 0 || scan.last);
    const int chunks = wanted ? (sequence.held + sequence.length + kChunk - 1) / kChunk : 0;
    const int key_head = head / (sizes.heads / sizes.key_heads);
    const int left = (index & schedule.split) * kPanelWidth;
    list[thread()] = {sequence, head, key_head, left, number, chunks, first_chunk(call, number)};
  }
};

}  // namespace samebits::linattn
