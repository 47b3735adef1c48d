// `sde_step`: one pass writes the mean and the next sample, and sums each tile's squared residuals.
// A second, small kernel adds a sample's tiles. Sampling and replay are the same kernel.
#include "coefficients.cuh"
#include "samebits/reduce.cuh"
#include "tile.cuh"

namespace samebits::sigma_h3 {
namespace {

constexpr int kLanes = 1024;  // the contract's interleaved sums over a sample's tiles
constexpr double kHalfLogTwoPi = 0.9189385332046727;

// Grid: samples x tiles. Each thread stores its values of the mean and, when sampling, of the next
// sample. The block then sums (next - mean)^2. `given` is the noise, or in a replay the next
// sample.
template <bool Dense, bool Cps>
__global__ void __launch_bounds__(kThreads)
    transition_kernel(Batch batch, Sde sde, const __grid_constant__ Rows sample,
                      const __grid_constant__ Rows velocity, const __grid_constant__ Rows given,
                      Transition out) {
  const Tile tile(batch);
  const InputFragment<Dense> raw_x(sample, tile), raw_v(velocity, tile), raw_given(given, tile);
  const Gaussian<Cps> gaussian(sde, tile.sample);
  Fragment mean, y;
  raw_x.to_floats(mean), raw_v.to_floats(y);
  each_value(
      [&](int i) { mean[i] = gaussian.sample_coeff * mean[i] + gaussian.velocity_coeff * y[i]; });
  store({out.mean, Dtype::kFloat32}, tile, mean);

  raw_given.to_floats(y);
  if (out.drawn.data != nullptr) {
    each_value([&](int i) { y[i] = mean[i] + gaussian.std * y[i]; });
    store(out.drawn, tile, y);
    round_to(out.drawn.dtype, y);
  }

  float vector_sums[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    float squares[kVector];
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const float residual = y[v * kVector + i] - mean[v * kVector + i];
      squares[i] = residual * residual;
    }
    vector_sums[v] = tree_sum(squares);
  }
  const float sum = block_tree_sum<kThreads>(tree_sum(vector_sums));
  if (threadIdx.x == 0) out.tile_sums[blockIdx.x] = sum;
}

// Grid: one block a sample. It adds the tiles' sums in float64, and thread 0 stores the log-prob
// and the standard deviation.
template <bool Cps>
__global__ void __launch_bounds__(kThreads) logprob_kernel(Batch batch, Sde sde, Transition out) {
  constexpr int kLanesPerThread = kLanes / kThreads;
  const int64_t tiles = ceil_div(batch.size, kTile);
  const float* sums = out.tile_sums + blockIdx.x * tiles;
  const Gaussian<Cps> gaussian(sde, blockIdx.x);
  double lanes[kLanesPerThread] = {};
#pragma unroll 4
  for (int64_t first = threadIdx.x; first < tiles; first += kLanes) {
#pragma unroll
    for (int i = 0; i < kLanesPerThread; ++i) {
      lanes[i] += first + i * kThreads < tiles ? sums[first + i * kThreads] : 0.0f;
    }
  }
  const double total = block_tree_sum<kThreads>(tree_sum(lanes));
  if (threadIdx.x != 0) return;
  const double std = gaussian.std;
  const double quadratic = total / (2.0 * batch.size * (std * std));
  out.logprob[blockIdx.x] = (0.0 - quadratic) - (portable_log(std) + kHalfLogTwoPi);
  out.std[blockIdx.x] = gaussian.std;
}

// Grid: samples x tiles. Each thread computes g, the mean's whole gradient, for its values, and
// stores the multiples of it that are the sample's and the velocity's gradients.
template <bool Dense, bool Cps>
__global__ void __launch_bounds__(kThreads)
    transition_backward_kernel(Batch batch, Sde sde, const __grid_constant__ Rows next_sample,
                               const __grid_constant__ Rows mean,
                               const __grid_constant__ Rows grad_mean, const float* grad_logprob,
                               Output grad_sample, Output grad_velocity) {
  const Tile tile(batch);
  const InputFragment<Dense> raw_y(next_sample, tile), raw_mean(mean, tile),
      raw_grad(grad_mean, tile);
  const float grad = grad_logprob ? grad_logprob[tile.sample] : 0.0f;
  const Gaussian<Cps> gaussian(sde, tile.sample);
  const float residual_coeff =
      grad / (static_cast<float>(batch.size) * (gaussian.std * gaussian.std));
  Fragment g, operand;
  raw_y.to_floats(g), raw_mean.to_floats(operand);
  each_value([&](int i) { g[i] = grad == 0.0f ? 0.0f : residual_coeff * (g[i] - operand[i]); });
  raw_grad.to_floats(operand);
  each_value([&](int i) { g[i] += operand[i]; });
  store_scaled(grad_sample, tile, gaussian.sample_coeff, g);
  store_scaled(grad_velocity, tile, gaussian.velocity_coeff, g);
}

}  // namespace

void transition(const Batch& batch, const Sde& sde, const Rows& sample, const Rows& velocity,
                const Rows& given, const Transition& out, Stream stream) {
  const bool cps = sde.kind == Kind::kCps;
  const auto dense = cps ? transition_kernel<true, true> : transition_kernel<true, false>;
  const auto strided = cps ? transition_kernel<false, true> : transition_kernel<false, false>;
  launch(batch.dense ? dense : strided, grid_of_tiles(batch), stream, batch, sde, sample, velocity,
         given, out);
  launch(cps ? logprob_kernel<true> : logprob_kernel<false>, {batch.samples, kThreads}, stream,
         batch, sde, out);
}

void transition_backward(const Batch& batch, const Sde& sde, const Rows& next_sample,
                         const Rows& mean, const Rows& grad_mean, const float* grad_logprob,
                         const Output& grad_sample, const Output& grad_velocity, Stream stream) {
  const bool cps = sde.kind == Kind::kCps;
  const auto dense =
      cps ? transition_backward_kernel<true, true> : transition_backward_kernel<true, false>;
  const auto strided =
      cps ? transition_backward_kernel<false, true> : transition_backward_kernel<false, false>;
  launch(batch.dense ? dense : strided, grid_of_tiles(batch), stream, batch, sde, next_sample, mean,
         grad_mean, grad_logprob, grad_sample, grad_velocity);
}

}  // namespace samebits::sigma_h3
