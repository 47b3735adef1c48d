// The consumers of fused_backward.cu. A step has two halves. In the first, each consumer has 64
// value channels, and does the arithmetic of scan_backward.cu. In the second, each has 64 key
// channels, and does that of dqkg.cu.
#pragma once

#include "dqkg_scalar_gate.cuh"
#include "fused_backward_storage.cuh"
#include "state.cuh"

namespace samebits::linattn {

// In a cluster, an address's high bits name the CTA, and would add to a descriptor's leading byte
// offset. wgmma ignores that field for an SmemTile, but not for core matrices.
struct StateTile {
  CoreMatrixTile<kMaxHeadDim>::Subtile tile;

  template <Major kMajor>
  __device__ __forceinline__ uint64_t descriptor(int step) const {
    constexpr uint32_t kStrip = CoreMatrixTile<kMaxHeadDim>::kStripBytes;
    constexpr uint32_t kLeading = kMajor == Major::MN ? kStrip : kCoreMatrixBytes;
    constexpr uint32_t kStride = kMajor == Major::MN ? kCoreMatrixBytes : kStrip;
    const uint32_t first = (smem_address(tile.start) & 0x3ffffu) / 16 + 2 * step * (kLeading / 16);
    return make_smem_desc(first, kLeading, kStride, Swizzle::kNone);
  }
};

// For the tensors in a FusedWork.
__device__ __forceinline__ Chunk within_head(const Chunk& chunk) {
  return {0, chunk.token, 0, chunk.count};
}

// Issues the loads of the state, and of this consumer's channels of v and grad_output.
__device__ __forceinline__ void load_step_operands(FusedStorage& smem, int done, int consumer) {
  const FusedWork& work = smem.work;
  if (thread_index() == 0) {
    smem.state_loaded.arrive_and_expect_tx(kStateBytes);
    tma_load_bulk(&smem.state, work.state(done), kStateBytes, smem.state_loaded);
  }
  __syncwarp();
  const Chunk chunk = within_head(work.chunk(done));
  const TokenTensor v = work.v, grad_output = work.grad_output;
  const int first = consumer * kTileWidth;
  copy_rows(smem.v() + consumer, 1, v, {}, chunk, 0, first, kMaxHeadDim);
  copy_rows(smem.grad_output() + consumer, 1, grad_output, {}, chunk, 0, first,
            kMaxHeadDim);
  cp_async_commit();
}

// Zeroes the tokens that a short chunk lacks, which an overflow makes NaN.
__device__ __forceinline__ void clear_absent_columns(OperandTile& operand, int count) {
  const int left = count - frag_column(0);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int column = i / 2 * 8;
    operand.frag[i / 4].x[i % 4] &= column + 1 < left ? ~0u : column < left ? 0xffffu : 0;
  }
}

// Where a part of a step finds its operands. Each part makes its own, from an address that the
// compiler can't recognise. Otherwise it would keep the step's descriptors for reuse, and spill.
struct StepView {
  FusedStorage& smem;
  Stage<Rule::kGdn>& stage;
  int index, consumer;

  __device__ __forceinline__ StepView(int done, int consumer)
      : smem(*static_cast<FusedStorage*>(__cvta_shared_to_generic(
            static_cast<uint32_t>(warp_uniform(smem_address(&shared_storage<FusedStorage>())))))),
        stage(smem.stages[done & 1]),
        index(done & 1),
        consumer(consumer) {}

  __device__ __forceinline__ ConsumerView key_channels() const {
    return {smem.chunks[index], smem.rows[index], stage.q_tiles[consumer], stage.k_tiles[consumer],
            stage.a_qk, stage.inverse, smem.grad_a_qk_diagonal};
  }
};

