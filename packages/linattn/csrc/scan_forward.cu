// The forward steps of scan.cuh, and the choice of a forward kernel. A cached call recomputes its
// open chunk from the cached rows and the new ones.
//
// There are three schedules of the arithmetic in scan_forward.cuh: for the output and the next
// state, for the output only, and for the state only.
#include "scan_forward.cuh"

#include "long_scan.cuh"

namespace samebits::linattn {
namespace {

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
    write_output<T>(output, overflows, v_tile);
    context.store_output(v_tile);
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
    if (any_overflow<T>(v_new))
      overflows = drop_overflows<T>(v_new, residuals, v_tile, stage.inverse);
    warpgroup_arrive(output, v_new);
    warpgroup_gemm<T, Major::K>(output, v_new, stage.a_qk, kAccumulate);
    warpgroup_commit_batch();
    warpgroup_wait<0>(output);
    write_output<T>(output, overflows, v_tile);
    context.store_output(v_tile);
  }
};

}  // namespace

void scan_forward(const Call& call, const Cache& cache, const ScanParams& scan, Stream stream) {
  if (scan.prepared.chunks) return prepared_scan_forward(call, cache, scan, stream);
  if (!scan.output.data) return launch_best_scan<StateOnlyStep>(call, cache, scan, stream);
  const Schedule schedule = make_schedule(call, stream);
  if (!scan.saved.states && fits_long_scan(call, cache, scan, schedule))
    return long_scan_forward(call, scan, schedule, stream);
  launch_scan<ForwardStep>(call, cache, scan, schedule, stream);
}

}  // namespace samebits::linattn
