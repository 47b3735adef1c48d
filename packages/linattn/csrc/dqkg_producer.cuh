// The producer warpgroup of dqkg.cu. It finds, loads and normalises each chunk while the consumers
// work on the one before. One of its warps prepares beta and the scalar gate, and stores their
// gradients.
#pragma once

#include "dqkg_common.cuh"

namespace samebits::linattn {

// The first value head of this CTA's next chunk and key head, from `number` on. A packed call's
// chunk numbers have gaps, which this skips.
__device__ __forceinline__ HeadChunk first_of_group(const Call& call, int number, int groups) {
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
    const Chunk chunk = get_sequence(call, Cache{}, owner).chunk(step);
    if (chunk.count <= 0) continue;
    const int key_head = number - chunk_number * sizes.key_heads;
    const int group_size = sizes.heads / sizes.key_heads;
    return {chunk,
            number,
            key_head,
            key_head * group_size,
            group_size - 1,
            true,
            int64_t{number} * group_size};
  }
  return {};
}

__device__ __forceinline__ HeadChunk next_item(const Call& call, HeadChunk item, int groups) {
  if (item.heads_left == 0) return first_of_group(call, item.group + gridDim.x, groups);
  ++item.head, --item.heads_left, ++item.number, item.first_in_group = false;
  return item;
}

__device__ __forceinline__ void load_operands(DqkgStorage& smem, const Sizes& sizes,
                                              const DqkgParams& grads, const HeadChunk& item,
                                              const Chunk& chunk) {
  const int key_dim = sizes.key_dim, value_dim = sizes.value_dim;
  const int64_t rows = item.number * value_dim, start = 2 * key_dim * rows;
  if (thread_index() % kWarpgroupThreads ==
      kWarpgroupThreads - 32) {  // the first warps have other work
    smem.state.issue_load(grads.saved.states + start, value_dim, key_dim, smem.loaded);
    smem.grad_state.issue_load(grads.grad_states + start, value_dim, key_dim, smem.loaded);
    smem.v_new.issue_load(grads.saved.v_new + 2 * kChunk * rows, value_dim, kChunk, smem.loaded);
  }
  __syncwarp();
  copy_rows(smem.grad_output, kHeadTiles, grads.grad_output, {}, chunk, item.head, 0, value_dim);
  copy_rows(smem.grad_residual, kHeadTiles, grads.grad_residual, {}, chunk, item.head, 0,
            value_dim);
}

// One warp calls this function and the next.
template <Rule kRule>
__device__ __forceinline__ void write_row_scalars(RowStorage& rows,
                                                  const RowScalars<kRule>& scalars,
                                                  const Call& call, const Chunk& chunk) {
  if constexpr (kRule == Rule::kGdn) {
    const float2 gates = scalars.gates(call, chunk);
    const ScalarGateDecays decays(gates, chunk.count);
    store_pair(rows.gates, gates);
    store_pair(rows.g_cumsum, decays.cumsum);
    store_pair(rows.from_start, decays.from_start(1));
    store_pair(rows.to_end, decays.to_end({1, 1}));
    if (lane() == 0) rows.decay = fast_exp2(decays.total);
  }
  store_pair(rows.beta, scalars.betas(call, chunk));
  store_pair(rows.beta_slopes, scalars.beta_slopes(call, chunk));
}

