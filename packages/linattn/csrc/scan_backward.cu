// Carries the state's gradient back through the same stages. With R = values - erasers S:
//
//   dU = keys dS + scores^T dO     dR = inverse^T dU     dS = decay dS + queries^T dO - erasers^T
//   dR
#include "scan.cuh"

namespace samebits::linattn {
namespace {

struct BackwardStep {
  static constexpr bool kBackward = true, kReads = true;

  template <typename T, Rule kRule>
  static __device__ __forceinline__ void run(State& of_state, Stage<kRule>& stage,
                                             const Place& place) {
    Matrix &left = of_state.panels[0], &right = of_state.panels[1];
    Operand after[kPanels];
    Matrix exact_of_update = read_state<T>(of_state, after, stage.keys, stage, place);
    Panel& upstream = stage.values[place.consumer];
    if constexpr (kRule == Rule::kGdn) {
      // In two parts: one rounding here would be most of the initial state's error.
      Operand high, low;
#pragma unroll
      for (int b = 0; b < 4; ++b) {
        const Block exact =
            widened<T>(upstream.load_transposed(b, warp())) * by_column(stage.query_factors, b);
        high.block[b] = rounded<T>(exact);
        low.block[b] = rounded<T>(exact + -widened<T>(high.block[b]));
      }
      begin_products(high, low, left, right);
      of_state.start_write<T>(high, stage.queries);
      of_state.start_write<T>(low, stage.queries);
      commit_products();
      wait_for_products(left, right, exact_of_update);
      scale_columns(exact_of_update, stage.key_factors);
    }

    Operand of_output = upstream.load_transposed();
    begin_products(exact_of_update, of_output, left, right);
    start_product<T, kTransposed>(exact_of_update, of_output, stage.scores, kAdd);
    if constexpr (kRule != Rule::kGdn) of_state.start_write<T>(of_output, stage.queries);
    commit_products();
    wait_for_products(exact_of_update, left, right);

    Operand of_update = rounded<T>(exact_of_update);
    Matrix exact_of_residual;
    begin_products(of_update);
    start_product<T, kTransposed>(exact_of_residual, of_update, stage.inverse, kSet);
    commit_products();
    wait_for_products(exact_of_residual);

    Operand of_residual = rounded<T>(exact_of_residual);
    if constexpr (kRule == Rule::kGdn) scale_columns(exact_of_residual, stage.eraser_factors);
    Operand erased = rounded<T>(exact_of_residual);
    begin_products(erased, of_residual, left, right);
    of_state.start_write<T>(erased, stage.erasers());
    commit_products();
    place.store_output(of_residual, upstream);
    wait_for_products(left, right);
  }
};

}  // namespace

void scan_backward(const Call& call, const Scan& scan, Stream stream) {
  launch_scan<BackwardStep>(call, Cache{}, scan, stream);
}

}  // namespace samebits::linattn
