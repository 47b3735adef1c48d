// Training, prefill and decode are all this scan: a cached call replays its open chunk.
//
// The state is V x K and stays in registers, so each product is the transpose of its formula in
// stage.cuh, and its result is the next product's left operand. The step has three schedules: for
// the output and the next state, and for either alone. Their arithmetic is the same.
#include "scan.cuh"

namespace samebits::linattn {
namespace {

template <typename T, Rule kRule>
__device__ __forceinline__ Fragment residual(const Stage<kRule>& stage, const Operand& values,
                                             const Matrix& erased, int b) {
  const Block value = widened<T>(values.block[b]);
  if constexpr (kRule == Rule::kGdn) {
    return rounded<T>(fma(erased.block[b], by_column(stage.eraser_factors, b), value));
  } else {
    return rounded<T>(value + erased.block[b]);
  }
}

// With one gate a head, the state gets its own rounding of the update.
template <typename T, Rule kRule>
__device__ __forceinline__ Fragment to_write(const Stage<kRule>& stage, const Matrix& update,
                                             int b) {
  if constexpr (kRule == Rule::kGdn) {
    return rounded<T>(update.block[b] * by_column(stage.key_factors, b));
  } else {
    return rounded<T>(update.block[b]);
  }
}

template <typename T, Rule kRule>
__device__ __forceinline__ void start_update(Matrix& update, const Stage<kRule>& stage,
                                             const Operand& values, const Matrix& erased) {
  Operand residuals = operand_of([&](int b) { return residual<T>(stage, values, erased, b); });
  begin_products(residuals);
  start_product<T, kAsIs>(update, residuals, stage.inverse, kSet);
  commit_products();
}

template <typename T>
__device__ __forceinline__ void finish_output(const Matrix& output, Panel& values,
                                              const Place& place) {
  // Later rows add zeros of either sign. Adding +0 keeps that from showing.
  place.store_output(operand_of([&](int b) { return rounded<T>(output.block[b] + Block{}); }),
                     values);
}

struct ForwardStep {
  static constexpr bool kBackward = false, kReads = true;

  // Registers hold only four matrices, so the residual and then the update replace the values.
  template <typename T, Rule kRule>
  static __device__ __forceinline__ void run(State& state, Stage<kRule>& stage,
                                             const Place& place) {
    Panel& values = stage.values[place.consumer];
    Operand before[kPanels];
    const Matrix erased = read_state<T>(state, before, stage.erasers(), stage, place);
    const Operand given = values.load_transposed();
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      values.store_transposed(b, warp(), residual<T>(stage, given, erased, b));
    }

    Matrix output = erased;  // only so that ptxas gives it the same registers
    begin_products();
    start_read<T>(output, before, stage.queries);
    publish_to_tensor_cores();
    sync_warpgroup();
    wait_for_products(output);

    Matrix update;
    begin_products(output);
    start_product<T, kTransposed, kAsIs>(update, values, stage.inverse, kSet);
    commit_products();
    if constexpr (kRule == Rule::kGdn) scale_columns(output, stage.query_factors);
    wait_for_products(update, output);

    Operand written;
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      if (kRule == Rule::kGdn) values.store_transposed(b, warp(), rounded<T>(update.block[b]));
      written.block[b] = to_write<T>(stage, update, b);
    }
    if constexpr (kRule == Rule::kGdn) {
      publish_to_tensor_cores();
      sync_warpgroup();
    }
    begin_products(output, written, state.panels[0], state.panels[1]);
    if constexpr (kRule == Rule::kGdn) {
      start_product<T, kTransposed, kAsIs>(output, values, stage.scores, kAdd);
    } else {
      start_product<T, kAsIs>(output, written, stage.scores, kAdd);
    }
    commit_products();
    state.start_write<T>(written, stage.keys);
    commit_products();
    wait_for_products<1>(output);
    if (place.scan.saved.updates) {
      place.save_update(kRule == Rule::kGdn ? values.load_transposed() : written);
    }
    finish_output<T>(output, values, place);
    wait_for_products(state.panels[0], state.panels[1]);
  }

  // For a last chunk whose next state nobody wants, as in 63 of 64 decode steps.
  template <typename T, Rule kRule>
  static __device__ __forceinline__ void run_last(const State& state, Stage<kRule>& stage,
                                                  const Place& place) {
    Panel& values = stage.values[place.consumer];
    Operand before[kPanels] = {rounded<T>(state.panels[0]), rounded<T>(state.panels[1])};
    // Only so that ptxas gives these two the state's registers.
    Matrix erased = state.panels[0], output = state.panels[1], exact_update;
    begin_products(before[0], before[1]);
    start_read<T>(erased, before, stage.erasers());
    start_read<T>(output, before, stage.queries);
    const Operand given = values.load_transposed();
    wait_for_products<1>(erased);
    start_update<T>(exact_update, stage, given, erased);
    wait_for_products<1>(output);
    if constexpr (kRule == Rule::kGdn) scale_columns(output, stage.query_factors);
    wait_for_products(exact_update);

    Operand update = rounded<T>(exact_update);
    begin_products(output, update);
    start_product<T, kAsIs>(output, update, stage.scores, kAdd);
    commit_products();
    wait_for_products(output);
    finish_output<T>(output, values, place);
  }
};

// For a scan with no output, such as the backward's recomputation.
struct StatesStep {
  static constexpr bool kBackward = false, kReads = false;

  template <typename T, Rule kRule>
  static __device__ __forceinline__ void run(State& state, Stage<kRule>& stage,
                                             const Place& place) {
    Operand before[kPanels];
    const Matrix erased = read_state<T>(state, before, stage.erasers(), stage, place);
    Matrix update;
    start_update<T>(update, stage, stage.values[place.consumer].load_transposed(), erased);
    wait_for_products(update);

    Operand written = operand_of([&](int b) { return to_write<T>(stage, update, b); });
    begin_products(written, state.panels[0], state.panels[1]);
    state.start_write<T>(written, stage.keys);
    commit_products();
    if (place.scan.saved.updates) place.save_update(rounded<T>(update));
    wait_for_products(state.panels[0], state.panels[1]);
  }
};

}  // namespace

void scan_forward(const Call& call, const Cache& cache, const Scan& scan, Stream stream) {
  if (scan.output.data) return launch_scan<ForwardStep>(call, cache, scan, stream);
  launch_scan<StatesStep>(call, cache, scan, stream);
}

}  // namespace samebits::linattn