template <Rule kRule>
__device__ __forceinline__ void store_scalar_gradients(const RowStorage& rows,
                                                       const GatePartials& partials,
                                                       const TokenTensor& grad_g,
                                                       const TokenTensor& grad_b,
                                                       const Chunk& chunk, int head) {
  const auto add_partials = [](const WarpPartials& partials, float2 sum) {
#pragma unroll
    for (int w = 0; w < kConsumerWarps; ++w) {
      const float2 partial = load_pair(partials[w]);
      sum.x += partial.x, sum.y += partial.y;
    }
    return sum;
  };
  const auto store = [&](const TokenTensor& x, float first, float second) {
    char* row = new_row(x, chunk, head, 2 * lane());
    if (2 * lane() < chunk.count) store_one(row, 0, x.dtype, first);
    if (2 * lane() + 1 < chunk.count) store_one(row + x.token_bytes, 0, x.dtype, second);
  };
  const float2 grad_beta = add_partials(rows.grad_beta, {}), slopes = load_pair(rows.beta_slopes);
  store(grad_b, grad_beta.x * slopes.x, grad_beta.y * slopes.y);
  if constexpr (kRule == Rule::kGdn) {
    // A reverse cumulative sum: a gate counts for its own row and every later one.
    const float2 grad_cumsum =
        add_partials(partials.by_pairs, add_partials(partials.by_states, {}));
    float later = warp_pairwise_sum<kConsumerWarps>(partials.common[lane() % kConsumerWarps]);
    float span = grad_cumsum.x + grad_cumsum.y;
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2) {
      const float sibling = shfl_xor(span, mask);
      if (!(lane() & mask)) later += sibling;
      span += sibling;
    }
    const float2 gates = load_pair(rows.gates);
    later += grad_cumsum.y;
    store(grad_g, gates.x <= kGateFloor ? 0 : later + grad_cumsum.x,
          gates.y <= kGateFloor ? 0 : later);
  }
}

// Each iteration loads one chunk, while the consumers work on the one before.
template <typename T, Rule kRule>
__device__ __forceinline__ void produce(DqkgStorage& smem, const Call& call,
                                        const DqkgParams& grads, int groups) {
  const Sizes& sizes = call.sizes;
  const bool has_scalars = kRule != Rule::kGdn2 && warp_uniform(warp()) == 1;
  const auto store_scalars = [&](int stage, const HeadChunk& item) {
    store_scalar_gradients<kRule>(smem.rows[stage], smem.grad_gates[stage], grads.g, grads.b,
                                  item.chunk, item.head);
  };
  for (int iteration = 0;; ++iteration) {
    const int stage = iteration % 2;
    HeadChunk& item = smem.item(iteration);
    if (thread_index() % kWarpgroupThreads == 0) {
      item = iteration ? next_item(call, smem.item(iteration - 1), groups)
                       : first_of_group(call, blockIdx.x, groups);
    }
    if (has_scalars && iteration > 1) store_scalars(stage, smem.item(iteration - 2));
    warpgroup_sync();

    const Chunk chunk{item.chunk.batch, item.chunk.token, 0, warp_uniform(item.chunk.count)};
    RowScalars<kRule> scalars;
    if (has_scalars && chunk.count) scalars.load(call, {}, chunk, item.head);
    copy_rows(smem.q_tiles[stage], kHeadTiles, call.q, {}, chunk, item.key_head, 0, sizes.key_dim);
    copy_rows(smem.k_tiles[stage], kHeadTiles, call.k, {}, chunk, item.key_head, 0, sizes.key_dim);
    cp_async_commit();
    if (iteration > 0) smem.operands_free.wait(stage ^ 1);
    if (chunk.count) {
      load_operands(smem, sizes, grads, item, chunk);
      cp_async_commit();
      if (kRule != Rule::kGdn) prefetch_rows(call.g, chunk, item.head, sizes.key_dim);
      if (kRule == Rule::kGdn2) prefetch_rows(call.b, chunk, item.head, sizes.key_dim);
      if (has_scalars) write_row_scalars(smem.rows[stage], scalars, call, chunk);
      cp_async_wait<1>();
#pragma unroll 1
      for (int which = 0; which < 2 * call.normalize; ++which) {
        normalize_rows<T>(which ? smem.k_tiles[stage] : smem.q_tiles[stage], chunk);
      }
    }
    cp_async_wait<0>();
    fence_proxy_async();
    smem.sync_on_load(iteration);
    if (chunk.count == 0) {
      if (has_scalars && iteration > 0) store_scalars(stage ^ 1, smem.item(iteration - 1));
      return;
    }
  }
}

}  // namespace samebits::linattn
