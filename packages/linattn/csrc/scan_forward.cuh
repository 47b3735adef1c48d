// The forward step's arithmetic, which all its schedules share.
//
// The state is V x K and stays in registers. So each product is the transpose of its formula in
// stage.cuh, and its result is the next product's A operand.
#pragma once

#include "overflow.cuh"
#include "scan_consumer.cuh"

namespace samebits::linattn {

template <typename T, Rule kRule>
__device__ __forceinline__ Fragment residual(const KeyStage<kRule>& stage,
                                             const OperandTile& v_tile, const AccTile& k_state,
                                             int b) {
  const AccFragment value = upcast<T>(v_tile.frag[b]);
  if constexpr (kRule == Rule::kGdn) {
    return downcast<T>(fma(k_state.frag[b], broadcast_columns(stage.k_erase_scale, b), value));
  } else {
    return downcast<T>(value + k_state.frag[b]);
  }
}

// With a scalar gate, k_write's row factors go into v_new before it is rounded.
template <typename T, Rule kRule>
__device__ __forceinline__ Fragment v_new_for_state(const KeyStage<kRule>& stage,
                                                    const AccTile& v_new, int b) {
  if constexpr (kRule == Rule::kGdn) {
    return downcast<T>(v_new.frag[b] * broadcast_columns(stage.k_write_scale, b));
  } else {
    return downcast<T>(v_new.frag[b]);
  }
}

// Issues `v_new = inverse residual`, and returns the residual.
template <typename T, Rule kRule>
__device__ __forceinline__ OperandTile issue_v_new(AccTile& v_new, const KeyStage<kRule>& stage,
                                                   const OperandTile& v_tile,
                                                   const AccTile& k_state) {
  OperandTile residuals =
      make_operand([&](int b) { return residual<T>(stage, v_tile, k_state, b); });
  warpgroup_arrive(residuals);
  warpgroup_gemm<T, Major::K>(v_new, residuals, stage.inverse, kZeroInit);
  warpgroup_commit_batch();
  return residuals;
}

// Recomputes a v_new that overflowed, through the warp's part of v's tile.
template <typename T>
__device__ __forceinline__ Overflows drop_overflows(OperandTile& v_new,
                                                    const OperandTile& residuals, SmemTile& v_tile,
                                                    SmemTile& inverse) {
  v_tile.store_transposed(residuals);
  const Overflows overflows = v_new_before_overflow<T>(v_tile, inverse);
  v_new = v_tile.load_transposed();
  return overflows;
}

// Rounds the output into the warp's part of v's tile.
template <typename T>
__device__ __forceinline__ void write_output(const AccTile& output, Overflows overflows,
                                             SmemTile& v_tile) {
  // Later tokens add zeros of either sign. Adding +0 keeps that from changing a bit.
  v_tile.store_transposed(
      make_operand([&](int b) { return downcast<T>(output.frag[b] + AccFragment{}); }));
  if (overflows) mark_overflows<T>(v_tile, overflows);
}

// For a scan with no output, such as the backward's recomputation.
struct StateOnlyStep {
  static constexpr bool kBackward = false, kUsesQ = false;

  template <typename T, Rule kRule, int kValueTiles>
  static __device__ __forceinline__ void run(State& state, Stage<kRule, kValueTiles>& stage,
                                             const ChunkContext& context) {
    OperandTile state_operand[kHeadTiles];
    const AccTile k_state =
        multiply_and_decay_state<T>(state, state_operand, stage.k_erase_tiles(), stage, context);
    AccTile v_new;
    issue_v_new<T>(v_new, stage, stage.v_tiles[context.consumer].load_transposed(), k_state);
    warpgroup_wait<0>(v_new);

    OperandTile state_update =
        make_operand([&](int b) { return v_new_for_state<T>(stage, v_new, b); });
    warpgroup_arrive(state_update, state.tiles[0], state.tiles[1]);
    state.issue_accumulate<T>(state_update, stage.k_tiles);
    warpgroup_commit_batch();
    if (context.scan.saved.v_new) context.save_v_new(downcast<T>(v_new));
    warpgroup_wait<0>(state.tiles[0], state.tiles[1]);
  }
};

}  // namespace samebits::linattn
