#include "channels.cuh"
#include "samebits/reduce.cuh"

namespace samebits::conv {
namespace {

constexpr int kSums = kMostTaps + 1;  // by lag, then the bias
constexpr int kStages = 2;
constexpr int kFoldColumns = 4;  // in a thread

// Grid: rows x tiles of kGradientTile tokens x tiles of channels. A thread walks N channels through
// the tile. It recomputes each token's sum, and adds that sum's gradient to the gradients of the
// window's inputs and of the taps. One more step, into the next tile, completes the last inputs'.
template <typename T, typename Weight, int N>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 4 : 3)
    backward_kernel(Problem problem, Tokens upstream, Grads grads, int channel_tiles,
                    int token_tiles) {
  __shared__ Reaches reaches[kGradientTile / kStep + 1];
  // The next step's loads land here: in registers, the compiler would start them too late.
  __shared__ Channels<T, N> x_ring[kStages][kStep][kThreads],
      upstream_ring[kStages][kStep][kThreads];
  const unsigned tile = blockIdx.x / channel_tiles, row = tile / token_tiles;
  const int channel = ((blockIdx.x - tile * channel_tiles) * kThreads + threadIdx.x) * N;
  const int first = (tile - row * token_tiles) * kGradientTile;
  const int count = min(kGradientTile, problem.length - first);
  const bool exists = channel < problem.channels;
  const int end = exists ? min(first + count + kHistory, problem.length) : 0;

  TokenReader<T, N> x_reader(problem.x, row, first - kHistory, end, channel);
  TokenReader<T, N> upstream_reader(upstream, row, first, end, channel);
  Channels<T, N> history[kHistory] = {};
  x_reader.read(history);
  const auto fetch = [&](int stage) {
    x_reader.fetch(x_ring[stage]), upstream_reader.fetch(upstream_ring[stage]);
    sm90::cp_async_commit();
  };
  unrolled<kStages - 1>(fetch);
  const StoredTaps<Weight, N> stored(problem, [&](int c) { return exists ? channel + c : 0; });
  for (int t = threadIdx.x; t < kGradientTile + kStep; t += kThreads) {
    reinterpret_cast<int8_t*>(reaches)[t] =
        min(reach_of(problem, State{}, row, first + t), problem.width - 1);
  }
  __syncthreads();
  if (!exists) return sm90::cp_async_wait<0>();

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
    const unsigned stage = unsigned(done) / kStep % kStages;
    fetch((stage + kStages - 1) % kStages);
    sm90::cp_async_wait<kStages - 1>();
    const Reaches step_reaches = reaches[done / kStep];
    const bool own = done < kGradientTile;

    // `usual` is true at compile time for four taps, SiLU, and whole windows in this tile.
    const auto step = [&](auto is_usual) {
      constexpr bool usual = decltype(is_usual)::value;
      unrolled<kStep>([&](int t) {
        const int now = kHistory + t;
        const bool broken = !usual && step_reaches[t] == kBroken;
        const int reach = usual ? kHistory : broken ? 0 : step_reaches[t];
        float grad[N];
        Channels<T, N>(x_ring[stage][t][threadIdx.x]).to_floats(window[now]);
        Channels<T, N>(upstream_ring[stage][t][threadIdx.x]).to_floats(grad);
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
        const int completed = done + t - kHistory;
        if (completed >= 0 && (usual || (grads.x && completed < count))) {
          Channels<T, N>::store(grad_window[t], grad_x + int64_t{t} * problem.channels);
        }
      });
    };
    if (usual_options && step_reaches.all_full() && own) {
      step(std::true_type{});
    } else {
      step(std::false_type{});
    }
    unrolled<kHistory>([&](int i) {
      unrolled<N>([&](int c) {
        window[i][c] = window[kStep + i][c], grad_window[i][c] = grad_window[kStep + i][c];
      });
    });
    grad_x += int64_t{kStep} * problem.channels;
  }

  sm90::cp_async_wait<0>();
  if (grads.partial_sums == nullptr) return;
  unrolled<kSums>([&](int s) {
    if (s == kMostTaps && !grads.bias) return;
    float* target = grads.partial_sums + (int64_t{tile} * kSums + s) * problem.channels + channel;
    Channels<float, N>::store(sums[s], target);
  });
}

// Grid: blocks of the first `wanted` sums. Warp w adds the tiles w, w + kFoldLanes and so on.
template <typename Weight>
__global__ void __launch_bounds__(kFoldLanes* kWarp)
    fold_kernel(Grads grads, int64_t tiles, int64_t wanted, int channels, int width) {
  __shared__ float by_warp[kFoldLanes][kFoldColumns * kWarp];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int64_t first = int64_t{blockIdx.x} * kFoldColumns * kWarp, column = first + threadIdx.x;
  float sums[kFoldColumns] = {};
#pragma unroll 4
  for (int64_t tile = warp; tile < tiles; tile += kFoldLanes) {
    const float* row = grads.partial_sums + tile * kSums * channels;
    unrolled<kFoldColumns>(
        [&](int i) { sums[i] += row[min(first + i * kWarp + lane, wanted - 1)]; });
  }
  unrolled<kFoldColumns>([&](int i) { by_warp[warp][i * kWarp + lane] = sums[i]; });
  __syncthreads();
  if (warp >= kFoldColumns || column >= wanted) return;
  float values[kFoldLanes];
  unrolled<kFoldLanes>([&](int w) { values[w] = by_warp[w][threadIdx.x]; });
  const Weight total = tree_sum(values);
  const int64_t lag = column / channels, channel = column - lag * channels;
  if (lag == kMostTaps) static_cast<Weight*>(grads.bias)[channel] = total;
  if (lag < width && grads.weight) {
    static_cast<Weight*>(grads.weight)[channel * width + width - 1 - lag] = total;
  }
}

}  // namespace

void convolve_backward(const Problem& problem, const Tokens& upstream, const Grads& grads,
                       Stream stream) {
  const int token_tiles = ceil_div(problem.length, kGradientTile);
  const int64_t tiles = problem.batch * token_tiles;
  with_format(problem, upstream, [&](auto element, auto weight, auto channels) {
    using Weight = decltype(weight);
    const int channel_tiles = ceil_div(problem.channels, kThreads * channels);
    launch(backward_kernel<decltype(element), Weight, channels>, {tiles * channel_tiles, kThreads},
           stream, problem, upstream, grads, channel_tiles, token_tiles);
    if (grads.partial_sums == nullptr) return;
    const int64_t wanted = int64_t{grads.bias ? kSums : problem.width} * problem.channels;
    launch(fold_kernel<Weight>, {ceil_div(wanted, kFoldColumns * kWarp), kFoldLanes * kWarp},
           stream, grads, tiles, wanted, problem.channels, problem.width);
  });
}

}  // namespace samebits::conv
