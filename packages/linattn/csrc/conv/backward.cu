#include "channels.cuh"
#include "samebits/reduce.cuh"

namespace samebits::conv {
namespace {

constexpr int kSums = kMostTaps + 1;  // by lag, then the bias
constexpr int kThreadsToFillGpu = 1 << 17;

// Grid: rows x tiles of kGradientTile tokens x tiles of channels. A thread walks N channels through
// the tile. It recomputes each token's sum, and adds that sum's gradient to the gradients of the
// window's inputs and of the taps. One more step, into the next tile, completes the last inputs'.
template <typename T, typename Weight, int N>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 4 : 3)
    backward_kernel(Problem problem, Tokens upstream, Grads grads, int channel_tiles,
                    int token_tiles) {
  __shared__ Reaches reaches[kGradientTile / kStep + 1];
  const unsigned tile = blockIdx.x / channel_tiles, row = tile / token_tiles;
  const int channel = ((blockIdx.x - tile * channel_tiles) * kThreads + threadIdx.x) * N;
  const int first = (tile - row * token_tiles) * kGradientTile;
  const int count = min(kGradientTile, problem.length - first);
  const bool exists = channel < problem.channels;
  const int end = exists ? min(first + count + kHistory, problem.length) : 0;

  TokenReader<T, N> x_reader(problem.x, row, first - kHistory, end, channel);
  TokenReader<T, N> upstream_reader(upstream, row, first, end, channel);
  Channels<T, N> history[kHistory] = {}, x_loaded[kStep] = {}, upstream_loaded[kStep] = {};
  x_reader.read(history), x_reader.read(x_loaded), upstream_reader.read(upstream_loaded);
  const StoredTaps<Weight, N> stored(problem, [&](int c) { return exists ? channel + c : 0; });
  for (int t = threadIdx.x; t < kGradientTile + kStep; t += kThreads) {
    reinterpret_cast<int8_t*>(reaches)[t] =
        min(reach_of(problem, State{}, row, first + t), problem.width - 1);
  }
  __syncthreads();
  if (!exists) return;

  Taps taps[N];
  stored.to_floats(taps);
  // Entry kHistory + t of both windows is the step's token t.
  float window[kHistory + kStep][N], grad_window[kHistory + kStep][N] = {}, sums[kSums][N] = {};
  unrolled<kHistory>([&](int i) { history[i].to_floats(window[i]); });
  T* grad_x = static_cast<T*>(grads.x) +
              (int64_t{row} * problem.length + first - kHistory) * problem.channels + channel;

  const bool usual_options = problem.silu && grads.x;
#pragma unroll 1
  for (int done = 0; done < count + kHistory; done += kStep) {
    Channels<T, N> gradients[kStep];
    unrolled<kStep>([&](int t) {
      x_loaded[t].to_floats(window[kHistory + t]);
      gradients[t] = upstream_loaded[t];
    });
    x_reader.read(x_loaded), upstream_reader.read(upstream_loaded);
    const Reaches step_reaches = reaches[done / kStep];
    const bool own = done < kGradientTile;

    // `usual` is true at compile time for four taps, SiLU, and no edge of a sequence or the tile.
    const auto step = [&](auto is_usual) {
      constexpr bool usual = decltype(is_usual)::value;
      unrolled<kStep>([&](int t) {
        const int now = kHistory + t;
        const bool broken = !usual && step_reaches[t] == kBroken;
        const int reach = usual ? kHistory : broken ? 0 : step_reaches[t];
        float grad[N];
        gradients[t].to_floats(grad);
        if (usual || problem.silu) {
          unrolled<N>([&](int c) {
            const float z = taps[c].sum(reach, [&](int lag) { return window[now - lag][c]; });
            grad[c] *= sigmoid_of(z).slope();
          });
        }
        unrolled<N>([&](int c) {
          if (broken) grad[c] = CUDART_NAN_F;
          grad_window[now][c] = 0.0f;
          unrolled<kMostTaps>([&](int lag) {
            if (lag > reach) return;
            grad_window[now - lag][c] =
                fmaf(taps[c].by_lag[lag], grad[c], grad_window[now - lag][c]);
            if (usual || own) sums[lag][c] = fmaf(window[now - lag][c], grad[c], sums[lag][c]);
          });
          if (usual || (own && reach >= 0)) sums[kMostTaps][c] += grad[c];
        });
        if (usual || (grads.x && static_cast<unsigned>(done + t - kHistory) < count)) {
          Channels<T, N>::store(grad_window[t], grad_x + int64_t{t} * problem.channels);
        }
      });
    };
    const bool inside = step_reaches.all_full() && done > 0 && own;
    usual_options&& inside ? step(std::true_type{}) : step(std::false_type{});
    unrolled<kHistory>([&](int i) {
      unrolled<N>([&](int c) {
        window[i][c] = window[kStep + i][c], grad_window[i][c] = grad_window[kStep + i][c];
      });
    });
    grad_x += int64_t{kStep} * problem.channels;
  }

  if (grads.partial_sums == nullptr) return;
  unrolled<kSums>([&](int s) {
    float* target = grads.partial_sums + (int64_t{tile} * kSums + s) * problem.channels + channel;
    Channels<float, N>::store(sums[s], target);
  });
}

// Grid: a block for each 32 of the sums. Warp w adds the tiles w, w + kFoldLanes and so on.
template <typename Weight>
__global__ void __launch_bounds__(kFoldLanes* kWarp)
    fold_kernel(Grads grads, int64_t tiles, int channels, int width) {
  __shared__ float by_warp[kFoldLanes][kWarp];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int64_t columns = int64_t{kSums} * channels, column = int64_t{blockIdx.x} * kWarp + lane;
  float sum = 0.0f;
  if (column < columns) {
#pragma unroll 8
    for (int64_t tile = warp; tile < tiles; tile += kFoldLanes) {
      sum += grads.partial_sums[tile * columns + column];
    }
  }
  by_warp[warp][lane] = sum;
  __syncthreads();
  if (warp > 0 || column >= columns) return;
  float values[kFoldLanes];
  unrolled<kFoldLanes>([&](int w) { values[w] = by_warp[w][lane]; });
  const Weight total = tree_sum(values);
  const int64_t lag = column / channels, channel = column - lag * channels;
  if (lag == kMostTaps && grads.bias) static_cast<Weight*>(grads.bias)[channel] = total;
  if (lag < width && grads.weight) {
    static_cast<Weight*>(grads.weight)[channel * width + width - 1 - lag] = total;
  }
}

}  // namespace

void convolve_backward(const Problem& problem, const Tokens& upstream, const Grads& grads,
                       Stream stream) {
  const int token_tiles = ceil_div(problem.length, kGradientTile);
  const int64_t tiles = problem.batch * token_tiles;
  with_format(
      problem, upstream, tiles * problem.channels > kThreadsToFillGpu,
      [&](auto element, auto weight, auto channels) {
        using Weight = decltype(weight);
        const int channel_tiles = ceil_div(problem.channels, kThreads * channels);
        launch(backward_kernel<decltype(element), Weight, channels>,
               {tiles * channel_tiles, kThreads}, stream, problem, upstream, grads, channel_tiles,
               token_tiles);
        if (grads.partial_sums == nullptr) return;
        const Grid grid{ceil_div(int64_t{kSums} * problem.channels, kWarp), kFoldLanes * kWarp};
        launch(fold_kernel<Weight>, grid, stream, grads, tiles, problem.channels, problem.width);
      });
}

}  // namespace samebits::conv
