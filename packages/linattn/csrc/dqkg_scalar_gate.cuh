// The consumers' part of dqkg.cu for a scalar gate (GDN).
#pragma once

#include "dqkg_common.cuh"

namespace samebits::linattn {

// On entry, `grad` holds the terms that come through the states, without their decays. They also
// give the states' part of the gate's gradient.
template <typename T>
__device__ __forceinline__ void scalar_gate_gradients(const ConsumerView& view,
                                                      GatePartials& grad_gates, GradTiles& grad,
                                                      float2 dots, float scale) {
  RowStorage& rows = view.rows;
  // The condition always holds. It makes ptxas leave each accumulator in its registers.
  const auto multiply = [has_rows = view.chunk.count > 0](AccFragment& x, const AccFragment& by) {
#pragma unroll
    for (int i = 0; i < 8; ++i) multiply_if(has_rows, x.x[i], by.x[i]);
  };
  OperandTile k_write_operand;
  float common = (dots.x + dots.y) * rows.decay;
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    const AccFragment q = upcast<T>(view.q.load_transposed(b, warp()));
    const AccFragment k = upcast<T>(view.k.load_transposed(b, warp()));
    const AccFragment from_start = broadcast_columns(rows.from_start, b),
                      k_write = k * broadcast_columns(rows.beta, b);
    k_write_operand.frag[b] = downcast<T>(k_write);
    multiply(grad.query.frag[b], from_start * scale);
    multiply(grad.k_erase.frag[b], -from_start);
    multiply(grad.k_write.frag[b], broadcast_columns(rows.to_end, b));
    const AccFragment written =
        without_last_row(k_write * grad.k_write.frag[b], view.chunk, b);
#pragma unroll
    for (int i = 0; i < 8; ++i) common += written.x[i];
    const AccFragment grad_cumsum =
        fma(q, grad.query.frag[b], fma(k, grad.k_erase.frag[b], -written));
    sum_columns(grad_cumsum, grad_gates.by_states[consumer_warp()], b);
  }

  warpgroup_arrive(k_write_operand, grad.query, grad.k_erase, grad.k_write);
  warpgroup_gemm<T, Major::K>(grad.query, k_write_operand, view.grad_a_qk, kAccumulate);
  warpgroup_gemm<T, Major::K>(grad.k_erase, k_write_operand, view.grad_a_kk, kAccumulate);
  warpgroup_gemm<T, Major::MN, Major::MN>(grad.k_write, view.q, view.grad_a_qk, kAccumulate);
  warpgroup_gemm<T, Major::MN, Major::MN>(grad.k_write, view.k, view.grad_a_kk, kAccumulate);
  warpgroup_commit_batch();
  common = warp_pairwise_sum<32>(common);
  if (lane() == 0) grad_gates.common[consumer_warp()] = common;
  warpgroup_wait<0>(grad.query, grad.k_erase, grad.k_write);
  warpgroup_sync();  // before any warp overwrites q and k

#pragma unroll
  for (int b = 0; b < 4; ++b) {
    const AccFragment q = upcast<T>(view.q.load_transposed(b, warp()));
    const AccFragment k = upcast<T>(view.k.load_transposed(b, warp()));
    const AccFragment grad_beta =
        store_dq_dk<T, Rule::kGdn>(view, grad.frag(b), b, q, k, broadcast_columns(rows.beta, b));
    sum_columns(grad_beta, rows.grad_beta[consumer_warp()], b);
  }
}

}  // namespace samebits::linattn
