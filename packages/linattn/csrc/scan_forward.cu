// Training, prefill and decode are all this one kernel: a cached call replays its open chunk.
//
// The state is V x K and stays in registers, so each product is the transpose of its formula in
// stage.cuh, and its result is the next product's left operand.
#include "scan.cuh"

namespace samebits::linattn {
namespace {

struct ForwardStep {
  static constexpr bool kBackward = false;

  template <typename T, Rule kRule>
  static __device__ __forceinline__ void run(State& state, Stage<kRule>& stage,
                                             const Place& place) {
    Panel& values = stage.values[place.consumer];
    Operand before[kPanels];
    const Matrix erased = read_state<T>(state, before, stage.erasers(), stage, place);
    // The residual replaces the values, since registers hold only four matrices.
    const Operand given = values.load_transposed();
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      Block residual = widened<T>(given.block[b]);
      if constexpr (kRule == Rule::kGdn) {
        residual = fma(erased.block[b], by_column(stage.eraser_factors, b), residual);
      } else {
        residual = residual + erased.block[b];
      }
      values.store_transposed(b, warp(), rounded<T>(residual));
    }

    Matrix output = erased;  // only so that ptxas gives it the same registers
    begin_products();
#pragma unroll
    for (int p = 0; p < kPanels; ++p)
      start_product<T, kAsIs>(output, before[p], stage.queries[p], p > 0);
    commit_products();
    publish_to_tensor_cores();
    sync_warpgroup();
    wait_for_products(output);
    if constexpr (kRule == Rule::kGdn) scale_columns(output, stage.query_factors);

    Matrix exact_update;
    begin_products(output);
    start_product<T, kTransposed, kAsIs>(exact_update, values, stage.inverse, kSet);
    commit_products();
    wait_for_products(exact_update);

    // The update replaces the residual. With one gate a head, the state gets its own rounding.
    Operand written;
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      written.block[b] = rounded<T>(exact_update.block[b]);
      if constexpr (kRule == Rule::kGdn) {
        values.store_transposed(b, warp(), written.block[b]);
        written.block[b] = rounded<T>(exact_update.block[b] * by_column(stage.key_factors, b));
      }
    }
    if constexpr (kRule == Rule::kGdn) {
      publish_to_tensor_cores();
      sync_warpgroup();
    }
    begin_products(output, written, state.panels[0], state.panels[1]);
    state.start_write<T>(written, stage.keys);
    if constexpr (kRule == Rule::kGdn) {
      start_product<T, kTransposed, kAsIs>(output, values, stage.scores, kAdd);
    } else {
      start_product<T, kAsIs>(output, written, stage.scores, kAdd);
    }
    commit_products();
    wait_for_products(output, state.panels[0], state.panels[1]);
    if (place.scan.saved.updates) {
      const Operand update = kRule == Rule::kGdn ? values.load_transposed() : written;
      char* matrix = place.saved_matrix(place.scan.saved.updates, kChunk);
      save_squares(update, matrix, place.sizes.value_dim, kChunk, place.top(), 0);
    }
    if (place.scan.output.data) {
      // Later rows add zeros of either sign. Adding +0 keeps that from showing.
      Operand result;
#pragma unroll
      for (int b = 0; b < 4; ++b) result.block[b] = rounded<T>(output.block[b] + Block{});
      place.store_output(result, values);
    }
  }
};

}  // namespace

void scan_forward(const Call& call, const Cache& cache, const Scan& scan, Stream stream) {
  launch_scan<ForwardStep>(call, cache, scan, stream);
}

}  // namespace samebits::linattn