// Stores the rounded grad_state and v_new, and decays grad_state. Then it issues two batches: one
// for `grad_residual`, and one that adds q's term to grad_state.
template <typename T>
__device__ __forceinline__ void issue_grad_residual(const StepView& view, State& grad_state,
                                                    AccTile& grad_residual) {
  FusedStorage& smem = view.smem;
  Stage<Rule::kGdn>& stage = view.stage;
  const int consumer = view.consumer;
  SmemTile &v = smem.v()[consumer], &grad_output = smem.grad_output()[consumer];
  AccTile &left = grad_state.tiles[0], &right = grad_state.tiles[1];

  AccTile k_state, grad_v_new;
  warpgroup_wait<0>(left, right);  // nothing is in flight, but ptxas can't tell
  warpgroup_arrive();
#pragma unroll
  for (int p = 0; p < kHeadTiles; ++p) {
    warpgroup_gemm<T, Major::K, Major::K>(k_state, StateTile{smem.state.tile(consumer, p)},
                                          stage.k_tiles[p], p > 0);
  }
  warpgroup_commit_batch();
  OperandTile rounded[kHeadTiles] = {downcast<T>(left), downcast<T>(right)};
  warpgroup_arrive(rounded[0], rounded[1]);
#pragma unroll
  for (int p = 0; p < kHeadTiles; ++p)
    warpgroup_gemm<T, Major::K>(grad_v_new, rounded[p], stage.k_tiles[p], p > 0);
  warpgroup_commit_batch();
  cp_async_wait<0>();
  fence_proxy_async();
#pragma unroll
  for (int b = 0; b < 4 * kHeadTiles; ++b)
    smem.grad_state[consumer][b / 4].store(warp(), b % 4, rounded[b / 4].frag[b % 4]);
  grad_state.decay(stage);
  warpgroup_sync();
  TICK(2);

  // v_new, with the forward scan's arithmetic.
  warpgroup_wait<0>(k_state, grad_v_new);
  OperandTile residual = make_operand([&](int b) {
    return downcast<T>(fma(k_state.frag[b], broadcast_columns(stage.k_erase_scale, b),
                           upcast<T>(v.load_transposed(b, warp()))));
  });
  AccTile v_new;
  warpgroup_arrive(residual);
  warpgroup_gemm<T, Major::K>(v_new, residual, stage.inverse, kZeroInit);
  warpgroup_commit_batch();

  scale_columns(grad_v_new, stage.k_write_scale);
  warpgroup_arrive(grad_v_new);
  warpgroup_gemm<T, Major::MN, Major::MN>(grad_v_new, grad_output, stage.a_qk, kAccumulate);
  warpgroup_commit_batch();
  warpgroup_wait<1>(v_new);
  v.store_transposed(downcast<T>(v_new));
  fence_proxy_async();
  TICK(3);

  OperandTile high, low;
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    const AccFragment exact =
        upcast<T>(grad_output.load_transposed(b, warp())) * broadcast_columns(stage.q_scale, b);
    high.frag[b] = downcast<T>(exact);
    low.frag[b] = downcast<T>(exact + -upcast<T>(high.frag[b]));
  }
  warpgroup_wait<0>(grad_v_new);
  OperandTile rounded_grad_v_new = downcast<T>(grad_v_new);
  warpgroup_arrive(rounded_grad_v_new, high, low, left, right);
  warpgroup_gemm<T, Major::MN>(grad_residual, rounded_grad_v_new, stage.inverse, kZeroInit);
  warpgroup_commit_batch();
  grad_state.issue_accumulate<T>(high, stage.q_tiles);
  grad_state.issue_accumulate<T>(low, stage.q_tiles);
  warpgroup_commit_batch();
  TICK(4);
}

// Adds k's term to grad_state, and stores grad_residual over the rounded grad_state. So it first
// takes what the second half needs of that: it sets `grad_k_write`, and returns `state_dots`.
template <typename T>
__device__ __forceinline__ float2 finish_grad_state(const StepView& view, State& grad_state,
                                                    AccTile& grad_residual, AccTile& grad_k_write) {
  FusedStorage& smem = view.smem;
  const int consumer = view.consumer;
  AccTile &left = grad_state.tiles[0], &right = grad_state.tiles[1];
  const auto rounded = [&](int p) -> SmemTile& { return smem.grad_state[p][consumer]; };
  consumers_sync();
  TICK(5);
  const float2 dots = state_dots<T>(smem.state, consumer, rounded);
  warpgroup_wait<0>(grad_residual, left, right);
  TICK(6);
  warpgroup_arrive();
#pragma unroll
  for (int p = 0; p < kHeadTiles; ++p)
    warpgroup_gemm<T, Major::MN, Major::K>(grad_k_write, rounded(p), smem.v()[p], p > 0);
  warpgroup_commit_batch();
  OperandTile result = downcast<T>(grad_residual);
  scale_columns(grad_residual, view.stage.k_erase_scale);
  OperandTile scaled = downcast<T>(grad_residual);
  warpgroup_arrive(scaled, result, left, right);
  grad_state.issue_accumulate<T>(scaled, view.stage.k_tiles);
  warpgroup_commit_batch();
  if (const int count = warp_uniform(smem.chunks[view.index].count); count < kChunk)
    clear_absent_columns(result, count);
  warpgroup_wait<1>(grad_k_write);
  warpgroup_sync();
  smem.grad_residual()[consumer].store_transposed(result);
  fence_proxy_async();
  warpgroup_wait<0>(left, right);
  TICK(7);
  return dots;
}

