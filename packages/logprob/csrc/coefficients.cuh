// A logit's gradient, from its row's state and upstream gradients.
#pragma once

#include "elements.cuh"

namespace samebits::logprob {

// The gradient is direct + p * (constant + log2_p_coeff * log2(p) + p_coeff * p), each term divided
// by the temperature. `direct` is the upstream gradient of the logit's own log-prob, which is 0
// unless it is a target, and `direct_sum` is the row's sum of those.
struct Coefficients {
  float constant, log2_p_coeff, p_coeff;

  __device__ Coefficients(const Upstream& upstream, const RowState& state, int64_t row,
                          float direct_sum) {
    const auto or_zero = [row](const float* grad) { return grad ? grad[row] : 0.0f; };
    const float grad_entropy = or_zero(upstream.entropy);
    const float twice_grad_squared = or_zero(upstream.sum_p_squared) * 2.0f;
    constant = (or_zero(upstream.logsumexp) - direct_sum - grad_entropy * state.entropy -
                twice_grad_squared * state.sum_p_squared) *
               state.inverse_temperature;
    log2_p_coeff = grad_entropy * -float(kLn2) * state.inverse_temperature;
    p_coeff = twice_grad_squared * state.inverse_temperature;
  }

  __device__ __forceinline__ float gradient(float logprob, float scaled_direct) const {
    const float log2_p = fmaxf(logprob * float(kLog2e), kUnderflow), p = exp2_bounded(log2_p);
    return fmaf(p, fmaf(p_coeff, p, fmaf(log2_p_coeff, log2_p, constant)), scaled_direct);
  }
};

// Adds the upstream gradients of the row's targets that lie in [column, column + N).
template <int N>
__device__ __forceinline__ void add_targets(float (&direct)[N], const Targets& targets,
                                            const float* upstream, int64_t row, int column) {
#pragma unroll 1
  for (int64_t k = 0; k < targets.per_row; ++k) {
    const int64_t id = target_id(targets, row, k);
    if (id == targets.ignore_index || id < column || id >= column + N) continue;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (column + i == id) direct[i] += upstream[row * targets.per_row + k];
    }
  }
}

}  // namespace samebits::logprob
