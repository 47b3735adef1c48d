// Backward's first GEMM: it recomputes the logits of a chunk of the vocabulary, and its epilogue
// stores their gradient. gemm.cuh gives the grid and the warpgroups' jobs.
#include "../coefficients.cuh"
#include "logits.cuh"

namespace samebits::logprob {
namespace {

template <typename T>
struct StoreGradient : LogitsVisitor {
  static constexpr int kVector = kPerVector<T>;
  Targets targets;
  int first_id;
  const RowState* states;
  Upstream upstream;
  Matrix out;

  struct State {
    RowState row;
    Coefficients coefficients;
    int first_target, last_target;  // as columns: most vectors lie outside them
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

  __device__ __forceinline__ void visit(const State& state, const EpilogueTile& tile) const {
    const bool has_target = tile.column <= state.last_target &&
                            tile.column + EpilogueTile::kColumns > state.first_target;
    const bool live = state.row.inverse_temperature != 0.0f;
    if (logits.is_identity() && is_full_and_aligned<T>(out, tile) && live && !has_target) {
      tile.for_each_vector<kVector, 4>([&](int column, float (&z)[kVector]) {
#pragma unroll
        for (float& value : z) {
          value = state.coefficients.gradient(log_probability(value, state.row), 0.0f);
        }
        store_vector<T, true>(out, tile.row, column, z);
      });
    } else {
      tile.for_each_vector<kVector, 1>([&](int column, float (&z)[kVector]) {
        if (column < logits.width) store_general(state, tile.row, column, z);
      });
    }
  }

  // Handles every option, targets, skipped rows and the matrix's edge.
  __device__ __forceinline__ void store_general(const State& state, int row, int column,
                                                float (&z)[kVector]) const {
    logits.apply(z, row, column);
    float grad[kVector] = {};
    if (column <= state.last_target && column + kVector > state.first_target) {
      add_targets(grad, targets, upstream.logprob, row, first_id + column);
#pragma unroll
      for (float& direct : grad) direct *= state.row.inverse_temperature;
    }
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      grad[i] = state.coefficients.gradient(log_probability(z[i], state.row), grad[i]);
    }
    if (logits.capped) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) grad[i] = logits.cap.backward(grad[i], z[i]);
    }
    const bool live = state.row.inverse_temperature != 0.0f;
    if (!live || logits.allowed_bits != nullptr) {
      const uint32_t kept = live ? logits.allowed_from(row, column) : 0;
#pragma unroll
      for (int i = 0; i < kVector; ++i) grad[i] = kept >> i & 1 ? grad[i] : 0.0f;
    }
    store_vector<T, false>(out, row, column, grad);
  }
};

}  // namespace

void logits_gradient(const Projection& projection, const Allowed& allowed, float cap,
                     const Targets& targets, int first_id, const RowState* states,
                     const Upstream& upstream, const Matrix& grad, const Plan& plan,
                     Stream stream) {
  const LogitTransform transform(projection, cap, allowed);
  mark_allowed(allowed, projection.hidden.rows, 0, stream);
  with_operand_type(projection.hidden.dtype, [&](auto element) {
    using T = decltype(element);
    const StoreGradient<T> visitor{{{}, transform}, targets, first_id, states, upstream, grad};
    launch_head_gemm<T, Major::K, Major::K>(projection.hidden, projection.weight, visitor, plan,
                                            stream);
  });
}

}  // namespace samebits::logprob
