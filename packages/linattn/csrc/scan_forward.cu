// The forward scan's steps; scan.cuh has the kernel. Training, prefill and decode all run it: a
// cached call recomputes its open chunk from the cached rows and the new ones.
//
// The state is V x K and stays in registers. So each product is the transpose of its formula in
// stage.cuh, and its result is the next product's A operand. There are three schedules of the same
// arithmetic: for the output and the next state, for the output only, and for the state only.
#include "overflow.cuh"
#include "scan.cuh"

namespace samebits::linattn {
namespace {

template <typename T, Rule kRule>
__device__ __forceinline__ Fragment residual(const Stage<kRule>& stage, const OperandTile& v_tile,
                                             const AccTile& k_state, int b) {
  const AccFragment value = upcast<T>(v_tile.frag[b]);
  if constexpr (kRule == Rule::kGdn) {
    return downcast<T>(fma(k_state.frag[b], broadcast_columns(stage.k_erase_scale, b), value));
  } else {
    return downcast<T>(value + k_state.frag[b]);
  }
}

// With a scalar gate, k_write's row factors go into v_new before it is rounded.
template <typename T, Rule kRule>
__device__ __forceinline__ Fragment v_new_for_state(const Stage<kRule>& stage, const AccTile& v_new,
                                                    int b) {
  if constexpr (kRule == Rule::kGdn) {
    return downcast<T>(v_new.frag[b] * broadcast_columns(stage.k_write_scale, b));
  } else {
    return downcast<T>(v_new.frag[b]);
  }
}

// Issues `v_new = inverse residual`, and returns the residual.
template <typename T, Rule kRule>
__device__ __forceinline__ OperandTile issue_v_new(AccTile& v_new, const Stage<kRule>& stage,
                                                   const OperandTile& v_tile,
                                                   const AccTile& k_state) {
  OperandTile residuals =
      make_operand([&](int b) { return residual<T>(stage, v_tile, k_state, b); });
  warpgroup_arrive(residuals);
  warpgroup_gemm<T, Major::K>(v_new, residuals, stage.inverse, kZeroInit);
  warpgroup_commit_batch();
  return residuals;
}

template <typename T>
__device__ __forceinline__ void finish_output(const AccTile& output, Overflows overflows,
                                              SmemTile& v_tile, const ChunkContext& context) {
  // Later tokens add zeros of either sign. Adding +0 keeps that from changing a bit.
  v_tile.store_transposed(
      make_operand([&](int b) { return downcast<T>(output.frag[b] + AccFragment{}); }));
  if (overflows) mark_overflows<T>(v_tile, overflows);
  context.store_output(v_tile);
}

struct ForwardStep {
  static constexpr bool kBackward = false, kUsesQ = true;

  // Registers hold only four accumulators, so the residual and then v_new go through v's tile.
  template <typename T, Rule kRule>
  static __device__ __forceinline__ void run(State& state, Stage<kRule>& stage,
                                             const ChunkContext& context) {
    SmemTile& v_tile = stage.v_tiles[context.consumer];
    OperandTile state_operand[kHeadTiles];
    const AccTile k_state =
        multiply_and_decay_state<T>(state, state_operand, stage.k_erase_tiles(), stage, context);
    OperandTile v;  // with channel gates, there are registers for one fragment at a time
    if (kRule == Rule::kGdn) v = v_tile.load_transposed();
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      if (kRule != Rule::kGdn) v.frag[b] = v_tile.load_transposed(b, warp());
      v_tile.store_transposed(b, warp(), residual<T>(stage, v, k_state, b));
    }

    AccTile output = k_state;  // only so that ptxas gives it the same registers
    warpgroup_arrive();
    issue_state_gemm<T>(output, state_operand, stage.q_tiles);
    fence_proxy_async();
    warpgroup_sync();
    warpgroup_wait<0>(output);

