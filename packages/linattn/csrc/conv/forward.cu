#include "channels.cuh"

namespace samebits::conv {
namespace {

constexpr int kMostTileTokens = 32;
constexpr int64_t kBlocksToFillGpu = 2048;

struct Tiling {
  int channel_tiles;
  int tile_tokens, token_tiles;  // in a row of the batch
};

__device__ __forceinline__ float fault_value(int fault) {
  return fault == kPadding ? 0.0f : CUDART_NAN_F;
}

// A sequence's first kHistory tokens, and its state. One thread both reads and replaces a channel's
// state, so that needs no barrier. Its N channels are a block apart, to suit any strides.
template <typename T, typename Weight, int N>
__device__ __forceinline__ void convolve_head(const Problem& problem, const State& state, T* output,
                                              int64_t index, int first_channel) {
  const bool continues =
      state.data &&
      (!state.has_initial_state || state.has_initial_state[index * state.has_initial_state_stride]);
  const auto exists = [&](int c) { return first_channel + c * kThreads < problem.channels; };
  const StoredTaps<Weight, N> stored(
      problem, [&](int c) { return exists(c) ? first_channel + c * kThreads : 0; });
  const Sequence sequence(problem, state, index);
  if (sequence.fault && problem.cu_seqlens.data) return;  // the tiles fill those tokens
  const int length = sequence.end - sequence.start, count = min(length, kHistory);
  const int64_t row = problem.cu_seqlens.data ? 0 : index;
  const T* x = static_cast<const T*>(problem.x.data) + row * problem.x.batch_stride +
               sequence.start * problem.x.token_stride + first_channel;
  T* newest = static_cast<T*>(state.data) + sequence.slot * state.slot_stride +
              (state.columns - 1) * state.column_stride + first_channel * state.channel_stride;
  const int columns = sequence.fault ? 0 : state.columns;
  output += (row * problem.length + sequence.start) * problem.channels + first_channel;

  Element<T> window[kMostTaps][N], next[N];  // the window is by lag
  // Calls `body` with each of the thread's elements of the state, and its twin in the window.
  const auto each_in_state = [&](auto&& body) {
    unrolled<N>([&](int c) {
      T* element = newest + c * kThreads * state.channel_stride;
      unrolled<kMostTaps>([&](int lag) {
        if (exists(c) && lag < columns) body(element, window[lag][c]);
        element -= state.column_stride;
      });
    });
  };
  const auto load_token = [&](int t, Element<T>(&values)[N]) {
    unrolled<N>([&](int c) {
      if (exists(c) && t < length) values[c].load(x + t * problem.x.token_stride + c * kThreads);
    });
  };
  load_token(0, next);
  if (continues) each_in_state([](const T* element, Element<T>& value) { value.load(element); });
  Taps taps[N];
  stored.to_floats(taps);

#pragma unroll 1
  for (int t = 0; t < count; ++t, output += problem.channels) {
    float y[N];
    unrolled<N>([&](int c) {
      unrolled<kHistory>([&](int i) { window[kHistory - i][c] = window[kHistory - i - 1][c]; });
      window[0][c] = next[c];
      y[c] = taps[c].sum(problem.width - 1, [&](int lag) { return window[lag][c].to_float(); });
    });
    load_token(t + 1, next);
    if (problem.silu) unrolled<N>([&](int c) { y[c] = silu(y[c]); });
    unrolled<N>([&](int c) {
      if (exists(c)) output[c * kThreads] = sequence.fault ? fault_value(sequence.fault) : y[c];
    });
  }
  if (columns == 0) return;
  if (length > kHistory)
    unrolled<kMostTaps>([&](int lag) { load_token(length - 1 - lag, window[lag]); });
  each_in_state([](T* element, Element<T> value) { value.store(element); });
}

// A tile of tokens, without those that the heads have. A thread slides a window over N channels.
template <typename T, typename Weight, int N>
__device__ __forceinline__ void convolve_tile(const Problem& problem, const State& state, T* output,
                                              int64_t row, int first, int count, int channel) {
  __shared__ Reaches reaches[kMostTileTokens / kStep];
  const bool exists = channel < problem.channels;
  TokenReader<T, N> reader(problem.x, row, first - kHistory, exists ? first + count : 0, channel);
  Channels<T, N> history[kHistory] = {}, loaded[kStep] = {};
  reader.read(history), reader.read(loaded);
  const StoredTaps<Weight, N> stored(problem, [&](int c) { return exists ? channel + c : 0; });
  if (threadIdx.x < kMostTileTokens) {
    // A reach of 0 marks a token as another block's.
    reinterpret_cast<int8_t*>(reaches)[threadIdx.x] =
        threadIdx.x < count ? reach_of(problem, state, row, first + threadIdx.x) : 0;
  }
  __syncthreads();
  if (!exists) return;

  Taps taps[N];
  stored.to_floats(taps);
  float window[kHistory + kStep][N];
  unrolled<kHistory>([&](int i) { history[i].to_floats(window[i]); });
  output += (row * problem.length + first) * problem.channels + channel;

  // `usual` is true at compile time for four taps, SiLU and no sequence's start.
  const auto step = [&](auto is_usual, Reaches reach) {
    constexpr bool usual = decltype(is_usual)::value;
    unrolled<kStep>([&](int t) {
      if (!usual && reach[t] >= 0 && reach[t] < kHistory) return;
      float y[N];
      unrolled<N>([&](int c) {
        y[c] = taps[c].sum(usual ? kHistory : problem.width - 1,
                           [&](int lag) { return window[kHistory + t - lag][c]; });
      });
      if (usual || problem.silu) unrolled<N>([&](int c) { y[c] = silu(y[c]); });
      if (!usual && reach[t] < 0) {
        unrolled<N>([&](int c) { y[c] = fault_value(reach[t]); });
      }
      Channels<T, N>::store(y, output + int64_t{t} * problem.channels);
    });
  };
  const bool usual_options = problem.width == kMostTaps && problem.silu;
#pragma unroll 1
  for (int done = 0; done < count; done += kStep) {
    unrolled<kStep>([&](int t) { loaded[t].to_floats(window[kHistory + t]); });
    reader.read(loaded);
    const Reaches reach = reaches[done / kStep];
    usual_options&& reach.all_full() ? step(std::true_type{}, reach)
                                     : step(std::false_type{}, reach);
    unrolled<kHistory>(
        [&](int i) { unrolled<N>([&](int c) { window[i][c] = window[kStep + i][c]; }); });
    output += int64_t{kStep} * problem.channels;
  }
}

// Grid: (the sequences' heads, then the rows' tiles of tokens) x tiles of channels.
template <typename T, typename Weight, int N>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 6 : 5)
    forward_kernel(Problem problem, State state, T* output, Tiling tiling) {
  const unsigned job = blockIdx.x / tiling.channel_tiles;
  const int first_channel = (blockIdx.x - job * tiling.channel_tiles) * kThreads * N;
  if (job < problem.sequences) {
    return convolve_head<T, Weight, N>(problem, state, output, job, first_channel + threadIdx.x);
  }
  const unsigned tile = job - problem.sequences, row = tile / tiling.token_tiles;
  const int first = (tile - row * tiling.token_tiles) * tiling.tile_tokens;
  convolve_tile<T, Weight, N>(problem, state, output, row, first,
                              min(tiling.tile_tokens, problem.length - first),
                              first_channel + threadIdx.x * N);
}

}  // namespace

void convolve(const Problem& problem, const State& state, void* output, Stream stream) {
  with_format(problem, Tokens{}, [&](auto element, auto weight, auto channels) {
    using T = decltype(element);
    Tiling tiling{static_cast<int>(ceil_div(problem.channels, kThreads * channels))};
    const int64_t tokens = problem.batch * problem.length;
    tiling.tile_tokens = kMostTileTokens;
    while (tiling.tile_tokens > kStep &&
           tokens / tiling.tile_tokens * tiling.channel_tiles < kBlocksToFillGpu) {
      tiling.tile_tokens /= 2;
    }
    // Else each row is one head.
    if (problem.length > kHistory || problem.cu_seqlens.data) {
      tiling.token_tiles = ceil_div(problem.length, tiling.tile_tokens);
    }
    const int64_t jobs = problem.sequences + problem.batch * tiling.token_tiles;
    launch(forward_kernel<T, decltype(weight), channels>, {jobs * tiling.channel_tiles, kThreads},
           stream, problem, state, static_cast<T*>(output), tiling);
  });
}

}  // namespace samebits::conv
