// The warpgroup that serves the two in `key_gradients`: it finds each item, loads and normalises
// it while they work on the one before, and does all that has one value a row.
#pragma once

#include "gradient_tiles.cuh"

namespace samebits::linattn {

// The first item of a group of heads, from group `number` on. A packed call's numbering has gaps.
__device__ __forceinline__ Item first_of_group(const Call& call, int number, int groups) {
  const Sizes& sizes = call.sizes;
  if (call.offsets.data && *call.malformed) return {};
  for (; number < groups; number += gridDim.x) {
    const int chunk_number = static_cast<uint32_t>(number) / sizes.key_heads;
    int owner = 0;
    if (call.offsets.data) {
      for (int step = 1 << (31 - __clz(sizes.sequences)); step > 0; step /= 2) {
        const int later = min(owner + step, sizes.sequences - 1);
        if (first_chunk(call, later) <= chunk_number) owner = later;
      }
    } else {
      owner = chunk_number / first_chunk(call, 1);
    }
    const int step = chunk_number - first_chunk(call, owner);
    const Chunk chunk = sequence_of(call, Cache{}, owner).chunk(step);
    if (chunk.count <= 0) continue;
    const int key_head = number - chunk_number * sizes.key_heads;
    const int members = sizes.heads / sizes.key_heads;
    return {
        chunk, number, key_head, key_head * members, members - 1, true, int64_t{number} * members};
  }
  return {};
}

__device__ __forceinline__ Item next_item(const Call& call, Item item, int groups) {
  if (item.heads_left == 0) return first_of_group(call, item.group + gridDim.x, groups);
  ++item.head, --item.heads_left, ++item.number, item.opens_group = false;
  return item;
}

__device__ __forceinline__ void copy_factors(GradientTiles& tiles, const Sizes& sizes,
                                             const KeyGradients& grads, const Item& item,
                                             const Chunk& chunk) {
  const int key_dim = sizes.key_dim, value_dim = sizes.value_dim;
  const int64_t rows = item.number * value_dim, start = 2 * key_dim * rows;
  if (thread() % kWarpgroup == kWarpgroup - 32) {  // the first warps have other chores
    tiles.state.start_copy(grads.saved.states + start, value_dim, key_dim, tiles.loaded);
    tiles.of_state.start_copy(grads.of_states + start, value_dim, key_dim, tiles.loaded);
    tiles.update.start_copy(grads.saved.updates + 2 * kChunk * rows, value_dim, kChunk,
                            tiles.loaded);
  }
  __syncwarp();
  copy_rows(tiles.of_output, kPanels, grads.of_output, {}, chunk, item.head, 0, value_dim);
  copy_rows(tiles.of_residual, kPanels, grads.of_residual, {}, chunk, item.head, 0, value_dim);
}

// This and the next are for one warp.
template <Rule kRule>
__device__ __forceinline__ void start_scalars(RowValues& rows, const RowScalars<kRule>& scalars,
                                              const Call& call, const Chunk& chunk) {
  if constexpr (kRule == Rule::kGdn) {
    const float2 gates = scalars.gates(call, chunk);
    const HeadDecays decays(gates, chunk.count);
    store_pair(rows.gates, gates);
    store_pair(rows.exponents, decays.exponent);
    store_pair(rows.through, decays.through(1));
    store_pair(rows.after, decays.after({1, 1}));
    if (lane() == 0) rows.decay = fast_exp2(decays.total);
  }
  store_pair(rows.beta, scalars.betas(call, chunk));
  store_pair(rows.beta_slopes, scalars.beta_slopes(call, chunk));
}

template <Rule kRule>
__device__ __forceinline__ void finish_scalars(GradientTiles& tiles, int side,
                                               const KeyGradients& grads, const Item& item) {
  const RowValues& rows = tiles.rows[side];
  const auto add_shares = [](const Shares& shares, float2 sum) {
#pragma unroll
    for (int w = 0; w < kGradientWarps; ++w) {
      const float2 share = load_pair(shares[w]);
      sum.x += share.x, sum.y += share.y;
    }
    return sum;
  };
  const auto store = [&](const Tokens& x, float first, float second) {
    char* row = new_row(x, item.chunk, item.head, 2 * lane());
    if (2 * lane() < item.chunk.count) store_one(row, 0, x.dtype, first);
    if (2 * lane() + 1 < item.chunk.count) store_one(row + x.token_bytes, 0, x.dtype, second);
  };
  const float2 of_beta = add_shares(rows.of_beta, {}), slopes = load_pair(rows.beta_slopes);
  store(grads.b, of_beta.x * slopes.x, of_beta.y * slopes.y);
  if constexpr (kRule == Rule::kGdn) {
    // A gate is in the sums of its own row and of every later one.
    const GateShares& shares = tiles.of_gates[side];
    const float2 of_sums = add_shares(shares.by_pairs, add_shares(shares.by_states, {}));
    float later = lane_sum<kGradientWarps>(shares.common[lane() % kGradientWarps]);
    float span = of_sums.x + of_sums.y;
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2) {
      const float sibling = from_lane_xor(span, mask);
      if (!(lane() & mask)) later += sibling;
      span += sibling;
    }
    const float2 gates = load_pair(rows.gates);
    later += of_sums.y;
    store(grads.g, gates.x <= kGateFloor ? 0 : later + of_sums.x,
          gates.y <= kGateFloor ? 0 : later);
  }
}

