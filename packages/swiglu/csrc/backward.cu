// Backward recomputes the sigmoid, which costs less than reading it.
#include "elements.cuh"
#include "plan.cuh"

namespace samebits::swiglu {
namespace {

// Grid: bands of rows x tiles. A block writes one tile of each gradient that is wanted.
template <typename F>
__global__ void __launch_bounds__(kThreads)
    gradient_kernel(Work work, Rows upstream_rows, typename F::T* grad_gate, typename F::T* grad_up,
                    int64_t grad_stride, Options options) {
  using T = typename F::T;
  using Result = typename F::Result;
  constexpr int N = F::kSpan;
  const Position<F> at(work);
  if (at.remaining <= 0) return;
  const Result* source = row_start<const Result>(upstream_rows, at.row) + at.column;
  const Inputs<F> inputs(work, at);
  MaskedVector<Result, N> upstreams[F::kSteps];
#pragma unroll
  for (int step = 0; step < F::kSteps; ++step) {
    upstreams[step].load(source + step * at.stride, at.count(step));
  }
  const Formula<T, F::kVariant, F::kEager> formula(options);

#pragma unroll
  for (int step = 0; step < F::kSteps; ++step) {
    float gate[N], up[N], upstream[N];
    inputs.to_floats(step, gate, up);
    upstreams[step].to_floats(upstream);
#pragma unroll
    for (int i = 0; i < N; ++i) {  // each input becomes its gradient
      const Factor of_gate = formula.of_gate(gate[i]);
      if constexpr (F::kLayout == Layout::kGateOnly) {
        gate[i] = upstream[i] * of_gate.slope;
      } else {
        const Factor of_up = formula.of_up(up[i]);
        gate[i] = formula.gate_gradient(of_gate, of_up, upstream[i]);
        up[i] = formula.up_gradient(of_gate, of_up, upstream[i]);
      }
    }

    const int64_t offset = at.row * grad_stride + (at.column + step * at.stride) * F::kSpread;
    if constexpr (F::kLayout == Layout::kInterleaved) {
      float both[2 * N];
#pragma unroll
      for (int i = 0; i < N; ++i) both[2 * i] = gate[i], both[2 * i + 1] = up[i];
      MaskedVector<T, 2 * N>::store(both, grad_gate + offset, 2 * at.count(step));
    } else {
      if (grad_gate) MaskedVector<T, N>::store(gate, grad_gate + offset, at.count(step));
      if constexpr (F::kLayout == Layout::kPair) {
        if (grad_up) MaskedVector<T, N>::store(up, grad_up + offset, at.count(step));
      }
    }
  }
}

}  // namespace

void activate_backward(const Rows& gate, const Rows& up, const Rows& upstream, const Grads& grads,
                       const Options& options, Stream stream) {
  with_form(gate, up, options, [&](auto form) {
    using F = decltype(form);
    using T = typename F::T;
    Grid grid;
    const Work work = plan<F>(gate, up, options, is_contiguous(upstream), grid);
    T* grad_gate = static_cast<T*>(grads.gate);
    T* grad_up = has_halves(options) ? grad_gate + work.width : static_cast<T*>(grads.up);
    launch(gradient_kernel<F>, grid, stream, work, upstream, grad_gate, grad_up, gate.width,
           options);
  });
}

}  // namespace samebits::swiglu
