// The consumers of fused_backward.cu. A step has two halves. In the first, each consumer has 64
// value channels, and does the arithmetic of scan_backward.cu. In the second, each has 64 key
// channels, and does that of dqkg.cu.
#pragma once

#include "dqkg_scalar_gate.cuh"
#include "fused_backward_storage.cuh"
#include "samebits/sm90/handoff.cuh"
#include "scan_forward.cuh"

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

// What a consumer tells the other that it has finished. Each takes two named barriers.
enum class Event {
  kVNew = 6,          // stored v_new and the rounded grad_state, and read a_qk
  kGradResidual = 8,  // stored that, and read the inverse
  kStateTerms = 10,   // stored its grad_a, and read every single buffer
};

// Consumer 1 starts each step a little after consumer 0, so that one's products overlap the other's
// arithmetic. So consumer 0 waits for each Event as late as it can.
__device__ __forceinline__ Handoff head_start() { return {12}; }

// A warpgroup calls this.
__device__ __forceinline__ void load_step_operands(FusedStorage& smem, int done,
                                                   const FusedDescriptors& descriptors) {
  if (warp_uniform(warp()) == 0 && elect_one()) {
    const FusedWork& work = smem.work;
    const int token = work.chunk(done).token;
    const int4 v = work.v, grad_output = work.grad_output;
    const char* state = work.state(done);
    Mbarrier& barrier = smem.operands_loaded;
    barrier.arrive_and_expect_tx(kStateBytes + 2 * kRowsBytes);
    tma_load_bulk(&smem.state, state, kStateBytes, barrier);
    tma_load_tiles(smem.v, descriptors.inputs.input, v, token, barrier);
    tma_load_tiles(smem.grad_output, descriptors.grad_output, grad_output, token, barrier);
  }
  __syncwarp();
}

