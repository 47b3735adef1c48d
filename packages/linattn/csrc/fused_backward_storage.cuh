// The shared storage of fused_backward.cu, and the copies of its tiles.
#pragma once

#include "dqkg_common.cuh"
#include "stage.cuh"
#include "tma_inputs.cuh"

namespace samebits::linattn {

constexpr int kStateBytes = 2 * kMaxHeadDim * kMaxHeadDim;

struct FusedDescriptors {
  InputDescriptors inputs;
  TmaDescriptor grad_output, grad_q, grad_k, grad_v;
};

// One value head of one sequence. `done` counts its chunks from the last.
struct FusedWork {
  Sequence sequence;
  int head, key_head, group, chunks;
  const char* last_state;
  int64_t state_stride;       // in bytes, from one chunk to the next
  int4 q, k, v, grad_output;  // TMA coordinates of token 0
  TokenTensor grad_v;         // as a kernel parameter, it would stay in the consumers' registers

  __device__ __forceinline__ Chunk chunk(int done) const {
    const int before = (chunks - 1 - done) * kChunk;
    return {sequence.batch, sequence.start + before, 0, min(sequence.length - before, kChunk)};
  }

  __device__ __forceinline__ const char* state(int done) const {
    return last_state - done * state_stride;
  }
};

constexpr int kRowsBytes = kHeadTiles * sizeof(SmemTile);

// A warpgroup writes tile p of a head's rows. A whole chunk goes by TMA, so `tma_store_wait<0>`
// and a barrier must come before the tile is reused.
__device__ __forceinline__ void store_tile(SmemTile& tile, const TmaDescriptor& descriptor,
                                           const TokenTensor& x, const Chunk& chunk, int head,
                                           int p) {
  if (warp_uniform(chunk.count) < kChunk) {
    store_rows(tile, x, {chunk.batch, chunk.token, 0, chunk.count}, head, p * kTileWidth,
               kMaxHeadDim);
  } else if (warp_uniform(warp()) == 0 && elect_one()) {
    tma_store(&tile, descriptor, {head * kMaxHeadDim + p * kTileWidth, chunk.token, chunk.batch});
  }
  __syncwarp();
}

// Arrays of two are double buffers, indexed by `done % 2`. Tiles are reused within a step:
//
//   v -> v_new             grad_state[0] -> grad_residual
//   q -> grad_q            a_qk -> grad_a_qk
//   k -> grad_k            inverse -> grad_a_kk
struct FusedStorage {
  KeyStage<Rule::kGdn> stages[2];
  ProducerStorage<Rule::kGdn> scratch;
  SmemTile grad_state[kHeadTiles][kHeadTiles];  // V x K
  // These three are free by the middle of a step, so one buffer is enough.
  SmemTile v[kHeadTiles], grad_output[kHeadTiles];
  CoreMatrixTile<kMaxHeadDim> state;
  RowStorage rows[2];
  GatePartials grad_gates[2];
  float grad_a_qk_diagonal[kChunk];
  Chunk chunks[2];
  FusedWork work;
  Mbarrier stage_full[2], stage_done[2], keys_loaded, operands_loaded;
  // Each CTA of the cluster arrives when its grad_q and grad_k can be read, and when it has read
  // the others'.
  Mbarrier group_ready, group_read;

  __device__ __forceinline__ SmemTile* grad_residual() { return grad_state[0]; }
};

// The storage, at an address that ptxas can't recognise. Otherwise it would keep the addresses and
// descriptors that one part of a step derives for the next parts, and spill.
__device__ __forceinline__ FusedStorage& opaque_storage() {
  const uint32_t address = warp_uniform(smem_address(&shared_storage<FusedStorage>()));
  return *static_cast<FusedStorage*>(__cvta_shared_to_generic(address));
}

}  // namespace samebits::linattn
