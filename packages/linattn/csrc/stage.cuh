// One stage of the scan's pipeline: a chunk of one head, as the operands of its step. With a state
// S of K x V, every rule is
//
//   residual = v - k_erase S        v_new = inverse residual
//   O = q S + a_qk v_new            S = decay S + k_write^T v_new
//
// k_erase is k, or b k in GDN-2. k_write is beta k, or k in GDN-2, whose v is multiplied by w. q
// and k_erase are decayed from the chunk's start, and k_write to its end.
#pragma once

#include "tiles.cuh"

namespace samebits::linattn {

struct CommonStage {
  SmemTile q_tiles[kHeadTiles], k_tiles[kHeadTiles], a_qk, inverse;
};

// All of a stage but v. With a gate for each channel (KDA, GDN-2), the tiles hold q, -k_erase and
// k_write with their decays applied.
template <Rule kRule>
struct KeyStage : CommonStage {
  SmemTile decayed_k_erase[kHeadTiles];
  float decay[kMaxHeadDim];

  __device__ __forceinline__ SmemTile* k_erase_tiles() { return decayed_k_erase; }
};

// With a scalar gate (GDN), the tiles hold plain q and k. Decays, beta and the scale stay float32
// factors of each row, which saves a rounding.
template <>
struct KeyStage<Rule::kGdn> : CommonStage {
  float q_scale[kChunk], k_erase_scale[kChunk], k_write_scale[kChunk], decay;

  __device__ __forceinline__ SmemTile* k_erase_tiles() { return k_tiles; }
};

template <Rule kRule, int kValueTiles = kHeadTiles>
struct Stage : KeyStage<kRule> {
  SmemTile v_tiles[kValueTiles];
};

// Zeroes what no producer writes: the upper triangles, and channels past a narrow head's.
template <int kThreads, Rule kRule>
__device__ __forceinline__ void clear(KeyStage<kRule>& stage) {
#pragma unroll 1
  for (int at = thread_index(); at < kChunk * 8; at += kThreads) {
    stage.a_qk.vectors[at] = stage.inverse.vectors[at] = uint4{};
    if constexpr (kRule != Rule::kGdn) {
      stage.k_erase_tiles()[0].vectors[at] = stage.k_erase_tiles()[1].vectors[at] = uint4{};
      if (at < kMaxHeadDim) stage.decay[at] = 0;
    }
  }
}

// A producer warpgroup's scratch.
struct CommonProducerStorage {
  SmemTile a_kk;              // float16. Its diagonal blocks are replaced by those of the inverse
  float diagonal[4][16][20];  // a_kk's diagonal blocks, padded against bank conflicts
  float g_cumsum[kChunk], beta[kChunk];
};

template <Rule kRule>
struct ProducerStorage : CommonProducerStorage {
  float4 gates[kChunk][kMaxHeadDim / 4];  // log decays; odd rows swap each two groups of 16
  // Double buffers in which the warps exchange keys and decays.
  uint4 k_exchange[2][4][32];
  float4 decay_exchange[2][4][4];
};

template <>
struct ProducerStorage<Rule::kGdn> : CommonProducerStorage {};

}  // namespace samebits::linattn