// Each round loads item `turn`, while the others work on the one before it.
template <typename T, Rule kRule>
__device__ __forceinline__ void serve(GradientTiles& tiles, const Call& call,
                                      const KeyGradients& grads, int groups) {
  const Sizes& sizes = call.sizes;
  const bool has_scalars = kRule != Rule::kGdn2 && uniform(warp()) == 1;
  for (int turn = 0;; ++turn) {
    const int side = turn % 2;
    Item& item = tiles.item(turn);
    if (thread() % kWarpgroup == 0) {
      item = turn ? next_item(call, tiles.item(turn - 1), groups)
                  : first_of_group(call, blockIdx.x, groups);
    }
    if (has_scalars && turn > 1) finish_scalars<kRule>(tiles, side, grads, tiles.item(turn - 2));
    sync_warpgroup();

    const Chunk chunk{item.chunk.batch, item.chunk.token, 0, uniform(item.chunk.count)};
    RowScalars<kRule> scalars;
    if (has_scalars && chunk.count) scalars.load(call, {}, chunk, item.head);
    copy_rows(tiles.queries[side], kPanels, call.q, {}, chunk, item.key_head, 0, sizes.key_dim);
    copy_rows(tiles.keys[side], kPanels, call.k, {}, chunk, item.key_head, 0, sizes.key_dim);
    commit_copies();
    if (turn > 0) tiles.factors_read.wait(side ^ 1);
    if (chunk.count) {
      copy_factors(tiles, sizes, grads, item, chunk);
      commit_copies();
      if (kRule != Rule::kGdn) prefetch_rows(call.g, chunk, item.head, sizes.key_dim);
      if (kRule == Rule::kGdn2) prefetch_rows(call.b, chunk, item.head, sizes.key_dim);
      if (has_scalars) start_scalars(tiles.rows[side], scalars, call, chunk);
      wait_for_copies<1>();
#pragma unroll 1
      for (int which = 0; which < 2 * call.normalize; ++which) {
        normalize_rows<T>(which ? tiles.keys[side] : tiles.queries[side], chunk);
      }
    }
    wait_for_copies<0>();
    publish_to_tensor_cores();
    tiles.meet(turn);
    if (chunk.count == 0) {
      if (has_scalars && turn > 0)
        finish_scalars<kRule>(tiles, side ^ 1, grads, tiles.item(turn - 1));
      return;
    }
  }
}

}  // namespace samebits::linattn
