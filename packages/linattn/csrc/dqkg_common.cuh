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
  const Chunk& chunk;
  RowStorage& rows;
  SmemTile &q, &k;  // its warpgroup's channels
  SmemTile &grad_a_qk, &grad_a_kk;
  float* grad_a_qk_diagonal;
};

// Named barriers 1 to 4 are the warpgroups' own.
__device__ __forceinline__ void consumers_sync() { named_barrier_sync<kConsumerThreads>(5); }

__device__ __forceinline__ int consumer_warp() { return thread_index() / 32; }

// The first steps of a sum over each column of a warp's fragment.
__device__ __forceinline__ float2 fold_rows(const AccFragment& terms) {
  const float* x = terms.x;
  return {butterfly_add(x[0] + x[2], x[4] + x[6], 16), butterfly_add(x[1] + x[3], x[5] + x[7], 16)};
}

// The column whose sum a lane is left with.
__device__ __forceinline__ int summed_column() {
  return lane() / 16 * 8 + 2 * quad_lane() + lane() / 8 % 2;
}

// Sums each column of a warp's fragment, into values `16 b` to `16 b + 15` of `sums`.
__device__ __forceinline__ void sum_columns(const AccFragment& terms, float* sums, int b) {
  const float2 folded = fold_rows(terms);
  const float sum = butterfly_add(butterfly_add(folded.x, folded.y, 8), 4);
  if (quad() % 2 == 0) sums[16 * b + summed_column()] = sum;
}

// The same for two folded fragments, side by side, for one shuffle less.
__device__ __forceinline__ void sum_columns(const float2* folded, float* sums) {
  const auto half_sum = [&](int b) { return butterfly_add(folded[b].x, folded[b].y, 8); };
  sums[16 * (quad() % 2) + summed_column()] = butterfly_add(half_sum(0), half_sum(1), 4);
}

// For each of the thread's two key channels, its part of the sum of state x grad_state over the
// value channels: the gradient of the chunk's total decay. `grad_state(b)` is fragment b of the
// warp's channels, transposed.
template <typename T, typename Fragments>
__device__ __forceinline__ float2 state_dots(const CoreMatrixTile<kMaxHeadDim>& state, int consumer,
                                             Fragments grad_state) {
  AccFragment products{};
#pragma unroll
  for (int b = 0; b < 4 * kHeadTiles; ++b) {
    warp_gemm<T>(products, grad_state(b),
                 state.tile(b / 4, consumer).load_transposed(b % 4, warp()));
  }
  const float* x = products.x;
  if (quad_lane() != quad() / 2) return {0, 0};
  return quad() % 2 ? float2{x[1], x[7]} : float2{x[0], x[6]};
}

