// A producer's job: fills a stage from one chunk of one head. Nothing here depends on the state,
// and row t of the result has the same bits whatever rows follow it.
#pragma once

#include "channel_gates.cuh"
#include "channel_pairs.cuh"
#include "gdn2_gates.cuh"
#include "jobs.cuh"

namespace samebits::linattn {

// One warp writes what the stage has for each row.
template <Rule kRule>
__device__ __forceinline__ void row_factors(Stage<kRule>& stage, Workspace<kRule>& work,
                                            const RowScalars<kRule>& scalars, const Call& call,
                                            const Chunk& chunk) {
  const float2 betas = scalars.betas(call, chunk);
  store_pair(work.beta, betas);
  if constexpr (kRule == Rule::kGdn) {
    const HeadDecays decays(scalars.gates(call, chunk), chunk.count);
    store_pair(work.exponents, decays.exponent);
    store_pair(stage.query_factors, decays.through(call.scale));
    store_pair(stage.eraser_factors, decays.through(-1));
    store_pair(stage.key_factors, decays.after(betas));
    if (lane() == 0) stage.decay = fast_exp2(decays.total);
  }
}

template <typename T, bool kReads>
__device__ __forceinline__ void head_pairs(Stage<Rule::kGdn>& stage, CommonWorkspace& work,
                                           float scale) {
  const auto start = [&](Matrix& dots, const Panel* later) {
    begin_products();
#pragma unroll
    for (int p = 0; p < kPanels; ++p)
      start_product<T, kAsIs, kAsIs>(dots, later[p], stage.keys[p], p > 0);
    commit_products();
  };
  // One product at a time: registers don't hold more.
  const int own = uniform(warp());
  Matrix erases, factors;
  start(erases, stage.keys);
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    factors.block[b] = pair_decays(work.exponents, b) * by_column(work.beta, b);
  }
  wait_for_products(erases, factors);
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    if (b <= own) keep_erases(work, own, b, -erases.block[b] * factors.block[b]);
  }
  if (!kReads) return;
  Matrix reads;
  start(reads, stage.queries);
  wait_for_products(reads);
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    if (b <= own) keep_reads<T>(stage, own, b, reads.block[b] * factors.block[b] * scale);
  }
}

// `input` is v, or backward the gradient of the output. `claim()` waits until the stage is free.
template <typename T, Rule kRule, typename Step, typename Claim>
__device__ __forceinline__ void prepare(Stage<kRule>& stage, Workspace<kRule>& work,
                                        const Call& call, const Cache& cache, const Tokens& input,
                                        const Job& job, int step, int panels, Claim claim) {
  const Sizes& sizes = call.sizes;
  Chunk chunk = job.sequence.chunk(step);
  chunk.held = Step::kBackward ? 0 : uniform(chunk.held);
  const int head = job.head, key_head = job.key_head, left = job.left;
  const bool has_scalars = kRule != Rule::kGdn2 && uniform(warp()) == 0;
  RowScalars<kRule> scalars;
  if (has_scalars) scalars.load(call, cache, chunk, head);
  GateParameters parameters;
  if constexpr (kRule != Rule::kGdn) {
    parameters.load(call, head);
    copy_gates(work, call, cache, chunk, head);
  }
  commit_copies();

  claim();
  if constexpr (kRule == Rule::kGdn2) copy_erase_gates(stage.erasers(), call, cache, chunk, head);
  copy_rows(stage.keys, kPanels, call.k, cache.k, chunk, key_head, 0, sizes.key_dim);
  if (Step::kReads)
    copy_rows(stage.queries, kPanels, call.q, Tokens{}, chunk, key_head, 0, sizes.key_dim);
  commit_copies();
  copy_rows(stage.values, panels, input, cache.v, chunk, head, left, sizes.value_dim);
  commit_copies();
  if (has_scalars) row_factors(stage, work, scalars, call, chunk);
  constexpr bool kGatesValues = kRule == Rule::kGdn2 && !Step::kBackward;
  const int right = min(left + panels * kPanelWidth, sizes.value_dim);
  WriteGates w;
  if (kGatesValues) w.load(call.w, chunk, head, left, right);
  if constexpr (kRule != Rule::kGdn) {
    wait_for_copies<2>();
    convert_gates(work, parameters, call, chunk, head);
  }

  wait_for_copies<kGatesValues ? 0 : 1>();
  if constexpr (kRule == Rule::kGdn2) convert_erase_gates(stage.erasers(), call, chunk, head);
  if (call.normalize) {
    normalize_rows<T>(stage.keys, chunk);
    if (Step::kReads) normalize_rows<T>(stage.queries, chunk);
  }
  publish_to_tensor_cores();
  sync_warpgroup();

  if constexpr (kRule == Rule::kGdn) {
    head_pairs<T, Step::kReads>(stage, work, call.scale);
  } else {
    if (kGatesValues) w.apply<T>(stage.values, call.w.dtype, chunk, panels);
    channel_pairs<T, kRule, Step::kReads>(stage, work, call.scale, sizes.key_dim);
  }
  invert<T>(stage, work);
  wait_for_copies<0>();
  publish_to_tensor_cores();
}

}  // namespace samebits::linattn
