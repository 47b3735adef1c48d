// Backward's first product: it recomputes a chunk's logits, and stores their gradient.
#include "../coefficients.cuh"
#include "logits.cuh"

namespace samebits::logprob {
namespace {

template <typename T>
struct StoreGradient : LogitsEpilogue {
  static constexpr int kRun = kPerVector<T>;
  Targets targets;
  int first_id;
  const RowState* states;
  Upstream upstream;
  Matrix out;

  struct State {
    RowState row;
    Coefficients coefficients;
    int first_target, last_target;  // as columns: most runs lie outside them
  };

  __device__ __forceinline__ State begin(int row) const {
    float direct_sum = 0.0f;
    int first = INT_MAX, last = INT_MIN;
#pragma unroll 1
    for (int64_t k = 0; k < targets.per_row; ++k) {
      const int64_t id = target_id(targets, row, k);
      if (id == targets.ignore_index) continue;
      direct_sum += upstream.logprob[row * targets.per_row + k];
      if (id < first_id || id >= first_id + logits.width) continue;
      first = min(first, int(id) - first_id), last = max(last, int(id) - first_id);
    }
    return {states[row], Coefficients(upstream, states[row], row, direct_sum), first, last};
  }

  __device__ __forceinline__ void take(const State& state, const Slab& slab) const {
    const bool has_target =
        slab.column <= state.last_target && slab.column + kSlabColumns > state.first_target;
    const bool live = state.row.inverse_temperature != 0.0f;
    if (logits.are_the_sums() && fits_whole<T>(out, slab) && live && !has_target) {
      slab.for_each_run<kRun, 4>([&](int column, float (&z)[kRun]) {
#pragma unroll
        for (float& value : z) {
          value = state.coefficients.gradient(log_probability(value, state.row), 0.0f);
        }
        store_run<T, true>(out, slab.row, column, z);
      });
    } else {
      slab.for_each_run<kRun, 1>([&](int column, float (&z)[kRun]) {
        if (column < logits.width) take_any_run(state, slab.row, column, z);
      });
    }
  }

  __device__ __forceinline__ void take_any_run(const State& state, int row, int column,
                                               float (&z)[kRun]) const {
    logits.finish(z, row, column);
    float grad[kRun] = {};
    if (column <= state.last_target && column + kRun > state.first_target) {
      add_targets(grad, targets, upstream.logprob, row, first_id + column);
#pragma unroll
      for (float& direct : grad) direct *= state.row.inverse_temperature;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      grad[i] = state.coefficients.gradient(log_probability(z[i], state.row), grad[i]);
    }
    if (logits.capped) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) grad[i] = logits.cap.backward(grad[i], z[i]);
    }
    const bool live = state.row.inverse_temperature != 0.0f;
    if (!live || logits.allowed_bits != nullptr) {
      const uint32_t kept = live ? logits.allowed_from(row, column) : 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i) grad[i] = kept >> i & 1 ? grad[i] : 0.0f;
    }
    store_run<T, false>(out, row, column, grad);
  }
};

}  // namespace

void logits_gradient(const Projection& projection, const Allowed& allowed, float cap,
                     const Targets& targets, int first_id, const RowState* states,
                     const Upstream& upstream, const Matrix& grad, const Plan& plan,
                     Stream stream) {
  const LogitMaker maker(projection, cap, allowed);
  mark_allowed(allowed, projection.hidden.rows, 0, stream);
  with_operand_type(projection.hidden.dtype, [&](auto element) {
    using T = decltype(element);
    const StoreGradient<T> epilogue{{{}, maker}, targets, first_id, states, upstream, grad};
    launch_product<T, Depth::kAlongRows, Depth::kAlongRows>(projection.hidden, projection.weight,
                                                            epilogue, plan, stream);
  });
}

}  // namespace samebits::logprob
