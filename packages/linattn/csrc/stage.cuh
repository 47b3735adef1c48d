// What a producer hands to the consumers: one chunk of one head, as the matrices of its step. With
// S of K x V, and whatever the rule:
//
//   U = inverse (values - erasers S)     O = queries S + scores U     S = decay S + keys^T U
//
// Beta multiplies the key that writes, so it is in `scores`, `inverse` and `keys`.
#pragma once

#include "tiles.cuh"

namespace samebits::linattn {

struct CommonStage {
  Panel queries[kPanels], keys[kPanels], values[kPanels], scores, inverse;
};

// With one gate a channel, the three operands have their decays in them.
template <Rule kRule>
struct Stage : CommonStage {
  Panel decayed_erasers[kPanels];
  float decay[kWidest];

  __device__ __forceinline__ Panel* erasers() { return decayed_erasers; }
};

// With one gate a head they are q, k and k unrounded, beside a float32 factor for each row.
template <>
struct Stage<Rule::kGdn> : CommonStage {
  float query_factors[kChunk], eraser_factors[kChunk], key_factors[kChunk], decay;

  __device__ __forceinline__ Panel* erasers() { return keys; }
};

// A producer's own shared memory.
struct CommonWorkspace {
  Panel lower;  // in float16: the erases below the diagonal blocks, and those blocks' inverses
  float diagonal[4][16][20];  // the erases' diagonal blocks, padded against bank conflicts
  float exponents[kChunk], beta[kChunk];
};

template <Rule kRule>
struct Workspace : CommonWorkspace {
  float4 gates[kChunk][kWidest / 4];  // logarithms; odd rows swap neighbouring runs of 16
  // Where warps trade keys and decays, twice over.
  uint4 keys[2][4][32];
  float4 totals[2][4][4];
};

template <>
struct Workspace<Rule::kGdn> : CommonWorkspace {};

}  // namespace samebits::linattn