    AccTile v_new;
    warpgroup_arrive(output);
    warpgroup_gemm<T, Major::MN, Major::K>(v_new, v_tile, stage.inverse, kZeroInit);
    warpgroup_commit_batch();
    if constexpr (kRule == Rule::kGdn) scale_columns(output, stage.q_scale);
    warpgroup_wait<0>(v_new, output);

    const OperandTile rounded = downcast<T>(v_new);
    const bool overflowed = any_overflow<T>(rounded);
    OperandTile state_update =
        make_operand([&](int b) { return v_new_for_state<T>(stage, v_new, b); });
    // Backward gets v_new with its overflow, as it would by recomputing it.
    if (context.scan.saved.v_new) context.save_v_new(rounded);
    Overflows overflows = 0;
    if (overflowed) {
      overflows = v_new_before_overflow<T>(v_tile, stage.inverse);
    } else {
      v_tile.store_transposed(rounded);
    }
    fence_proxy_async();
    warpgroup_sync();
    warpgroup_arrive(output, state_update, state.tiles[0], state.tiles[1]);
    warpgroup_gemm<T, Major::MN, Major::K>(output, v_tile, stage.a_qk, kAccumulate);
    warpgroup_commit_batch();
    state.issue_accumulate<T>(state_update, stage.k_tiles);
    warpgroup_commit_batch();
    warpgroup_wait<1>(output);
    finish_output<T>(output, overflows, v_tile, context);
    warpgroup_wait<0>(state.tiles[0], state.tiles[1]);
  }

  // For a last chunk whose next state isn't needed, as in 63 of 64 decode steps.
  template <typename T, Rule kRule>
  static __device__ __forceinline__ void run_output_only(const State& state, Stage<kRule>& stage,
                                                         const ChunkContext& context) {
    SmemTile& v_tile = stage.v_tiles[context.consumer];
    OperandTile state_operand[kHeadTiles] = {downcast<T>(state.tiles[0]),
                                             downcast<T>(state.tiles[1])};
    // Only so that ptxas gives these two the state's registers.
    AccTile k_state = state.tiles[0], output = state.tiles[1], v_new_acc;
    warpgroup_arrive(state_operand[0], state_operand[1]);
    issue_state_gemm<T>(k_state, state_operand, stage.k_erase_tiles());
    issue_state_gemm<T>(output, state_operand, stage.q_tiles);
    const OperandTile v = v_tile.load_transposed();
    warpgroup_wait<1>(k_state);
    const OperandTile residuals = issue_v_new<T>(v_new_acc, stage, v, k_state);
    warpgroup_wait<1>(output);
    if constexpr (kRule == Rule::kGdn) scale_columns(output, stage.q_scale);
    warpgroup_wait<0>(v_new_acc);

    OperandTile v_new = downcast<T>(v_new_acc);
    Overflows overflows = 0;
    if (any_overflow<T>(v_new)) {
      v_tile.store_transposed(residuals);
      overflows = v_new_before_overflow<T>(v_tile, stage.inverse);
      v_new = v_tile.load_transposed();
    }
    warpgroup_arrive(output, v_new);
    warpgroup_gemm<T, Major::K>(output, v_new, stage.a_qk, kAccumulate);
    warpgroup_commit_batch();
    warpgroup_wait<0>(output);
    finish_output<T>(output, overflows, v_tile, context);
  }
};

// For a scan with no output, such as the backward's recomputation.
struct StateOnlyStep {
  static constexpr bool kBackward = false, kUsesQ = false;

  template <typename T, Rule kRule>
  static __device__ __forceinline__ void run(State& state, Stage<kRule>& stage,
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

}  // namespace

void scan_forward(const Call& call, const Cache& cache, const ScanParams& scan, Stream stream) {
  if (scan.output.data) return launch_scan<ForwardStep>(call, cache, scan, stream);
  launch_scan<StateOnlyStep>(call, cache, scan, stream);
}

}  // namespace samebits::linattn