// As `SmemTile::load_transposed`, but the registers arrive in the order that wgmma needs.
__device__ __forceinline__ Fragment load_operand_transposed(SmemTile& tile, int b) {
  const int id = lane();
  return ldmatrix<true>(&tile.at(id / 16 * 8 + id % 8, 2 * warp() + id / 8 % 2) + b * 16 * 8);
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

// Where a part of a step finds its operands. Each part makes its own.
struct StepView {
  FusedStorage& smem;
  KeyStage<Rule::kGdn>& stage;
  int index, consumer;

  __device__ __forceinline__ StepView(int done, int consumer)
      : smem(opaque_storage()), stage(smem.stages[done & 1]), index(done & 1), consumer(consumer) {}

  __device__ __forceinline__ void signal(Event event) const {
    Handoff{static_cast<int>(event) + consumer}.signal();
  }

  __device__ __forceinline__ void wait(Event event) const {
    Handoff{static_cast<int>(event) + 1 - consumer}.wait();
  }

  __device__ __forceinline__ ConsumerView key_channels() const {
    return {smem.chunks[index], smem.rows[index], stage.q_tiles[consumer], stage.k_tiles[consumer],
            stage.a_qk,         stage.inverse,    smem.grad_a_qk_diagonal};
  }
};

// Stores the rounded grad_state and v_new, and decays grad_state. Then it issues two batches: one
// for `grad_residual`, and one that adds q's term to grad_state.
template <typename T>
__device__ __forceinline__ void issue_grad_residual(const StepView& view, State& grad_state,
                                                    AccTile& grad_residual) {
  FusedStorage& smem = view.smem;
  KeyStage<Rule::kGdn>& stage = view.stage;
  const int consumer = view.consumer;
  SmemTile &v = smem.v[consumer], &grad_output = smem.grad_output[consumer];
  AccTile &left = grad_state.tiles[0], &right = grad_state.tiles[1];

  AccTile k_state, grad_v_new;
  grad_state.settle();
  if (consumer == 1) head_start().wait();
  warpgroup_arrive();
#pragma unroll
  for (int p = 0; p < kHeadTiles; ++p) {
    warpgroup_gemm<T, Major::K, Major::K>(k_state, StateTile{smem.state.tile(consumer, p)},
                                          stage.k_tiles[p], p > 0);
  }
  warpgroup_commit_batch();
  OperandTile rounded[kHeadTiles] = {downcast<T>(left), downcast<T>(right)};
  warpgroup_arrive(rounded[0], rounded[1]);
  issue_state_gemm<T>(grad_v_new, rounded, stage.k_tiles);
  const OperandTile values = v.load_transposed();
#pragma unroll
  for (int b = 0; b < 4 * kHeadTiles; ++b)
    smem.grad_state[consumer][b / 4].store(warp(), b % 4, rounded[b / 4].frag[b % 4]);
  grad_state.decay(stage);

  warpgroup_wait<0>(k_state, grad_v_new);
  AccTile v_new;
  issue_v_new<T>(v_new, stage, values, k_state);
  if (consumer == 0) head_start().signal();

  scale_columns(grad_v_new, stage.k_write_scale);
  warpgroup_arrive(grad_v_new);
  warpgroup_gemm<T, Major::MN, Major::MN>(grad_v_new, grad_output, stage.a_qk, kAccumulate);
  warpgroup_commit_batch();
  warpgroup_wait<1>(v_new);
  v.store_transposed(downcast<T>(v_new));

  OperandTile high, low;
  scale_grad_output<T>(high, low, grad_output, stage);
  fence_proxy_async();
  warpgroup_wait<0>(grad_v_new);
  view.signal(Event::kVNew);
  OperandTile rounded_grad_v_new = downcast<T>(grad_v_new);
  warpgroup_arrive(rounded_grad_v_new, high, low, left, right);
  warpgroup_gemm<T, Major::MN>(grad_residual, rounded_grad_v_new, stage.inverse, kZeroInit);
  warpgroup_commit_batch();
  grad_state.issue_accumulate<T>(high, stage.q_tiles);
  grad_state.issue_accumulate<T>(low, stage.q_tiles);
  warpgroup_commit_batch();
}

// Adds k's term to grad_state, and stores grad_residual over the rounded grad_state. So it first
// takes what the second half needs of that: it sets `grad_k_write`, and returns `state_dots`.
template <typename T>
__device__ __forceinline__ float2 finish_grad_state(const StepView& view, State& grad_state,
                                                    AccTile& grad_residual, AccTile& grad_k_write) {
  FusedStorage& smem = view.smem;
  const int consumer = view.consumer;
  AccTile &left = grad_state.tiles[0], &right = grad_state.tiles[1];
  warpgroup_wait<1>(grad_residual);
  OperandTile result = downcast<T>(grad_residual);
  scale_columns(grad_residual, view.stage.k_erase_scale);
  OperandTile scaled = downcast<T>(grad_residual);
  warpgroup_arrive(scaled, result);
  grad_state.issue_accumulate<T>(scaled, view.stage.k_tiles);
  warpgroup_commit_batch();
  if (const int count = warp_uniform(smem.chunks[view.index].count); count < kChunk)
    clear_absent_columns(result, count);

  view.wait(Event::kVNew);
  warpgroup_wait<1>();  // frees the registers of q's term
  OperandTile rounded[kHeadTiles];
#pragma unroll
  for (int p = 0; p < kHeadTiles; ++p) {
    rounded[p] = make_operand(
        [&](int b) { return load_operand_transposed(smem.grad_state[p][consumer], b); });
  }
  __syncwarp();  // a warp overwrites the columns that it has just read
  smem.grad_residual()[consumer].store_transposed(result);
  fence_proxy_async();
  view.signal(Event::kGradResidual);
  warpgroup_arrive(rounded[0], rounded[1]);
  issue_state_gemm<T>(grad_k_write, rounded, smem.v);
  float2 dots =
      state_dots<T>(smem.state, consumer, [&](int b) { return rounded[b / 4].frag[b % 4]; });
  warpgroup_wait<0>(grad_k_write, left, right, dots.x, dots.y);
  return dots;
}

// Returns grad_a_qk in consumer 0, and grad_a_kk in consumer 1.
template <typename T>
__device__ __forceinline__ OperandTile grad_a_of(const StepView& view, float scale) {
  auto& [smem, stage, index, consumer] = view;
  const SmemTile* upstream = consumer ? smem.grad_residual() : smem.grad_output;
  const SmemTile* later_rows = consumer ? stage.k_tiles : stage.q_tiles;
  AccTile grad_a, a_undecayed;
  if (consumer == 1) view.wait(Event::kGradResidual);
  warpgroup_arrive();
#pragma unroll
  for (int p = 0; p < kHeadTiles; ++p) {
    warpgroup_gemm<T, Major::K, Major::K>(grad_a, upstream[p], smem.v[p], p > 0);
    warpgroup_gemm<T, Major::K, Major::K>(a_undecayed, later_rows[p], stage.k_tiles[p], p > 0);
  }
  warpgroup_commit_batch();
  warpgroup_wait<0>(grad_a, a_undecayed);
  return intra_gradients<T, Rule::kGdn>(view.key_channels(), smem.grad_gates[index], consumer,
                                        grad_a, a_undecayed, scale);
}

// Sets the terms that q and k_erase get through the state. It also stores `grad_a`, and
// writes out the gradient of v.
template <typename T>
__device__ __forceinline__ void state_terms(const StepView& view, GradTiles& grad,
                                            const OperandTile& grad_a,
                                            const TmaDescriptor& descriptor) {
  FusedStorage& smem = view.smem;
  const int consumer = view.consumer;
  if (consumer == 0) view.wait(Event::kGradResidual);
  store_tile(smem.grad_residual()[consumer], descriptor, smem.work.grad_v, smem.chunks[view.index],
             smem.work.head, consumer);
  store_intra_gradients(view.key_channels(), consumer, grad_a);
  warpgroup_arrive();
#pragma unroll
  for (int p = 0; p < kHeadTiles; ++p) {
    const StateTile state{smem.state.tile(p, consumer)};
    warpgroup_gemm<T, Major::MN, Major::K>(grad.query, state, smem.grad_output[p], p > 0);
    warpgroup_gemm<T, Major::MN, Major::K>(grad.k_erase, state, smem.grad_residual()[p], p > 0);
  }
  warpgroup_commit_batch();
  fence_proxy_async();
  tma_store_wait<0>();
  warpgroup_wait<0>(grad.query, grad.k_erase);
  view.signal(Event::kStateTerms);
}

template <typename T>
__device__ __forceinline__ void fused_step(int done, int consumer, State& grad_state, float scale,
                                           const FusedDescriptors& descriptors) {
  AccTile grad_residual;
  GradTiles grad;
  issue_grad_residual<T>({done, consumer}, grad_state, grad_residual);
  const float2 dots =
      finish_grad_state<T>({done, consumer}, grad_state, grad_residual, grad.k_write);
  const OperandTile grad_a = grad_a_of<T>({done, consumer}, scale);
  state_terms<T>({done, consumer}, grad, grad_a, descriptors.grad_v);

  const StepView view{done, consumer};
  if (consumer == 1) {
    view.wait(Event::kStateTerms);
    if (warp_uniform(done + 1 < view.smem.work.chunks))
      load_step_operands(view.smem, done + 1, descriptors);
  }
  scalar_gate_gradients<T>(view.key_channels(), view.smem.grad_gates[view.index], grad, dots, scale,
                           [&] {
                             if (consumer == 0) view.wait(Event::kStateTerms);
                           });
  fence_proxy_async();
}

template <typename T>
__device__ __forceinline__ void consume_fused(FusedStorage& smem, const Call& call,
                                              const FusedBackwardParams& grads,
                                              const FusedDescriptors& descriptors) {
  const FusedWork& work = smem.work;
  const Sizes& sizes = call.sizes;
  // Not from `warpgroup_index`, whose value would then hold a register through the loop.
  const auto value_start = [] { return thread_index() & kWarpgroupThreads ? kTileWidth : 0; };
  if (warp_uniform(value_start() && work.chunks)) load_step_operands(smem, 0, descriptors);
  State grad_state;
  grad_state.fill(work.sequence.fill_value());
  if (grads.grad_final_state && work.sequence.slot >= 0) {
    float* own = grads.grad_final_state + work.sequence.slot * grads.grad_final_stride;
    grad_state.load(sizes, state_at(own, sizes, 0, work.head), value_start());
  }
  for (int done = 0; warp_uniform(done < work.chunks); ++done) {
    smem.stage_full[done % 2].wait(done / 2 % 2);
    smem.operands_loaded.wait(done % 2);
    fused_step<T>(done, warpgroup_index(), grad_state, call.scale, descriptors);
    smem.stage_done[done % 2].arrive();
  }
  if (grads.initial_state) {
    grad_state.store(sizes,
                     state_at(grads.initial_state, sizes, blockIdx.x / sizes.heads, work.head),
                     value_start());
  }
}

}  // namespace samebits::linattn
