// The scan's producer: fills a stage from one chunk of one head. Nothing here depends on the state,
// and row t of the result has the same bits whatever rows follow it.
#pragma once

#include "channel_gate_intra.cuh"
#include "channel_gates.cuh"
#include "gdn2_gates.cuh"
#include "scheduler.cuh"

namespace samebits::linattn {

// One warp computes the factors that each row has one of.
template <Rule kRule>
__device__ __forceinline__ void write_row_factors(KeyStage<kRule>& stage,
                                                  ProducerStorage<kRule>& scratch,
                                                  const RowScalars<kRule>& scalars,
                                                  const Call& call, const Chunk& chunk) {
  const float2 betas = scalars.betas(call, chunk);
  store_pair(scratch.beta, betas);
  if constexpr (kRule == Rule::kGdn) {
    const ScalarGateDecays decays(scalars.gates(call, chunk), chunk.count);
    store_pair(scratch.g_cumsum, decays.cumsum);
    store_pair(stage.q_scale, decays.from_start(call.scale));
    store_pair(stage.k_erase_scale, decays.from_start(-1));
    store_pair(stage.k_write_scale, decays.to_end(betas));
    if (lane() == 0) stage.decay = fast_exp2(decays.total);
  }
}

// a_qk and a_kk for a scalar gate: a plain product, times each pair's decay.
template <typename T, bool kUsesQ>
__device__ __forceinline__ void scalar_gate_intra(KeyStage<Rule::kGdn>& stage,
                                                  CommonProducerStorage& scratch, float scale) {
  const auto issue_gemm = [&](AccTile& dots, const SmemTile* later) {
    warpgroup_arrive();
#pragma unroll
    for (int p = 0; p < kHeadTiles; ++p)
      warpgroup_gemm<T, Major::K, Major::K>(dots, later[p], stage.k_tiles[p], p > 0);
    warpgroup_commit_batch();
  };
  // For lack of registers: one product at a time, and the last factors after the first product.
  const int warp_id = warp_uniform(warp());
  AccTile a_kk, factors;
  const auto compute_factors = [&](int b) {
    factors.frag[b] = pair_decays(scratch.g_cumsum, b) * broadcast_columns(scratch.beta, b);
  };
  issue_gemm(a_kk, stage.k_tiles);
#pragma unroll
  for (int b = 0; b < 3; ++b) compute_factors(b);
  warpgroup_wait<0>(a_kk);
  // With a plain product, the compiler would negate the result in an instruction of its own.
  const auto a_kk_block = [&](int b) {
    return make_acc([&](int i) { return __fmul_rn(-a_kk.frag[b].x[i], factors.frag[b].x[i]); });
  };
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    if (b == 3) compute_factors(b);
    // Two tests, which become predicates. One around `store_a_kk` would become branches.
    if (b < 3 && b < warp_id) scratch.a_kk.store(warp_id, b, downcast<__half>(a_kk_block(b)));
    if (b == warp_id) store_a_kk(scratch, b, b, a_kk_block(b));
  }
  if (!kUsesQ) return;
  AccTile a_qk;
  issue_gemm(a_qk, stage.q_tiles);
  warpgroup_wait<0>(a_qk);
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    if (b > 0 && b > warp_id) {
      stage.a_qk.store(warp_id, b, Fragment{});
      continue;
    }
    AccFragment block = a_qk.frag[b] * factors.frag[b] * scale;
    if (b == 3 || b == warp_id) block = lower_triangle(block, 0);
    stage.a_qk.store(warp_id, b, downcast<T>(block));
  }
}

// `input` is v, or grad_output in the backward scan. The gates are loaded before `acquire_stage()`,
// which waits until the consumers have released the stage. A KeyStage gets no `input`.
template <typename T, Rule kRule, typename Step, typename AnyStage, typename Claim>
__device__ __forceinline__ void produce_stage(AnyStage& stage, ProducerStorage<kRule>& scratch,
                                              const Call& call, const Cache& cache,
                                              const TokenTensor& input, const WorkTile& work,
                                              int step, int value_tiles, Claim acquire_stage) {
  const Sizes& sizes = call.sizes;
  Chunk chunk = work.sequence.chunk(step);
  chunk.cached = Step::kBackward ? 0 : warp_uniform(chunk.cached);
  const int head = work.head, key_head = work.key_head, value_start = work.value_start;
  const bool has_scalars = kRule != Rule::kGdn2 && warp_uniform(warp()) == 0;
  RowScalars<kRule> scalars;
  if (has_scalars) scalars.load(call, cache, chunk, head);
  GateParameters parameters;
  if constexpr (kRule != Rule::kGdn) {
    parameters.load(call, head);
    copy_gates(scratch, call, cache, chunk, head);
  }
  cp_async_commit();

  acquire_stage();
  if constexpr (kRule == Rule::kGdn2)
    copy_erase_gates(stage.k_erase_tiles(), call, cache, chunk, head);
  copy_rows(stage.k_tiles, kHeadTiles, call.k, cache.k, chunk, key_head, 0, sizes.key_dim);
  if (Step::kUsesQ)
    copy_rows(stage.q_tiles, kHeadTiles, call.q, TokenTensor{}, chunk, key_head, 0, sizes.key_dim);
  cp_async_commit();
  if constexpr (!std::is_same_v<AnyStage, KeyStage<kRule>>)
    copy_rows(stage.v_tiles, value_tiles, input, cache.v, chunk, head, value_start,
              sizes.value_dim);
  cp_async_commit();
  if (has_scalars) write_row_factors(stage, scratch, scalars, call, chunk);
  constexpr bool kGatesValues = kRule == Rule::kGdn2 && !Step::kBackward;
  const int value_end = min(value_start + value_tiles * kTileWidth, sizes.value_dim);
  WriteGates w;
  if (kGatesValues) w.load(call.w, chunk, head, value_start, value_end);
  if constexpr (kRule != Rule::kGdn) {
    cp_async_wait<2>();
    convert_gates(scratch, parameters, call, chunk, head);
  }

  cp_async_wait<kGatesValues ? 0 : 1>();
  if constexpr (kRule == Rule::kGdn2) convert_erase_gates(stage.k_erase_tiles(), call, chunk, head);
  if (call.normalize) {
    normalize_rows<T>(stage.k_tiles, chunk);
    if (Step::kUsesQ) normalize_rows<T>(stage.q_tiles, chunk);
  }
  fence_proxy_async();
  warpgroup_sync();

  if constexpr (kRule == Rule::kGdn) {
    scalar_gate_intra<T, Step::kUsesQ>(stage, scratch, call.scale);
  } else {
    if constexpr (kGatesValues) w.apply<T>(stage.v_tiles, call.w.dtype, chunk, value_tiles);
    channel_gate_intra<T, kRule, Step::kUsesQ>(stage, scratch, call.scale, sizes.key_dim);
  }
  invert<T>(stage.inverse, scratch);
  cp_async_wait<0>();
  fence_proxy_async();
}

}  // namespace samebits::linattn
