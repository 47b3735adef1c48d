// What `key_gradients` keeps of one chunk of one head, and the steps that all rules share.
//
// Gradients are held transposed. A warp has 16 channels and all 64 rows, so a Block's row is a
// channel and its column a token, and decays and running sums never leave the warp.
#pragma once

#include "decays.cuh"
#include "squares.cuh"

namespace samebits::linattn {

constexpr int kGradientWarps = 4 * kPanels;

// Where one chunk of one head is.
struct Item {
  Chunk chunk;  // without rows once a block has no more items
  int group;    // counts chunks x key heads
  int key_head, head, heads_left;
  bool opens_group;
  int64_t number;  // counts chunks x value heads
};

constexpr int kWorkerThreads = 32 * kGradientWarps;

using Shares = float[kGradientWarps][kChunk];  // each warp's part of one value a row

struct alignas(8) RowValues {
  float beta[kChunk], beta_slopes[kChunk];
  float gates[kChunk], exponents[kChunk], through[kChunk], after[kChunk];
  Shares of_beta;
  float decay;
};

// With one gate a head: the gradient of the sum of gates through each row.
struct GateShares {
  Shares by_states, by_pairs;
  float common[kGradientWarps];  // what every gate gets
};

// What there are two of belongs to even and odd items.
struct GradientTiles {
  Panel queries[2][kPanels], keys[2][kPanels];
  // The factors of the first products.
  Squares<kWidest> state, of_state;
  Squares<kChunk> update;
  Panel of_output[kPanels], of_residual[kPanels];
  Panel of_reads, of_erases;  // strictly lower triangles; with one gate a head, decayed
  // The diagonal of the reads has no decay. Kept apart, it can't drown a small gate gradient.
  float of_own_reads[kChunk];
  RowValues rows[2];
  union {
    GateShares of_gates[2];
    float4 decays[3][2][kWorkerThreads];  // with one gate a channel; see RowDecays
  };
  Item items[4];
  // Each has one phase an item. Everyone arrives at the first, and the workers at the second.
  Barrier loaded, factors_read;

  // Returns once this item is loaded, and the workers are done with the one before it.
  __device__ __forceinline__ void meet(uint32_t turn) {
    loaded.arrive();
    loaded.wait(turn % 2);
  }

  __device__ __forceinline__ Item& item(uint32_t turn) { return items[turn % 4]; }
};

// With respect to a row's three uses of q and k: to read, to erase and to write.
struct RoleBlocks {
  Block reader, eraser, writer;
};

struct RoleGradients {
  Matrix reader, eraser, writer;

  __device__ __forceinline__ RoleBlocks block(int b) const {
    return {reader.block[b], eraser.block[b], writer.block[b]};
  }
};

// What a worker has of the current item. The gradients of q and k replace them, block by block.
struct Desk {
  GradientTiles& tiles;
  const Item& item;
  RowValues& rows;
  Panel &q, &k;  // its warpgroup's channels
};

__device__ __forceinline__ int gradient_warp() { return thread() / 32; }

// Sums each column of a warp's block, into block b of `sums`.
__device__ __forceinline__ void sum_columns(const Block& terms, float* sums, int b) {
  const float* x = terms.x;
  const float left[2] = {x[0] + x[2], x[1] + x[3]}, right[2] = {x[4] + x[6], x[5] + x[7]};
  const auto trade = [](float low, float high, int mask) {
    const bool upper = lane() & mask;
    return (upper ? high : low) + from_lane_xor(upper ? low : high, mask);
  };
  float sum = trade(trade(left[0], right[0], 16), trade(left[1], right[1], 16), 8);
  sum += from_lane_xor(sum, 4);
  if (quad() % 2 == 0) sums[16 * b + lane() / 16 * 8 + 2 * quad_lane() + lane() / 8 % 2] = sum;
}

// For each of the thread's two channels, its share of the sum over values of state x gradient.
template <typename T>
__device__ __forceinline__ float2 state_dots(GradientTiles& tiles, int half) {
  Block products{};
#pragma unroll
  for (int b = 0; b < 4 * kPanels; ++b) {
    add_product<T>(products, tiles.state.panel(b / 4, half).load_transposed(b % 4, warp()),
                   tiles.of_state.panel(b / 4, half).load_transposed(b % 4, warp()));
  }
  const float* x = products.x;
  if (quad_lane() != quad() / 2) return {0, 0};
  return quad() % 2 ? float2{x[1], x[7]} : float2{x[0], x[6]};
}

// No gate lies between the last row and the next state, so its terms would only cancel.
__device__ __forceinline__ Block without_last_row(const Block& terms, const Chunk& chunk, int b) {
  const int last = chunk.count - 1 - 16 * b - block_column(0);
  return block_of([&](int i) { return i / 4 * 8 + i % 2 == last ? 0.0f : terms.x[i]; });
}

// From the roles' gradients to q's and k's, for block b. `factor` is beta, or GDN-2's b, and what
// is returned are the terms of its gradient.
template <typename T, Rule kRule>
__device__ __forceinline__ Block finish_block(const Desk& desk, const RoleBlocks& of, int b,
                                              const Block& q, const Block& k, const Block& factor) {
  constexpr bool kHasBeta = kRule != Rule::kGdn2;
  const Block own = by_column(desk.tiles.of_own_reads, b), of_writer = fma(own, q, of.writer);
  const Block of_q = fma(own, kHasBeta ? k * factor : k, of.reader);
  const Block of_k =
      kHasBeta ? fma(factor, of_writer, of.eraser) : fma(factor, of.eraser, of_writer);
  desk.q.store_transposed(b, warp(), rounded<T>(of_q));
  desk.k.store_transposed(b, warp(), rounded<T>(of_k));
  return k * (kHasBeta ? of_writer : of.eraser);
}

}  // namespace samebits::linattn