// Returns the masked grad_a_qk (consumer 0) or grad_a_kk (consumer 1), and stores the former's
// diagonal. For a scalar gate, `dots` is that matrix without its decays. Each entry then adds its
// term to the gradient of the later row's cumulative gate, and subtracts it from the earlier row's.
template <typename T, Rule kRule>
__device__ __forceinline__ OperandTile intra_gradients(const ConsumerView& view,
                                                       GatePartials& grad_gates, int consumer,
                                                       const AccTile& products, const AccTile& dots,
                                                       float scale) {
  const int warp_id = warp_uniform(warp()), below = frag_row(0) - frag_column(0);
  float* grad_cumsum = grad_gates.by_pairs[consumer_warp()];
  OperandTile result;
  AccFragment row_terms{};
  float2 diagonal{}, folded[4];
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    AccFragment block = products.frag[b] * (consumer ? -1 : scale);
    if (b == warp_id) diagonal = {below ? block.x[1] : block.x[0], below ? block.x[7] : block.x[6]};
    if (kRule == Rule::kGdn) block = block * pair_decays(view.rows.g_cumsum, b);
    // A select, with no branch between the blocks, lets their latencies overlap.
    block = make_acc([&](int i) {
      return 16 * warp_id + below > 16 * b + i / 4 * 8 + i % 2 - i / 2 % 2 * 8 ? block.x[i] : 0.0f;
    });
    result.frag[b] = downcast<T>(block);
    if constexpr (kRule == Rule::kGdn) {
      const AccFragment terms = block * dots.frag[b] * broadcast_columns(view.rows.beta, b);
      folded[b] = fold_rows(-terms);
      if (b % 2) sum_columns(folded + b - 1, grad_cumsum + 16 * (b - 1));
      row_terms = row_terms + terms;
    }
  }
  if constexpr (kRule == Rule::kGdn) {
    const float* x = row_terms.x;
    const float row_sum =
        butterfly_add(butterfly_add(x[0] + x[1] + x[4] + x[5], x[2] + x[3] + x[6] + x[7], 1), 2);
    __syncwarp();
    if (quad_lane() < 2) grad_cumsum[16 * warp_id + 8 * quad_lane() + quad()] += row_sum;
  }
  if (consumer == 0 && (below == 0 || below == 1)) {
    view.grad_a_qk_diagonal[16 * warp_id + quad()] = diagonal.x;
    view.grad_a_qk_diagonal[16 * warp_id + 8 + quad()] = diagonal.y;
  }
  return result;
}

__device__ __forceinline__ void store_intra_gradients(const ConsumerView& view, int consumer,
                                                      const OperandTile& grad_a) {
#pragma unroll
  for (int b = 0; b < 4; ++b)
    (consumer ? view.grad_a_kk : view.grad_a_qk).store(warp(), b, grad_a.frag[b]);
}

// Zeroes the last row's terms. No gate lies between it and the next state, so they would only
// cancel.
__device__ __forceinline__ AccFragment without_last_row(const AccFragment& terms,
                                                        const Chunk& chunk, int b) {
  const int last = chunk.count - 1 - 16 * b - frag_column(0);
  return make_acc([&](int i) { return i / 4 * 8 + i % 2 == last ? 0.0f : terms.x[i]; });
}

struct InputGradFragments {
  Fragment q, k;
  AccFragment factor_terms;  // they add up to the gradient of beta, or are that of GDN-2's b

  __device__ __forceinline__ void store(const ConsumerView& view, int b) const {
    view.q.store_transposed(b, warp(), q);
    view.k.store_transposed(b, warp(), k);
  }
};

// Combines the three gradients of fragment b. `factor` is beta, or GDN-2's b.
template <typename T, Rule kRule>
__device__ __forceinline__ InputGradFragments input_gradients(const ConsumerView& view,
                                                              const GradFragments& grad, int b,
                                                              const AccFragment& q,
                                                              const AccFragment& k,
                                                              const AccFragment& factor) {
  constexpr bool kHasBeta = kRule != Rule::kGdn2;
  const AccFragment grad_diagonal = broadcast_columns(view.grad_a_qk_diagonal, b),
                    grad_k_write = fma(grad_diagonal, q, grad.k_write);
  const AccFragment grad_q = fma(grad_diagonal, kHasBeta ? k * factor : k, grad.query);
  const AccFragment grad_k =
      kHasBeta ? fma(factor, grad_k_write, grad.k_erase) : fma(factor, grad.k_erase, grad_k_write);
  return {downcast<T>(grad_q), downcast<T>(grad_k), k * (kHasBeta ? grad_k_write : grad.k_erase)};
}

// Takes a row's gradient back through the L2 norm of `row`.
__device__ __forceinline__ void norm_backward(AccFragment (&grad)[kHeadTiles],
                                              const AccFragment (&row)[kHeadTiles]) {
  const float inverse = inverse_norm(row), along = row_dot(grad, row) * inverse;
#pragma unroll
  for (int p = 0; p < kHeadTiles; ++p) grad[p] = (grad[p] + row[p] * (-along * inverse)) * inverse;
}

}  // namespace samebits::linattn
