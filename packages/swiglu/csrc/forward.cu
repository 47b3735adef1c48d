#include "elements.cuh"
#include "plan.cuh"

namespace samebits::swiglu {
namespace {

// Grid: row blocks x column tiles. Each thread loads its vectors of gate and up, and stores the
// results. Threads don't communicate.
template <typename Traits>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(Tiling tiling, typename Traits::Result* result, Options options) {
  const ThreadTile<Traits> thread(tiling);
  if (thread.remaining <= 0) return;
  const InputFragment<Traits> inputs(tiling, thread);
  const Formula<typename Traits::T, Traits::kVariant, Traits::kEager> formula(options);
  result += thread.row * tiling.width + thread.column;

#pragma unroll
  for (int step = 0; step < Traits::kSteps; ++step) {
    float gate[Traits::kVector], up[Traits::kVector], values[Traits::kVector];
    inputs.to_floats(step, gate, up);
#pragma unroll
    for (int i = 0; i < Traits::kVector; ++i) {
      values[i] = formula.gate_factor(gate[i]).value;
      if constexpr (Traits::kLayout != Layout::kGateOnly)
        values[i] *= formula.up_factor(up[i]).value;
    }
    MaskedVector<typename Traits::Result, Traits::kVector>::store(
        values, result + step * thread.stride, thread.count(step));
  }
}

}  // namespace

void activate(const Rows& gate, const Rows& up, void* result, const Options& options,
              Stream stream) {
  with_traits(gate, up, options, [&](auto traits) {
    using Traits = decltype(traits);
    Grid grid;
    const Tiling tiling = plan<Traits>(gate, up, options, true, grid);
    launch(forward_kernel<Traits>, grid, stream, tiling,
           static_cast<typename Traits::Result*>(result), options);
  });
}

}  // namespace samebits::swiglu