// Stores grad_a_qk and grad_a_kk, and writes out the gradient of v.
template <typename T>
__device__ __forceinline__ void intra_gradients(const StepView& view, float scale) {
  auto& [smem, stage, index, consumer] = view;
  const SmemTile* upstream = consumer ? smem.grad_residual() : smem.grad_output();
  const SmemTile* later_rows = consumer ? stage.k_tiles : stage.q_tiles;
  AccTile grad_a, a_undecayed;
  consumers_sync();
  TICK(8);
  warpgroup_arrive();
#pragma unroll
  for (int p = 0; p < kHeadTiles; ++p) {
    warpgroup_gemm<T, Major::K, Major::K>(grad_a, upstream[p], smem.v()[p], p > 0);
    warpgroup_gemm<T, Major::K, Major::K>(a_undecayed, later_rows[p], stage.k_tiles[p], p > 0);
  }
  warpgroup_commit_batch();
  store_rows(smem.grad_residual()[consumer], TokenTensor{smem.work.grad_v}, within_head(smem.chunks[index]), 0, consumer * kTileWidth, kMaxHeadDim);
  warpgroup_wait<0>(grad_a, a_undecayed);
  TICK(9);
  store_intra_gradients<T, Rule::kGdn>(view.key_channels(), smem.grad_gates[index], consumer,
                                       grad_a, a_undecayed, scale);
  TICK(10);
}

// The terms that q and k_erase get through the state.
template <typename T>
__device__ __forceinline__ void state_gradients(const StepView& view, GradTiles& grad) {
  FusedStorage& smem = view.smem;
  warpgroup_arrive();
#pragma unroll
  for (int p = 0; p < kHeadTiles; ++p) {
    const StateTile state{smem.state.tile(p, view.consumer)};
    warpgroup_gemm<T, Major::MN, Major::K>(grad.query, state, smem.grad_output()[p], p > 0);
    warpgroup_gemm<T, Major::MN, Major::K>(grad.k_erase, state, smem.grad_residual()[p], p > 0);
  }
  warpgroup_commit_batch();
  fence_proxy_async();
  warpgroup_wait<0>(grad.query, grad.k_erase);
  TICK(11);
}

template <typename T>
__device__ __forceinline__ void fused_step(int done, State& grad_state, float scale) {
  const int consumer = warpgroup_index();
  AccTile grad_residual;
  GradTiles grad;
  issue_grad_residual<T>({done, consumer}, grad_state, grad_residual);
  const float2 dots = finish_grad_state<T>({done, consumer}, grad_state, grad_residual, grad.k_write);
  intra_gradients<T>({done, consumer}, scale);
  state_gradients<T>({done, consumer}, grad);

  const StepView view{done, consumer};
  consumers_sync();
  if (warp_uniform(done + 1 < view.smem.work.chunks))
    load_step_operands(view.smem, done + 1, consumer);
  TICK(12);
  scalar_gate_gradients<T>(view.key_channels(), view.smem.grad_gates[view.index], grad, dots, scale);
  TICK(13);
}

template <typename T>
__device__ __forceinline__ void consume_fused(FusedStorage& smem, const Call& call,
                                              const FusedBackwardParams& grads) {
  const FusedWork& work = smem.work;
  const Sizes& sizes = call.sizes;
  if (warp_uniform(work.chunks)) load_step_operands(smem, 0, warpgroup_index());
  State grad_state;
  grad_state.fill(work.sequence.fill_value());
  if (grads.grad_final_state && work.sequence.slot >= 0) {
    float* own = grads.grad_final_state + work.sequence.slot * grads.grad_final_stride;
    grad_state.load(sizes, state_at(own, sizes, 0, work.head), warpgroup_index() * kTileWidth);
  }
  for (int done = 0; warp_uniform(done < work.chunks); ++done) {
    TICKS_ON;
    TICK(0);
    smem.stage_full[done % 2].wait(done / 2 % 2);
    TICK(14);
    smem.state_loaded.wait(done % 2);
    TICK(1);
    fused_step<T>(done, grad_state, call.scale);
    smem.stage_done[done % 2].arrive();
  }
  if (grads.initial_state) {
    grad_state.store(sizes, state_at(grads.initial_state, sizes, blockIdx.x / sizes.heads, work.head),
                     warpgroup_index() * kTileWidth);
  }
}

}  // namespace samebits::linattn
