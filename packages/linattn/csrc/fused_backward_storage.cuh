// The shared storage of fused_backward.cu.
#pragma once

#include "dqkg_common.cuh"
#include "stage.cuh"

#ifdef TIMERS
static __device__ unsigned g_ticks[12][16];
#define TICK(n) (shared_storage<FusedStorage>().ticks[opaque_thread_index() / 32][n] = clock())
#define TICKS_ON do { __syncwarp(); if (blockIdx.x == 77 && done == 30 && lane() < 16) g_ticks[threadIdx.x / 32][lane()] = shared_storage<FusedStorage>().ticks[threadIdx.x / 32][lane()]; __syncwarp(); } while (0)
#else
#define TICK(n)
#define TICKS_ON
#endif

namespace samebits::linattn {

constexpr int kStateBytes = 2 * kMaxHeadDim * kMaxHeadDim;

// One value head of one sequence. `done` counts its chunks from the last.
struct FusedWork {
  Sequence sequence;
  int head, key_head, chunks;
  const char* last_state;
  int64_t state_stride;  // in bytes, from one chunk to the next
  // What the consumers address, from this head's first row. As kernel parameters, these would stay
  // in their registers.
  TokenTensor v, grad_output, grad_v;

  __device__ __forceinline__ Chunk chunk(int done) const {
    const int before = (chunks - 1 - done) * kChunk;
    return {sequence.batch, sequence.start + before, 0, min(sequence.length - before, kChunk)};
  }

  __device__ __forceinline__ const char* state(int done) const {
    return last_state - done * state_stride;
  }
};

// Arrays of two are double buffers, indexed by `done % 2`. Tiles are reused within a step:
//
//   v -> v_new             grad_state[0] -> grad_residual
//   q -> grad_q            a_qk -> grad_a_qk
//   k -> grad_k            inverse -> grad_a_kk
struct FusedStorage {
  Stage<Rule::kGdn> stages[2];
  ProducerStorage<Rule::kGdn> scratch;
  SmemTile grad_state[kHeadTiles][kHeadTiles];  // V x K
  CoreMatrixTile<kMaxHeadDim> state;
  RowStorage rows[2];
  GatePartials grad_gates[2];
  float grad_a_qk_diagonal[kChunk];
  Chunk chunks[2];
  FusedWork work;
#ifdef TIMERS
  unsigned ticks[12][16];
#endif
  Mbarrier stage_full[2], stage_done[2], state_loaded;
  // Each CTA of the cluster arrives when its grad_q and grad_k can be read, and when it has read
  // the others'.
  Mbarrier group_ready, group_read;

  // These two are free by the middle of a step, so they need no second buffer.
  __device__ __forceinline__ SmemTile* grad_output() { return stages[0].v_tiles; }
  __device__ __forceinline__ SmemTile* v() { return stages[1].v_tiles; }

  __device__ __forceinline__ SmemTile* grad_residual() { return grad_state[0]; }
};

}  // namespace samebits::linattn
