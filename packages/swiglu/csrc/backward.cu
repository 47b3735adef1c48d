// Backward recomputes the sigmoid, which costs less than reading it.
#include "elements.cuh"
#include "plan.cuh"

namespace samebits::swiglu {
namespace {

// Grid: row blocks x column tiles. Each thread loads its vectors of gate, up and grad_output, and
// stores the gradients whose pointers aren't null. Threads don't communicate.
template <typename Traits>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(Tiling tiling, Rows grad_output_rows, typename Traits::T* grad_gate,
                    typename Traits::T* grad_up, int64_t grad_stride, Options options) {
  using T = typename Traits::T;
  using Result = typename Traits::Result;
  constexpr int N = Traits::kVector;
  const ThreadTile<Traits> thread(tiling);
  if (thread.remaining <= 0) return;
  const Result* source = row_start<const Result>(grad_output_rows, thread.row) + thread.column;
  const InputFragment<Traits> inputs(tiling, thread);
  MaskedVector<Result, N> grad_outputs[Traits::kSteps];
#pragma unroll
  for (int step = 0; step < Traits::kSteps; ++step) {
    grad_outputs[step].load(source + step * thread.stride, thread.count(step));
  }
  const Formula<T, Traits::kVariant, Traits::kEager> formula(options);

#pragma unroll
  for (int step = 0; step < Traits::kSteps; ++step) {
    float gate[N], up[N], grad_output[N];
    inputs.to_floats(step, gate, up);
    grad_outputs[step].to_floats(grad_output);
#pragma unroll
    for (int i = 0; i < N; ++i) {  // overwrites gate and up with their gradients
      const Factor gate_factor = formula.gate_factor(gate[i]);
      if constexpr (Traits::kLayout == Layout::kGateOnly) {
        gate[i] = grad_output[i] * gate_factor.slope;
      } else {
        const Factor up_factor = formula.up_factor(up[i]);
        gate[i] = formula.gate_gradient(gate_factor, up_factor, grad_output[i]);
        up[i] = formula.up_gradient(gate_factor, up_factor, grad_output[i]);
      }
    }

    const int64_t offset = thread.row * grad_stride +
                           (thread.column + step * thread.stride) * Traits::kColumnsPerResult;
    if constexpr (Traits::kLayout == Layout::kInterleaved) {
      float both[2 * N];
#pragma unroll
      for (int i = 0; i < N; ++i) both[2 * i] = gate[i], both[2 * i + 1] = up[i];
      MaskedVector<T, 2 * N>::store(both, grad_gate + offset, 2 * thread.count(step));
    } else {
      if (grad_gate) MaskedVector<T, N>::store(gate, grad_gate + offset, thread.count(step));
      if constexpr (Traits::kLayout == Layout::kPair) {
        if (grad_up) MaskedVector<T, N>::store(up, grad_up + offset, thread.count(step));
      }
    }
  }
}

}  // namespace

void activate_backward(const Rows& gate, const Rows& up, const Rows& grad_output,
                       const Grads& grads, const Options& options, Stream stream) {
  with_traits(gate, up, options, [&](auto traits) {
    using Traits = decltype(traits);
    using T = typename Traits::T;
    Grid grid;
    const Tiling tiling = plan<Traits>(gate, up, options, is_contiguous(grad_output), grid);
    T* grad_gate = static_cast<T*>(grads.gate);
    T* grad_up = has_halves(options) ? grad_gate + tiling.width : static_cast<T*>(grads.up);
    launch(backward_kernel<Traits>, grid, stream, tiling, grad_output, grad_gate, grad_up,
           gate.width, options);
  });
}

}  // namespace samebits::swiglu
