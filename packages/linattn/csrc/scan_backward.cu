// The backward scan's step; scan.cuh and long_scan.cuh have the kernels. It goes from the last
// chunk to the first, through the same stages as the forward scan. With dS the gradient of the next
// state:
//
//   grad_v_new = k_write dS + a_qk^T grad_output
//   grad_residual = inverse^T grad_v_new
//   dS = decay dS + q^T grad_output - k_erase^T grad_residual
#include "long_scan.cuh"

namespace samebits::linattn {
namespace {

struct BackwardStep {
  static constexpr bool kBackward = true, kUsesQ = true;

  template <typename T, Rule kRule>
  static __device__ __forceinline__ void run(State& grad_state, Stage<kRule>& stage,
                                             const ChunkContext& context) {
    AccTile &left = grad_state.tiles[0], &right = grad_state.tiles[1];
    OperandTile grad_state_operand[kHeadTiles];
    AccTile grad_v_new_acc =
        multiply_and_decay_state<T>(grad_state, grad_state_operand, stage.k_tiles, stage, context);
    SmemTile& io_tile = stage.v_tiles[context.consumer];
    if constexpr (kRule == Rule::kGdn) {
      OperandTile high, low;
      scale_grad_output<T>(high, low, io_tile, stage);
      warpgroup_arrive(high, low, left, right);
      grad_state.issue_accumulate<T>(high, stage.q_tiles);
      grad_state.issue_accumulate<T>(low, stage.q_tiles);
      warpgroup_commit_batch();
      warpgroup_wait<0>(left, right, grad_v_new_acc);
      scale_columns(grad_v_new_acc, stage.k_write_scale);
    }

    OperandTile grad_output = io_tile.load_transposed();
    warpgroup_arrive(grad_v_new_acc, grad_output, left, right);
    warpgroup_gemm<T, Major::MN>(grad_v_new_acc, grad_output, stage.a_qk, kAccumulate);
    if constexpr (kRule != Rule::kGdn) grad_state.issue_accumulate<T>(grad_output, stage.q_tiles);
    warpgroup_commit_batch();
    warpgroup_wait<0>(grad_v_new_acc, left, right);

    OperandTile grad_v_new = downcast<T>(grad_v_new_acc);
    AccTile grad_residual_acc;
    warpgroup_arrive(grad_v_new);
    warpgroup_gemm<T, Major::MN>(grad_residual_acc, grad_v_new, stage.inverse, kZeroInit);
    warpgroup_commit_batch();
    warpgroup_wait<0>(grad_residual_acc);

    OperandTile grad_residual = downcast<T>(grad_residual_acc);
    if constexpr (kRule == Rule::kGdn) scale_columns(grad_residual_acc, stage.k_erase_scale);
    OperandTile scaled_grad_residual = downcast<T>(grad_residual_acc);
    warpgroup_arrive(scaled_grad_residual, grad_residual, left, right);
    grad_state.issue_accumulate<T>(scaled_grad_residual, stage.k_erase_tiles());
    warpgroup_commit_batch();
    io_tile.store_transposed(grad_residual);
    context.store_output(io_tile);
    warpgroup_wait<0>(left, right);
  }
};

}  // namespace

void scan_backward(const Call& call, const ScanParams& scan, Stream stream) {
  if (scan.prepared.chunks) return prepared_scan_backward(call, scan, stream);
  launch_best_scan<BackwardStep>(call, Cache{}, scan, stream);
}

}  // namespace samebits::linattn
