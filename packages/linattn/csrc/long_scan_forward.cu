// The forward step of long_scan.cuh. It has the arithmetic of scan_forward.cu, and 16 more
// registers, which keep the residual and v_new out of shared memory. It leaves the output in v's
// tile.
#include "long_scan.cuh"
#include "scan_forward.cuh"

namespace samebits::linattn {
namespace {

struct LongForwardStep {
  static constexpr bool kBackward = false, kUsesQ = true;

  template <typename T>
  static __device__ __forceinline__ void run(State& state, Stage<Rule::kGdn>& stage,
                                             const ChunkContext& context) {
    SmemTile& v_tile = stage.v_tiles[context.consumer];
    OperandTile state_operand[kHeadTiles] = {downcast<T>(state.tiles[0]),
                                             downcast<T>(state.tiles[1])};
    AccTile k_state;
    state.settle();
    warpgroup_arrive(state_operand[0], state_operand[1]);
    issue_state_gemm<T>(k_state, state_operand, stage.k_tiles);
    const OperandTile v = v_tile.load_transposed();
    state.decay(stage);
    warpgroup_wait<0>(k_state, state.tiles[0], state.tiles[1]);
    OperandTile residuals = make_operand([&](int b) { return residual<T>(stage, v, k_state, b); });

    AccTile output = k_state;  // only so that ptxas gives it the same registers
    warpgroup_arrive(residuals);
    issue_state_gemm<T>(output, state_operand, stage.q_tiles);
    warpgroup_wait<0>(output);

    AccTile v_new;
    warpgroup_arrive(output, residuals);
    warpgroup_gemm<T, Major::K>(v_new, residuals, stage.inverse, kZeroInit);
    warpgroup_commit_batch();
    scale_columns(output, stage.q_scale);
    warpgroup_wait<0>(v_new, output);

    OperandTile rounded, state_update;
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      rounded.frag[b] = downcast<T>(v_new.frag[b]);
      state_update.frag[b] = v_new_for_state<T>(stage, v_new, b);
    }
    Overflows overflows = 0;
    if (any_overflow<T>(rounded))
      overflows = drop_overflows<T>(rounded, residuals, v_tile, stage.inverse);
    warpgroup_arrive(output, rounded, state_update, state.tiles[0], state.tiles[1]);
    warpgroup_gemm<T, Major::K>(output, rounded, stage.a_qk, kAccumulate);
    warpgroup_commit_batch();
    state.issue_accumulate<T>(state_update, stage.k_tiles);
    warpgroup_commit_batch();
    warpgroup_wait<1>(output);
    write_output<T>(output, overflows, v_tile);
    fence_proxy_async();
    warpgroup_wait<0>(state.tiles[0], state.tiles[1]);
  }
};

}  // namespace

void long_scan_forward(const Call& call, const ScanParams& scan, const Schedule& schedule,
                       Stream stream) {
  launch_long_scan<LongForwardStep>(call, scan, schedule, stream);
}

}  // namespace samebits::linattn
