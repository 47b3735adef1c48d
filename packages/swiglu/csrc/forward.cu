#include "elements.cuh"
#include "plan.cuh"

namespace samebits::swiglu {
namespace {

// Grid: bands of rows x tiles. A block writes one tile of the result.
template <typename F>
__global__ void __launch_bounds__(kThreads)
    activate_kernel(Work work, typename F::Result* result, Options options) {
  const Position<F> at(work);
  if (at.remaining <= 0) return;
  const Inputs<F> inputs(work, at);
  const Formula<typename F::T, F::kVariant, F::kEager> formula(options);
  result += at.row * work.width + at.column;

#pragma unroll
  for (int step = 0; step < F::kSteps; ++step) {
    float gate[F::kSpan], up[F::kSpan], values[F::kSpan];
    inputs.to_floats(step, gate, up);
#pragma unroll
    for (int i = 0; i < F::kSpan; ++i) {
      values[i] = formula.of_gate(gate[i]).value;
      if constexpr (F::kLayout != Layout::kGateOnly) values[i] *= formula.of_up(up[i]).value;
    }
    MaskedVector<typename F::Result, F::kSpan>::store(values, result + step * at.stride,
                                                      at.count(step));
  }
}

}  // namespace

void activate(const Rows& gate, const Rows& up, void* result, const Options& options,
              Stream stream) {
  with_form(gate, up, options, [&](auto form) {
    using F = decltype(form);
    Grid grid;
    const Work work = plan<F>(gate, up, options, true, grid);
    launch(activate_kernel<F>, grid, stream, work, static_cast<typename F::Result*>(result),
           options);
  });
}

}  // namespace samebits::swiglu
