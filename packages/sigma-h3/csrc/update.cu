// `step` and `scale_noise`: element-wise and memory-bound. Each kernel issues its loads before it
// looks up its sigmas, so that the two latencies overlap.
#include "coefficients.cuh"
#include "tile.cuh"

namespace samebits::sigma_h3 {
namespace {

// PyTorch's type promotion.
__device__ __forceinline__ Dtype promoted(Dtype a, Dtype b) { return a == b ? a : Dtype::kFloat32; }

// Grid: samples x tiles. Each thread loads its values of the inputs, and stores the results.
// `second` is the velocity, or scale_noise's noise.
template <Form F, bool Dense>
__global__ void __launch_bounds__(kThreads)
    update_kernel(Batch batch, Rule rule, const __grid_constant__ Rows sample,
                  const __grid_constant__ Rows second, const __grid_constant__ Rows noise,
                  Output out) {
  const Tile tile(batch);
  const InputFragment<Dense> raw_x(sample, tile), raw_y(second, tile);
  const InputFragment<Dense> raw_noise(noise, tile, F == Form::kStochastic);
  const Weights weights = step_weights(F, rule, tile.sample);
  const float dt = weights.dt, a = weights.a, b = weights.b;
  const Dtype common = promoted(sample.dtype, second.dtype);
  Fragment x, y;
  raw_x.to_floats(x), raw_y.to_floats(y);

  if constexpr (F == Form::kScaleNoise) {
    each_value([&](int i) { x[i] *= a, y[i] *= b; });
    round_to(sample.dtype, x);
    round_to(rule.timesteps.values ? common : second.dtype, y);
    each_value([&](int i) { x[i] += y[i]; });
  } else if constexpr (F == Form::kBlend) {
    each_value([&](int i) { y[i] *= dt; });
    round_to(common, y);
    each_value([&](int i) { y[i] += x[i]; });
    round_to(common, y);
    each_value([&](int i) { x[i] = a * x[i] + b * y[i]; });
  } else {
    each_value([&](int i) { x[i] += dt * y[i]; });
    if constexpr (F == Form::kStochastic) {
      raw_noise.to_floats(y);
      each_value([&](int i) { x[i] = a * x[i] + b * y[i]; });
    }
  }
  store(out, tile, x);
}

// Grid: samples x tiles. Each gradient is a multiple of the upstream one, which a thread loads
// once.
template <bool Dense>
__global__ void __launch_bounds__(kThreads)
    update_backward_kernel(Batch batch, Rule rule, const __grid_constant__ Rows grad,
                           Output grad_sample, Output grad_velocity, Output grad_noise) {
  const Tile tile(batch);
  const InputFragment<Dense> stored(grad, tile);
  const auto [dt, a, b] = step_weights(rule.form, rule, tile.sample);
  const bool blends = rule.form == Form::kBlend;
  Fragment g;
  stored.to_floats(g);
  store_scaled(grad_sample, tile, blends ? a + b : a, g);
  store_scaled(grad_velocity, tile, (blends ? b : a) * dt, g);
  store_scaled(grad_noise, tile, b, g);
}

template <bool Dense>
auto update_kernel_for(Form form) {
  switch (form) {
    case Form::kBlend:
      return update_kernel<Form::kBlend, Dense>;
    case Form::kVelocity:
      return update_kernel<Form::kVelocity, Dense>;
    case Form::kStochastic:
      return update_kernel<Form::kStochastic, Dense>;
    default:
      return update_kernel<Form::kScaleNoise, Dense>;
  }
}

}  // namespace

void update(const Batch& batch, const Rule& rule, const Rows& sample, const Rows& velocity,
            const Rows& noise, const Output& out, Stream stream) {
  const Rows& second = rule.form == Form::kScaleNoise ? noise : velocity;
  launch(batch.dense ? update_kernel_for<true>(rule.form) : update_kernel_for<false>(rule.form),
         grid_of_tiles(batch), stream, batch, rule, sample, second, noise, out);
}

void update_backward(const Batch& batch, const Rule& rule, const Rows& grad,
                     const Output& grad_sample, const Output& grad_velocity,
                     const Output& grad_noise, Stream stream) {
  launch(batch.dense ? update_backward_kernel<true> : update_backward_kernel<false>,
         grid_of_tiles(batch), stream, batch, rule, grad, grad_sample, grad_velocity, grad_noise);
}

}  // namespace samebits::sigma_h3
