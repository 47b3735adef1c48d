// The steps of the scan for few heads; prepared_scan.cuh has the kernel.
//
// Each product on the critical path waits for the one before it to be rounded. The products that
// are off that path are cut in halves, which keep the tensor cores busy in those gaps. Every
// accumulator gets its terms in the order of scan_forward.cu and scan_backward.cu.
#include "prepared_scan.cuh"

#include "scan_forward.cuh"

namespace samebits::linattn {
namespace {

// The code that saves for backward slows a step by 5% even when it is jumped over.
template <bool kSaves>
struct ForwardStep {
  static constexpr bool kBackward = false, kUsesQ = true;

  template <typename T, Rule kRule>
  static __device__ __forceinline__ void run(State& state, Stage<kRule, 1>& stage,
                                             const ChunkContext& context) {
    SmemTile& v_tile = stage.v_tiles[0];
    OperandTile state_operand[kHeadTiles] = {downcast<T>(state.tiles[0]),
                                             downcast<T>(state.tiles[1])};
    AccTile k_state, output, v_new_acc;
    const auto issue_output = [&](int p) {
      warpgroup_gemm<T, Major::K>(output, state_operand[p], stage.q_tiles[p], p > 0);
      warpgroup_commit_batch();
    };
    state.settle();
    warpgroup_arrive(state_operand[0], state_operand[1]);
    issue_state_gemm<T>(k_state, state_operand, stage.k_erase_tiles());
    issue_output(0);
    const OperandTile v = v_tile.load_transposed();
    state.decay(stage);
    if (kSaves) context.save_state(state_operand);
    warpgroup_wait<1>(k_state, state.tiles[0], state.tiles[1]);
    const OperandTile residuals = issue_v_new<T>(v_new_acc, stage, v, k_state);
    issue_output(1);
    warpgroup_wait<1>(v_new_acc);

    OperandTile v_new = downcast<T>(v_new_acc);
    OperandTile state_update =
        make_operand([&](int b) { return v_new_for_state<T>(stage, v_new_acc, b); });
    const bool overflowed = any_overflow<T>(v_new);
    if (kSaves) context.save_v_new(v_new);
    warpgroup_wait<0>(output);
    if constexpr (kRule == Rule::kGdn) scale_columns(output, stage.q_scale);
    Overflows overflows = 0;
    if (overflowed) overflows = drop_overflows<T>(v_new, residuals, v_tile, stage.inverse);
    warpgroup_arrive(output, v_new, state_update, state.tiles[0], state.tiles[1]);
    warpgroup_gemm<T, Major::K>(output, v_new, stage.a_qk, kAccumulate);
    warpgroup_commit_batch();
    state.issue_accumulate<T>(state_update, stage.k_tiles);
    warpgroup_commit_batch();
    warpgroup_wait<1>(output);
    write_output<T>(output, overflows, v_tile);
    warpgroup_wait<0>(state.tiles[0], state.tiles[1]);
  }
};

struct BackwardStep {
  static constexpr bool kBackward = true, kUsesQ = true;

  template <typename T, Rule kRule>
  static __device__ __forceinline__ void run(State& grad_state, Stage<kRule, 1>& stage,
                                             const ChunkContext& context) {
    SmemTile& io_tile = stage.v_tiles[0];
    AccTile &left = grad_state.tiles[0], &right = grad_state.tiles[1];
    OperandTile grad_state_operand[kHeadTiles] = {downcast<T>(left), downcast<T>(right)};
    AccTile grad_v_new_acc, grad_residual_acc;
    grad_state.settle();
    warpgroup_arrive(grad_state_operand[0], grad_state_operand[1]);
    issue_state_gemm<T>(grad_v_new_acc, grad_state_operand, stage.k_tiles);
    OperandTile grad_output = io_tile.load_transposed();
    OperandTile last_term = grad_output;  // of those that q multiplies
    grad_state.decay(stage);
    if constexpr (kRule == Rule::kGdn) {
      OperandTile high;
      scale_grad_output<T>(high, last_term, io_tile, stage);
      warpgroup_arrive(high, left, right);
      grad_state.issue_accumulate<T>(high, stage.q_tiles);
      warpgroup_commit_batch();
      warpgroup_wait<1>(grad_v_new_acc);
      scale_columns(grad_v_new_acc, stage.k_write_scale);
      warpgroup_arrive(grad_v_new_acc, grad_output, last_term);
    } else {
      warpgroup_arrive(grad_output, last_term, left, right);
    }
    const auto issue_last_term = [&](int p) {
      warpgroup_gemm<T, Major::MN>(grad_state.tiles[p], last_term, stage.q_tiles[p], kAccumulate);
      warpgroup_commit_batch();
    };
    warpgroup_gemm<T, Major::MN>(grad_v_new_acc, grad_output, stage.a_qk, kAccumulate);
    warpgroup_commit_batch();
    issue_last_term(0);
    warpgroup_wait<1>(grad_v_new_acc);

    OperandTile grad_v_new = downcast<T>(grad_v_new_acc);
    warpgroup_arrive(grad_v_new);
    warpgroup_gemm<T, Major::MN>(grad_residual_acc, grad_v_new, stage.inverse, kZeroInit);
    warpgroup_commit_batch();
    issue_last_term(1);
    warpgroup_wait<1>(grad_residual_acc);

    OperandTile scaled_grad_residual = make_operand([&](int b) {
      if constexpr (kRule == Rule::kGdn) {
        return downcast<T>(grad_residual_acc.frag[b] * broadcast_columns(stage.k_erase_scale, b));
      } else {
        return downcast<T>(grad_residual_acc.frag[b]);
      }
    });
    warpgroup_arrive(scaled_grad_residual);
    grad_state.issue_accumulate<T>(scaled_grad_residual, stage.k_erase_tiles());
    warpgroup_commit_batch();
    io_tile.store_transposed(downcast<T>(grad_residual_acc));
    if (context.scan.saved.states) context.save_state(grad_state_operand);
    warpgroup_wait<0>(left, right);
  }
};

}  // namespace

void prepared_scan_forward(const Call& call, const Cache& cache, const ScanParams& scan,
                           Stream stream) {
  if (!scan.output.data) return launch_prepared_scan<StateOnlyStep>(call, cache, scan, stream);
  with_flag(scan.saved.states != nullptr, [&](auto saves) {
    launch_prepared_scan<ForwardStep<decltype(saves)::value>>(call, cache, scan, stream);
  });
}

void prepared_scan_backward(const Call& call, const ScanParams& scan, Stream stream) {
  launch_prepared_scan<BackwardStep>(call, Cache{}, scan, stream);
}

}  // namespace samebits::linattn
