// `step` and `scale_noise`: copies with arithmetic on the way. Every kernel starts its loads before
// it looks up its sigmas, so that the two waits overlap.
#include "coefficients.cuh"
#include "tile.cuh"

namespace samebits::sigma_h3 {
namespace {

// The type that PyTorch gives to an operation on the two.
__device__ __forceinline__ Dtype promoted(Dtype a, Dtype b) { return a == b ? a : Dtype::kFloat32; }

// Grid: samples x tiles. A block writes one tile of the result.
// `second` is the velocity, or scale_noise's noise.
template <Form F, bool Dense>
__global__ void __launch_bounds__(kThreads)
    update_kernel(Batch batch, Rule rule, SAMEBITS_IN_PLACE Rows sample,
                  SAMEBITS_IN_PLACE Rows second, SAMEBITS_IN_PLACE Rows noise, Output out) {
  const Tile tile(batch);
  const Input<Dense> stored_x(sample, tile), stored_y(second, tile);
  const Input<Dense> stored_noise(noise, tile, F == Form::kStochastic);
  const Weights weights = weights_of(F, rule, tile.sample);
  const float reach = weights.reach, a = weights.a, b = weights.b;
  const Dtype common = promoted(sample.dtype, second.dtype);
  Values x, y;
  stored_x.to_floats(x), stored_y.to_floats(y);

  if constexpr (F == Form::kScaleNoise) {
    for_each([&](int i) { x[i] *= a, y[i] *= b; });
    round_to(sample.dtype, x);
    round_to(rule.timesteps.values ? common : second.dtype, y);
    for_each([&](int i) { x[i] += y[i]; });
  } else if constexpr (F == Form::kBlend) {
    for_each([&](int i) { y[i] *= reach; });
    round_to(common, y);
    for_each([&](int i) { y[i] += x[i]; });
    round_to(common, y);
    for_each([&](int i) { x[i] = a * x[i] + b * y[i]; });
  } else {
    for_each([&](int i) { x[i] += reach * y[i]; });
    if constexpr (F == Form::kStochastic) {
      stored_noise.to_floats(y);
      for_each([&](int i) { x[i] = a * x[i] + b * y[i]; });
    }
  }
  store(out, tile, x);
}

// Grid: samples x tiles. A block writes one tile of each gradient that is wanted.
template <bool Dense>
__global__ void __launch_bounds__(kThreads)
    update_backward_kernel(Batch batch, Rule rule, SAMEBITS_IN_PLACE Rows grad, Output grad_sample,
                           Output grad_velocity, Output grad_noise) {
  const Tile tile(batch);
  const Input<Dense> stored(grad, tile);
  const auto [reach, a, b] = weights_of(rule.form, rule, tile.sample);
  const bool blends = rule.form == Form::kBlend;
  Values g;
  stored.to_floats(g);
  store_scaled(grad_sample, tile, blends ? a + b : a, g);
  store_scaled(grad_velocity, tile, (blends ? b : a) * reach, g);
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
