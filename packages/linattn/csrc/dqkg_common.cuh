// The shared storage of dqkg.cu, and the steps that all rules have in common.
//
// Consumers hold gradients transposed: a warp has 16 channels and all 64 tokens, so a fragment's
// row is a channel and its column a token. Decays and cumulative sums then stay within a warp.
#pragma once

#include "backward.h"
#include "core_matrices.cuh"
#include "decays.cuh"

namespace samebits::linattn {

constexpr int kConsumerWarps = 4 * kHeadTiles;

// One chunk of one value head.
struct HeadChunk {
  Chunk chunk;  // has no rows when the CTA is out of work
  int group;    // counts chunks x key heads
  int key_head, head, heads_left;
  bool first_in_group;
  int64_t number;  // counts chunks x value heads
};

constexpr int kConsumerThreads = 32 * kConsumerWarps;

using WarpPartials = float[kConsumerWarps][kChunk];  // each warp's partial sum for each row

struct alignas(8) RowStorage {
  float beta[kChunk], beta_slopes[kChunk];
  float gates[kChunk], g_cumsum[kChunk], from_start[kChunk], to_end[kChunk];
  WarpPartials grad_beta;
  float decay;
};

// For a scalar gate: partial sums of the gradient of each row's cumulative gate.
struct GatePartials {
  WarpPartials by_states, by_pairs;
  float common[kConsumerWarps];  // the term that every gate of the chunk gets
};

// Arrays of two are double buffers, indexed by `stage`.
struct DqkgStorage {
  SmemTile q_tiles[2][kHeadTiles], k_tiles[2][kHeadTiles];
  // The operands of the first products. They are free again soon, so one buffer is enough.
  CoreMatrixTile<kMaxHeadDim> state, grad_state;
  CoreMatrixTile<kChunk> v_new;
  SmemTile grad_output[kHeadTiles], grad_residual[kHeadTiles];
  SmemTile grad_a_qk, grad_a_kk;  // strictly lower; decayed for a scalar gate
  // a_qk's diagonal has no decay. Kept apart, its rounding error can't drown a small gate gradient.
  float grad_a_qk_diagonal[kChunk];
  RowStorage rows[2];
  union {
    GatePartials grad_gates[2];
    float4 decays[3][2][kConsumerThreads];  // for channel gates; see RowDecays
  };
  HeadChunk items[4];
  // Each completes one phase an iteration. All threads arrive at the first, and the consumers at
  // the second.
  Mbarrier loaded, operands_free;

  // Returns when this iteration's chunk is loaded, and the consumers are done with the one before.
  __device__ __forceinline__ void sync_on_load(uint32_t iteration) {
    loaded.arrive();
    loaded.wait(iteration % 2);
  }

  __device__ __forceinline__ HeadChunk& item(uint32_t iteration) { return items[iteration % 4]; }
};

// The gradients of q, and of k in its two uses.
struct GradFragments {
  AccFragment query, k_erase, k_write;
};

struct GradTiles {
  AccTile query, k_erase, k_write;

  __device__ __forceinline__ GradFragments frag(int b) const {
    return {query.frag[b], k_erase.frag[b], k_write.frag[b]};
  }
};

// A consumer's view of the current stage. The gradients of q and k overwrite them in place.
struct ConsumerView {
  DqkgStorage& smem;
  const HeadChunk& item;
  RowStorage& rows;
  SmemTile &q, &k;  // its warpgroup's channels
};

// Named barriers 1 to 4 are the warpgroups' own.
__device__ __forceinline__ void consumers_sync() { named_barrier_sync<kConsumerThreads>(5); }

__device__ __forceinline__ int consumer_warp() { return thread_index() / 32; }

// Sums each column of a warp's fragment, into values `16 b` to `16 b + 15` of `sums`.
__device__ __forceinline__ void sum_columns(const AccFragment& terms, float* sums, int b) {
  const float* x = terms.x;
  const float left[2] = {x[0] + x[2], x[1] + x[3]}, right[2] = {x[4] + x[6], x[5] + x[7]};
  float sum =
      butterfly_add(butterfly_add(left[0], right[0], 16), butterfly_add(left[1], right[1], 16), 8);
  sum += shfl_xor(sum, 4);
  if (quad() % 2 == 0) sums[16 * b + lane() / 16 * 8 + 2 * quad_lane() + lane() / 8 % 2] = sum;
}

// For each of the thread's two key channels, its part of the sum of state x grad_state over the
// value channels: the gradient of the chunk's total decay.
template <typename T>
__device__ __forceinline__ float2 state_dots(DqkgStorage& smem, int consumer) {
  AccFragment products{};
#pragma unroll
  for (int b = 0; b < 4 * kHeadTiles; ++b) {
    warp_gemm<T>(products, smem.state.tile(b / 4, consumer).load_transposed(b % 4, warp()),
                 smem.grad_state.tile(b / 4, consumer).load_transposed(b % 4, warp()));
  }
  const float* x = products.x;
  if (quad_lane() != quad() / 2) return {0, 0};
  return quad() % 2 ? float2{x[1], x[7]} : float2{x[0], x[6]};
}

// Zeroes the last row's terms. No gate lies between it and the next state, so they would only
// cancel.
__device__ __forceinline__ AccFragment without_last_row(const AccFragment& terms,
                                                        const Chunk& chunk, int b) {
  const int last = chunk.count - 1 - 16 * b - frag_column(0);
  return make_acc([&](int i) { return i / 4 * 8 + i % 2 == last ? 0.0f : terms.x[i]; });
}

// Combines the three gradients into those of q and k, for fragment b, and stores them. `factor` is
// beta, or GDN-2's b. Returns the terms of its gradient.
template <typename T, Rule kRule>
__device__ __forceinline__ AccFragment store_dq_dk(const ConsumerView& view,
                                                   const GradFragments& grad, int b,
                                                   const AccFragment& q, const AccFragment& k,
                                                   const AccFragment& factor) {
  constexpr bool kHasBeta = kRule != Rule::kGdn2;
  const AccFragment grad_diagonal = broadcast_columns(view.smem.grad_a_qk_diagonal, b),
                    grad_k_write = fma(grad_diagonal, q, grad.k_write);
  const AccFragment grad_q = fma(grad_diagonal, kHasBeta ? k * factor : k, grad.query);
  const AccFragment grad_k =
      kHasBeta ? fma(factor, grad_k_write, grad.k_erase) : fma(factor, grad.k_erase, grad_k_write);
  view.q.store_transposed(b, warp(), downcast<T>(grad_q));
  view.k.store_transposed(b, warp(), downcast<T>(grad_k));
  return k * (kHasBeta ? grad_k_write : grad.k_erase);
}

}  // namespace samebits::linattn
