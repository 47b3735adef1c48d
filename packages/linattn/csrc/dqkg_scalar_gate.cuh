// The consumers' part of dqkg.cu for a scalar gate (GDN).
#pragma once

#include "dqkg_common.cuh"

namespace samebits::linattn {

// On entry, `grad` holds the terms that come through the states, without their decays. They also
// give the states' part of the gate's gradient. grad_a_qk and grad_a_kk are read only after
// `wait_for_intra()`.
template <typename T, typename Wait>
__device__ __forceinline__ void scalar_gate_gradients(const ConsumerView& view,
                                                      GatePartials& grad_gates, GradTiles& grad,
                                                      float2 dots, float scale,
                                                      Wait wait_for_intra) {
  RowStorage& rows = view.rows;
  // The condition always holds. It makes ptxas leave each accumulator in its registers.
  const auto multiply = [has_rows = view.chunk.count > 0](AccFragment& x, const AccFragment& by) {
#pragma unroll
    for (int i = 0; i < 8; ++i) multiply_if(has_rows, x.x[i], by.x[i]);
  };
  float2 folded[4];
  float common = (dots.x + dots.y) * rows.decay;
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    const AccFragment q = upcast<T>(view.q.load_transposed(b, warp()));
    const AccFragment k = upcast<T>(view.k.load_transposed(b, warp()));
    const AccFragment from_start = broadcast_columns(rows.from_start, b),
                      k_write = k * broadcast_columns(rows.beta, b);
    multiply(grad.query.frag[b], from_start * scale);
    multiply(grad.k_erase.frag[b], -from_start);
    multiply(grad.k_write.frag[b], broadcast_columns(rows.to_end, b));
    const AccFragment written = without_last_row(k_write * grad.k_write.frag[b], view.chunk, b);
#pragma unroll
    for (int i = 0; i < 8; ++i) common += written.x[i];
    const AccFragment grad_cumsum =
        fma(q, grad.query.frag[b], fma(k, grad.k_erase.frag[b], -written));
    folded[b] = fold_rows(grad_cumsum);
    if (b % 2) sum_columns(folded + b - 1, grad_gates.by_states[consumer_warp()] + 16 * (b - 1));
  }

  wait_for_intra();
  warpgroup_arrive(grad.query, grad.k_erase, grad.k_write);
  warpgroup_gemm<T, Major::MN, Major::MN>(grad.k_write, view.q, view.grad_a_qk, kAccumulate);
  warpgroup_gemm<T, Major::MN, Major::MN>(grad.k_write, view.k, view.grad_a_kk, kAccumulate);
  warpgroup_commit_batch();
  // The loop above has no registers for this.
  OperandTile k_write = make_operand([&](int b) {
    return downcast<T>(upcast<T>(view.k.load_transposed(b, warp())) *
                       broadcast_columns(rows.beta, b));
  });
  warpgroup_arrive(k_write);
  warpgroup_gemm<T, Major::K>(grad.query, k_write, view.grad_a_qk, kAccumulate);
  warpgroup_gemm<T, Major::K>(grad.k_erase, k_write, view.grad_a_kk, kAccumulate);
  warpgroup_commit_batch();
  common = warp_pairwise_sum<32>(common);
  if (lane() == 0) grad_gates.common[consumer_warp()] = common;
  warpgroup_wait<0>(grad.query, grad.k_erase, grad.k_write);

  InputGradFragments results[4];
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    const AccFragment q = upcast<T>(view.q.load_transposed(b, warp()));
    const AccFragment k = upcast<T>(view.k.load_transposed(b, warp()));
    results[b] = input_gradients<T, Rule::kGdn>(view, grad.frag(b), b, q, k,
                                                broadcast_columns(rows.beta, b));
    folded[b] = fold_rows(results[b].factor_terms);
  }
  float* grad_beta = rows.grad_beta[consumer_warp()];
  sum_columns(folded, grad_beta), sum_columns(folded + 2, grad_beta + 32);
  warpgroup_sync();  // before any warp overwrites q and k
#pragma unroll
  for (int b = 0; b < 4; ++b) results[b].store(view, b);
}

}  // namespace samebits::linattn
