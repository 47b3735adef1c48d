// The shared memory of backward's main kernel, through which its warps talk.
#pragma once

#include "backward_schedule.cuh"
#include "samebits/memory.cuh"
#include "samebits/sm90/pipeline.cuh"
#include "samebits/sm90/tma.cuh"
#include "samebits/sm90/wgmma.cuh"

namespace samebits::attention {

constexpr int kBackwardConsumerWarps = 8, kBackwardStages = 2;
constexpr int kBackwardConsumers = kBackwardConsumerWarps * kWarp;

// Boxes of 64 columns, with the 128-byte swizzle.
template <int kRows, int kColumns>
struct alignas(1024) BoxedTile {
  static constexpr int kBoxes = kColumns / sm90::kBoxColumns;
  static constexpr int kBoxBytes = kRows * sm90::kBoxColumns * 2;
  uint16_t boxes[kBoxes][kRows][sm90::kBoxColumns];

  // A wgmma's operand: the i-th 16 columns, from `row` on.
  __device__ __forceinline__ uint64_t across(int row, int i) const {
    return sm90::make_tile_desc<sm90::Major::K, false>(boxes[0][row], i % 4) +
           i / 4 * (kBoxBytes / 16);
  }

  // The i-th 16 rows, from `column` on.
  __device__ __forceinline__ uint64_t down(int column, int i) const {
    return sm90::make_tile_desc<sm90::Major::MN, false>(boxes[column / sm90::kBoxColumns], i,
                                                        kBoxBytes);
  }
};

// A step's place in the CTA's rings.
struct Slot {
  uint32_t count;  // of the CTA's earlier steps

  __device__ __forceinline__ int stage() const { return count % kBackwardStages; }
  __device__ __forceinline__ int phase() const { return count / kBackwardStages % 2; }
  __device__ __forceinline__ Slot previous() const { return {count - 1}; }
};

// What the producer tells the consumers about a work item.
struct ItemInfo {
  int steps;         // 0 when the tickets have run out
  int keys;          // from the block's first to the sequence's end
  int64_t head_row;  // of the first key, in [B * L * G]
  int* counter;
  int turn;  // how many chunks add to dk and dv before this one
  bool last;
};

// What it tells the consumers and the dq writers about a step.
struct StepInfo {
  int masked;
  int first_query, last_query;  // that see the block's first key. They may lie outside the step
  int dq_bytes;                 // 0 when the tickets have run out
  float* dq_sums;
  int* counter;
  int turn;  // how many key blocks add to dq before this one
};

template <int kHeadSize>
struct BackwardStorage {
  static constexpr int kM = backward_block_m(kHeadSize), kN = backward_block_n(kHeadSize);
  // The two consumer warpgroups share the keys, or at the widest head the channels. There, dq has
  // no room of its own, and leaves through the stage that its step has finished with.
  static constexpr bool kSplitsChannels = kHeadSize == 256;
  static constexpr int kInfos = 4 * kBackwardStages;  // a writer may be two rings behind

  struct Stage {
    BoxedTile<kM, kHeadSize> q, upstream;
  };

  BoxedTile<kN, kHeadSize> k, v;
  Stage stages[kBackwardStages];
  BoxedTile<kN, kM> scores[kBackwardStages];  // each stage's dS; with split channels, P and dS
  alignas(16) float dq_buffers[kBackwardStages][kSplitsChannels ? 4 : kM * kHeadSize];
  alignas(16) float lse[kBackwardStages][kM], delta[kBackwardStages][kM];  // see `stat_index`
  ItemInfo items[2];
  StepInfo steps[kInfos];
  sm90::Pipeline<1> kv_pipeline;
  sm90::Pipeline<kBackwardStages> q_pipeline, dq_pipeline;
  sm90::Mbarrier ds_full[kBackwardStages];

  __device__ __forceinline__ StepInfo& step_info(Slot slot) { return steps[slot.count % kInfos]; }

  __device__ __forceinline__ float* dq(int stage) {
    return kSplitsChannels ? reinterpret_cast<float*>(&stages[stage]) : dq_buffers[stage];
  }

  __device__ __forceinline__ sm90::Mbarrier& dq_empty(int stage) {
    return (kSplitsChannels ? q_pipeline : dq_pipeline).empty[stage];
  }
};

// Puts a thread's four queries of each 16 side by side, for one load.
__device__ __forceinline__ int stat_index(int query) {
  return (query & ~14) | (query & 6) << 1 | (query & 8) >> 2;
}

}  // namespace samebits::attention
