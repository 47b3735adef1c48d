// `sde_step`: one pass writes the mean and the next sample, and sums each tile's squared residuals.
// A second, small kernel adds a sample's tiles. Sampling and replay are the same kernel.
#include "coefficients.cuh"
#include "samebits/reduce.cuh"
#include "tile.cuh"

namespace samebits::sigma_h3 {
namespace {

constexpr int kLanes = 1024;  // running sums over a sample's tiles
constexpr double kHalfLogTwoPi = 0.9189385332046727;

// Grid: samples x tiles. A block writes one tile of the mean and the next sample, and its sum.
template <bool Dense>
__global__ void __launch_bounds__(kThreads)
    transition_kernel(Batch batch, Sde sde, SAMEBITS_IN_PLACE Rows sample,
                      SAMEBITS_IN_PLACE Rows velocity, SAMEBITS_IN_PLACE Rows given,
                      Transition out) {
  const Tile tile(batch);
  const Input<Dense> stored_x(sample, tile), stored_v(velocity, tile), stored_given(given, tile);
  const Gaussian gaussian(sde, tile.sample);
  Values mean, y;
  stored_x.to_floats(mean), stored_v.to_floats(y);
  for_each([&](int i) { mean[i] = gaussian.of_sample * mean[i] + gaussian.of_velocity * y[i]; });
  store({out.mean, Dtype::kFloat32}, tile, mean);

  stored_given.to_floats(y);
  if (out.drawn.data != nullptr) {
    for_each([&](int i) { y[i] = mean[i] + gaussian.std * y[i]; });
    store(out.drawn, tile, y);
    round_to(out.drawn.dtype, y);
  }

  float quads[kQuads];
#pragma unroll
  for (int q = 0; q < kQuads; ++q) {
    float squares[kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const float residual = y[q * kQuad + i] - mean[q * kQuad + i];
      squares[i] = residual * residual;
    }
    quads[q] = tree_sum(squares);
  }
  const float sum = block_tree_sum<kThreads>(tree_sum(quads));
  if (threadIdx.x == 0) out.tile_sums[blockIdx.x] = sum;
}

// Grid: samples. A block adds one sample's tiles, and writes its log-prob and deviation.
__global__ void __launch_bounds__(kThreads) logprob_kernel(Batch batch, Sde sde, Transition out) {
  constexpr int kMine = kLanes / kThreads;
  const int64_t tiles = ceil_div(batch.size, kTile);
  const float* sums = out.tile_sums + blockIdx.x * tiles;
  const Gaussian gaussian(sde, blockIdx.x);
  double lanes[kMine] = {};
#pragma unroll 4
  for (int64_t first = threadIdx.x; first < tiles; first += kLanes) {
#pragma unroll
    for (int i = 0; i < kMine; ++i) {
      lanes[i] += first + i * kThreads < tiles ? sums[first + i * kThreads] : 0.0f;
    }
  }
  const double total = block_tree_sum<kThreads>(tree_sum(lanes));
  if (threadIdx.x != 0) return;
  const double std = gaussian.std;
  const double misfit = total / (2.0 * batch.size * (std * std));
  out.logprob[blockIdx.x] = (0.0 - misfit) - (portable_log(std) + kHalfLogTwoPi);
  out.std[blockIdx.x] = gaussian.std;
}

// Grid: samples x tiles. A block writes one tile of each gradient that is wanted.
template <bool Dense>
__global__ void __launch_bounds__(kThreads)
    transition_backward_kernel(Batch batch, Sde sde, SAMEBITS_IN_PLACE Rows scored,
                               SAMEBITS_IN_PLACE Rows mean, SAMEBITS_IN_PLACE Rows grad_mean,
                               const float* grad_logprob, Output grad_sample,
                               Output grad_velocity) {
  const Tile tile(batch);
  const Input<Dense> stored_y(scored, tile), stored_mean(mean, tile), stored_grad(grad_mean, tile);
  const float upstream = grad_logprob ? grad_logprob[tile.sample] : 0.0f;
  const Gaussian gaussian(sde, tile.sample);
  const float pull = upstream / (static_cast<float>(batch.size) * (gaussian.std * gaussian.std));
  Values g, other;
  stored_y.to_floats(g), stored_mean.to_floats(other);
  for_each([&](int i) { g[i] = upstream == 0.0f ? 0.0f : pull * (g[i] - other[i]); });
  stored_grad.to_floats(other);
  for_each([&](int i) { g[i] += other[i]; });
  store_scaled(grad_sample, tile, gaussian.of_sample, g);
  store_scaled(grad_velocity, tile, gaussian.of_velocity, g);
}

}  // namespace

void transition(const Batch& batch, const Sde& sde, const Rows& sample, const Rows& velocity,
                const Rows& given, const Transition& out, Stream stream) {
  launch(batch.dense ? transition_kernel<true> : transition_kernel<false>, grid_of_tiles(batch),
         stream, batch, sde, sample, velocity, given, out);
  launch(logprob_kernel, {batch.samples, kThreads}, stream, batch, sde, out);
}

void transition_backward(const Batch& batch, const Sde& sde, const Rows& scored, const Rows& mean,
                         const Rows& grad_mean, const float* grad_logprob,
                         const Output& grad_sample, const Output& grad_velocity, Stream stream) {
  launch(batch.dense ? transition_backward_kernel<true> : transition_backward_kernel<false>,
         grid_of_tiles(batch), stream, batch, sde, scored, mean, grad_mean, grad_logprob,
         grad_sample, grad_velocity);
}

}  // namespace samebits::sigma_h3
