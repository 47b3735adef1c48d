// Forward is bound by reading the logits once: an H100 has about 20 issue slots for each bf16
// logit, and the contract takes 15 to 18. So a thread keeps a whole group to itself, and nothing
// crosses threads until its share of the row is done.
#include "accumulator.cuh"
#include "rows.cuh"
#include "samebits/launch.cuh"
#include "samebits/sm90/cluster.cuh"

namespace samebits::logprob {
namespace {

constexpr int kMaxThreads = 384;
constexpr int kMaxCluster = 8;
constexpr int kRowThreads = 256;

// Gathers every warp's summary in the row's first block, whose first warp returns their merge.
template <bool Stats>
__device__ __forceinline__ bool merge_row(Summary<Stats>& summary, Summary<Stats>* parts,
                                          float scale, int blocks_per_row) {
  const int warps = blockDim.x / kWarp, lane = threadIdx.x % kWarp;
  const int part = blockIdx.x % blocks_per_row * warps + threadIdx.x / kWarp;
  summary.merge_warp(scale);
  if (blocks_per_row == 1) {
    if (lane == 0) parts[part] = summary;
    __syncthreads();
  } else {
#if __CUDA_ARCH__ >= 900
    sm90::cluster_wait();  // the first block has started, so its shared memory exists
    if (lane == 0) sm90::map_shared_rank(parts, 0)[part] = summary;
    sm90::cluster_sync();
#endif
  }
  if (part != 0) return false;
  summary = lane < blocks_per_row * warps ? parts[lane] : Summary<Stats>::empty();
  for (int i = lane + kWarp; i < blocks_per_row * warps; i += kWarp) summary.merge(parts[i]);
  summary.merge_warp(scale);
  return true;
}

// Grid: rows x blocks_per_row, a cluster a row. Threads take the row's groups in turn.
template <typename T, bool Stats, bool Capped>
__global__ void __launch_bounds__(kMaxThreads, Capped || (Stats && sizeof(T) == 4) ? 1 : 2)
    score_kernel(Logits logits, Targets targets, RowOptions options, Scores out,
                 int blocks_per_row) {
#if __CUDA_ARCH__ >= 900
  if (blocks_per_row > 1) sm90::cluster_arrive();
#endif
  const int64_t row = blockIdx.x / blocks_per_row;
  const T* start = row_start<const T>(logits.rows, row);
  const int stride = blocks_per_row * blockDim.x * kGroup;
  int column = (blockIdx.x % blocks_per_row * blockDim.x + threadIdx.x) * kGroup;
  // The first logits travel to L2 while the row's targets arrive.
  if (column < logits.vocab_size) prefetch_to_l2(start + column);
  const RowStatus status = row_status(targets, options, row, logits.vocab_size);
  const float scale = status.scale();
  const SoftCap<Capped> cap(logits.cap);

  extern __shared__ int64_t shared[];  // the threads' rings, then the row's parts
  Accumulator<Stats> accumulator(shared);
  const int end = status.live && !status.bad ? logits.vocab_size : 0;
  for (; column < end; column += stride) {
    Packed<T, kGroup> raw;
    raw.load_window(start, column, end, masked_logit<T>());
    if (column + stride < end) prefetch_to_l2(start + column + stride);
    accumulator.add(raw, cap, scale);
  }
  Summary<Stats> summary = accumulator.summary();
  int64_t* after_rings = shared + blockDim.x * accumulator.kBytesPerThread / sizeof(int64_t);
  auto* parts = reinterpret_cast<Summary<Stats>*>(after_rings);
  if (!merge_row(summary, parts, scale, blocks_per_row)) return;
  write_scores(summary, status, targets, out, row,
               [&](int64_t, int64_t id) { return cap(static_cast<float>(start[id])); });
}

// Grid: rows x tiles. A block writes one tile of log_softmax.
template <typename T, bool Capped>
__global__ void __launch_bounds__(kRowThreads)
    whole_rows_kernel(Logits logits, Scores out, int tiles_per_row) {
  const Tile<float> tile(tiles_per_row);
  const RowState state = out.state[tile.row];
  const T* source = row_start<const T>(logits.rows, tile.row);
  float* target = out.logprob + tile.row * logits.rows.width;
  const SoftCap<Capped> cap(logits.cap);
  const bool live = state.inverse_temperature != 0.0f;
#pragma unroll
  for (int v = 0; v < kTileVectors; ++v) {
    const int column = tile.column(v, misalignment(target));
    float values[kPerVector<float>];
#pragma unroll
    for (int i = 0; i < kPerVector<float>; ++i) {
      const bool inside = live && column + i >= 0 && column + i < logits.vocab_size;
      const float z = cap(inside ? static_cast<float>(__ldg(source + column + i)) : -CUDART_INF_F);
      values[i] = live ? log_probability(z, state) : 0.0f;
    }
    Packed<float, kPerVector<float>> result;
    result.from_floats(values);
    result.store_window(target, column, static_cast<int>(logits.rows.width));
  }
}

}  // namespace

int max_blocks_per_row(int device) {
  cudaFuncAttributes attributes;
  check(cudaSetDevice(device));
  check(cudaFuncGetAttributes(&attributes, score_kernel<float, false, false>));
  return attributes.ptxVersion >= 90 ? kMaxCluster : 1;
}

void score(const Logits& logits, const Targets& targets, const RowOptions& options,
           const Scores& out, bool whole_rows, const LaunchShape& shape, Stream stream) {
  const int64_t rows = logits.rows.count;
  with_float_type(logits.rows.dtype, [&](auto element) {
    using T = decltype(element);
    with_flag(logits.cap != 0.0f, [&](auto capped) {
      constexpr bool kCapped = decltype(capped)::value;
      with_flag(out.entropy != nullptr, [&](auto stats) {
        constexpr bool kStats = decltype(stats)::value;
        const int parts = shape.blocks_per_row * shape.threads / kWarp;
        const int bytes =
            shape.threads * Accumulator<kStats>::kBytesPerThread + parts * sizeof(Summary<kStats>);
        const Grid grid{rows * shape.blocks_per_row, shape.threads, bytes, shape.blocks_per_row};
        launch(score_kernel<T, kStats, kCapped>, grid, stream, logits, targets, options, out,
               shape.blocks_per_row);
      });
      if (whole_rows) {
        const int tiles = Tile<float>::per_row(logits.rows.width, kRowThreads);
        launch(whole_rows_kernel<T, kCapped>, {rows * tiles, kRowThreads}, stream, logits, out,
               tiles);
      }
    });
  });
}

}  // namespace samebits::logprob
