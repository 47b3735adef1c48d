// Forward reads the logits once and is only just memory-bound: an H100 can issue about 20
// instructions for each bf16 logit that it loads, and the contract takes 15 to 18. So each thread
// sums whole groups of 32 logits, and threads communicate only at the end of the row.
#include "accumulator.cuh"
#include "rows.cuh"
#include "samebits/launch.cuh"
#include "samebits/sm90/cluster.cuh"

namespace samebits::logprob {
namespace {

constexpr int kMaxThreads = 384;
constexpr int kMaxCluster = 8;
constexpr int kRowThreads = 256;

// Merges all threads' summaries, through the shared memory of the cluster's first block. Returns
// true in that block's first warp, whose `summary` is then the whole row's.
template <bool Stats>
__device__ __forceinline__ bool merge_row(Summary<Stats>& summary, Summary<Stats>* warp_summaries,
                                          float scale, int blocks_per_row) {
  const int warps = blockDim.x / kWarp, lane = threadIdx.x % kWarp;
  const int warp = blockIdx.x % blocks_per_row * warps + threadIdx.x / kWarp;
  summary.merge_warp(scale);
  if (blocks_per_row == 1) {
    if (lane == 0) warp_summaries[warp] = summary;
    __syncthreads();
  } else {
#if __CUDA_ARCH__ >= 900
    sm90::cluster_wait();  // the first block has started, so its shared memory exists
    if (lane == 0) sm90::map_shared_rank(warp_summaries, 0)[warp] = summary;
    sm90::cluster_sync();
#endif
  }
  if (warp != 0) return false;
  summary = lane < blocks_per_row * warps ? warp_summaries[lane] : Summary<Stats>::empty();
  for (int i = lane + kWarp; i < blocks_per_row * warps; i += kWarp)
    summary.merge(warp_summaries[i]);
  summary.merge_warp(scale);
  return true;
}

// Grid: rows x blocks_per_row, with one cluster a row. All threads stride over the row's groups.
// After the merge, one warp stores the row's state, statistics and targets' log-probs.
template <typename T, bool Stats, bool Capped>
__global__ void __launch_bounds__(kMaxThreads, Capped || (Stats && sizeof(T) == 4) ? 1 : 2)
    forward_kernel(Logits logits, Targets targets, RowOptions options, Scores out,
                   int blocks_per_row) {
#if __CUDA_ARCH__ >= 900
  if (blocks_per_row > 1) sm90::cluster_arrive();
#endif
  const int64_t row = blockIdx.x / blocks_per_row;
  const T* start = row_start<const T>(logits.rows, row);
  const int stride = blocks_per_row * blockDim.x * kGroup;
  int column = (blockIdx.x % blocks_per_row * blockDim.x + threadIdx.x) * kGroup;
  // Overlaps the first logits' latency with that of the targets.
  if (column < logits.vocab_size) prefetch_to_l2(start + column);
  const RowStatus status = row_status(targets, options, row, logits.vocab_size);
  const float scale = status.scale();
  const SoftCap<Capped> cap(logits.cap);

  extern __shared__ int64_t shared[];  // each thread's bins, then each warp's summary
  Accumulator<Stats> accumulator(shared);
  const int end = status.active && !status.invalid ? logits.vocab_size : 0;
  for (; column < end; column += stride) {
    Packed<T, kGroup> raw;
    raw.load_window(start, column, end, masked_logit<T>());
    if (column + stride < end) prefetch_to_l2(start + column + stride);
    accumulator.add(raw, cap, scale);
  }
  Summary<Stats> summary = accumulator.summary();
  int64_t* after_rings = shared + blockDim.x * accumulator.kBytesPerThread / sizeof(int64_t);
  auto* warp_summaries = reinterpret_cast<Summary<Stats>*>(after_rings);
  if (!merge_row(summary, warp_summaries, scale, blocks_per_row)) return;
  write_scores(summary, status, targets, out, row,
               [&](int64_t, int64_t id) { return cap(static_cast<float>(start[id])); });
}

// Grid: rows x tiles. Runs after forward_kernel: each thread turns its logits into log-probs, using
// the row's state.
template <typename T, bool Capped>
__global__ void __launch_bounds__(kRowThreads)
    log_softmax_kernel(Logits logits, Scores out, int tiles_per_row) {
  const Tile<float> tile(tiles_per_row);
  const RowState state = out.state[tile.row];
  const T* source = row_start<const T>(logits.rows, tile.row);
  float* destination = out.logprob + tile.row * logits.rows.width;
  const SoftCap<Capped> cap(logits.cap);
  const bool active = state.inverse_temperature != 0.0f;
#pragma unroll
  for (int v = 0; v < kTileVectors; ++v) {
    const int column = tile.column(v, misalignment(destination));
    float values[kPerVector<float>];
#pragma unroll
    for (int i = 0; i < kPerVector<float>; ++i) {
      const bool inside = active && column + i >= 0 && column + i < logits.vocab_size;
      const float z = cap(inside ? static_cast<float>(__ldg(source + column + i)) : -CUDART_INF_F);
      values[i] = active ? log_probability(z, state) : 0.0f;
    }
    Packed<float, kPerVector<float>> result;
    result.from_floats(values);
    result.store_window(destination, column, static_cast<int>(logits.rows.width));
  }
}

}  // namespace

int max_blocks_per_row(int device) {
  cudaFuncAttributes attributes;
  check(cudaSetDevice(device));
  check(cudaFuncGetAttributes(&attributes, forward_kernel<float, false, false>));
  return attributes.ptxVersion >= 90 ? kMaxCluster : 1;
}

void score(const Logits& logits, const Targets& targets, const RowOptions& options,
           const Scores& out, bool log_softmax, const LaunchShape& shape, Stream stream) {
  const int64_t rows = logits.rows.count;
  with_float_type(logits.rows.dtype, [&](auto element) {
    using T = decltype(element);
    with_flag(logits.cap != 0.0f, [&](auto capped) {
      constexpr bool kCapped = decltype(capped)::value;
      with_flag(out.entropy != nullptr, [&](auto stats) {
        constexpr bool kStats = decltype(stats)::value;
        const int warp_summaries = shape.blocks_per_row * shape.threads / kWarp;
        const int bytes = shape.threads * Accumulator<kStats>::kBytesPerThread +
                          warp_summaries * sizeof(Summary<kStats>);
        const Grid grid{rows * shape.blocks_per_row, shape.threads, bytes, shape.blocks_per_row};
        launch(forward_kernel<T, kStats, kCapped>, grid, stream, logits, targets, options, out,
               shape.blocks_per_row);
      });
      if (log_softmax) {
        const int tiles = Tile<float>::per_row(logits.rows.width, kRowThreads);
        launch(log_softmax_kernel<T, kCapped>, {rows * tiles, kRowThreads}, stream, logits, out,
               tiles);
      }
    });
  });
}

}  // namespace samebits::logprob
