// Forward reads the logits once and is only just memory-bound: an H100 can issue about 20
// instructions for each bf16 logit that it loads, and the contract takes 15 to 18. So each thread
// sums whole groups of 32 logits, and the threads' sums meet only at the end of the row.
#include "accumulator.cuh"
#include "group_loader.cuh"
#include "rows.cuh"
#include "samebits/architecture.cuh"
#include "samebits/launch.cuh"
#include "samebits/sm90/cluster.cuh"
#include "samebits/sm90/warpgroup.cuh"

namespace samebits::logprob {
namespace {

constexpr int kMaxThreads = 384;
constexpr int kMaxCluster = 8;
constexpr int kRowThreads = 256;

// Launch bounds that cap a thread's registers. Blocks never have more than kMaxThreads.
struct Bounds {
  int threads, blocks;
};

template <typename T, bool Stats, bool Capped>
constexpr Bounds kBounds = Capped           ? Bounds{512, 1}   // 128 registers
                           : sizeof(T) == 4 ? Bounds{384, 2}   // 80
                           : Stats          ? Bounds{512, 2}   // 64
                                            : Bounds{384, 3};  // 56

template <bool Stats>
struct alignas(16) SharedStorage {
  Summary<Stats> of_warps[kMaxThreads / kWarp];
  Summary<Stats> of_blocks[kMaxCluster];  // in a cluster's first block
  sm90::Mbarrier received;                // counts their bytes
};

template <typename T, bool Stats, bool Squares>
struct WarpStorage {
  typename GroupLoader<T>::Buffer buffer;
  typename Accumulator<Stats, Squares>::Rings rings;
};

// Sums the lanes' bins, which are in shared memory, as the top four from `top` down.
template <int N>
__device__ __forceinline__ Bins<N> merge_bins(const Bins<N>& own, bool present, int64_t top) {
  const int gap = present ? min(top - own.top, int64_t{kBins}) : kBins;
  Bins<N> total{top, {}};
#pragma unroll
  for (int depth = 0; depth < kBins; ++depth) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      total.sums[depth][i] = Bins<N>::warp_sum(depth >= gap ? own.sums[depth - gap][i] : 0);
    }
  }
  return total;
}

// Called by a warp, for at most 32 summaries in shared memory. Every lane gets the result.
template <bool Stats>
__device__ __forceinline__ Summary<Stats> merge_summaries(const Summary<Stats>* summaries,
                                                          int count, float scale) {
  const bool present = threadIdx.x < count;
  const Summary<Stats>& own = summaries[present ? threadIdx.x : 0];
  Summary<Stats> total = Summary<Stats>::empty();
  total.max_logit = warp_max(own.max_logit);
  const int64_t exponent = group_shift(total.max_logit, scale).exponent;
  total.linear = merge_bins(own.linear, present, exponent >> 4);
  if constexpr (Stats) total.squares = merge_bins(own.squares, present, exponent >> 3);
  return total;
}

// Merges the warps' summaries, and then the blocks'. Returns true in the first warp of the
// cluster's first block, whose `summary` is then the whole row's.
template <bool Stats>
__device__ __forceinline__ bool merge_row(Summary<Stats>& summary, SharedStorage<Stats>& shared,
                                          float scale, int rank, int blocks_per_row) {
  if (threadIdx.x % kWarp == 0) shared.of_warps[threadIdx.x / kWarp] = summary;
  __syncthreads();
  if (threadIdx.x >= kWarp) return false;
  summary = merge_summaries(shared.of_warps, blockDim.x / kWarp, scale);
#if __CUDA_ARCH__ >= 900
  if (blocks_per_row == 1) return true;
  // The first block counts the bytes as they arrive, which spares a cluster barrier and its fence.
  Summary<Stats>& own = shared.of_blocks[rank];
  if (threadIdx.x == 0) own = summary;
  __syncwarp();
  if (rank != 0) {
    if (threadIdx.x < sizeof(own) / sizeof(float2)) {
      float2* words = reinterpret_cast<float2*>(&own) + threadIdx.x;
      sm90::store_remote(words, *words, shared.received, 0);
    }
    return false;
  }
  if (threadIdx.x == 0) shared.received.arrive_and_expect_tx((blocks_per_row - 1) * sizeof(own));
  shared.received.wait(0);
  summary = merge_summaries(shared.of_blocks, blocks_per_row, scale);
#endif
  return true;
}

// Grid: rows x blocks_per_row, with one cluster a row. All warps stride over the row, 32 groups at
// a step. After the merge, one warp stores the row's state, statistics and targets' log-probs.
template <typename T, bool Stats, bool Squares, bool Capped>
__global__ void __launch_bounds__(kBounds<T, Stats, Capped>.threads,
                                  kBounds<T, Stats, Capped>.blocks)
    forward_kernel(Logits logits, Targets targets, RowOptions options, Scores out,
                   unsigned blocks_per_row) {
  extern __shared__ uint4 dynamic[];  // SharedStorage, then each warp's WarpStorage
  auto& shared = *reinterpret_cast<SharedStorage<Stats>*>(dynamic);
  const int warp = sm90::warp_uniform(threadIdx.x / kWarp);
  const int warps = blockDim.x / kWarp;
  auto& storage = reinterpret_cast<WarpStorage<T, Stats, Squares>*>(&shared + 1)[warp];
#if __CUDA_ARCH__ >= 900
  const int64_t row = __clusterIdx().x;
  const int rank = __clusterRelativeBlockRank();
#else
  const int64_t row = blockIdx.x;
  const int rank = 0;
#endif
  const T* start = row_start<const T>(logits.rows, row);
  // Steps go to the blocks in turn. Warp 0 comes last, since it also has the targets to look after.
  GroupLoader<T> loader(storage.buffer, start, logits.vocab_size,
                        (warps - 1 - warp) * blocks_per_row + rank, warps * blocks_per_row);
#if __CUDA_ARCH__ >= 900
  if (blocks_per_row > 1) {
    if (threadIdx.x == 0) {
      shared.received.init(1);
      sm90::fence_barrier_init();
    }
    sm90::cluster_arrive_relaxed();
    if (warp == 0) sm90::cluster_wait();  // the first block's barrier now exists
  }
#endif
  Accumulator<Stats, Squares> accumulator(storage.rings);
  const SoftCap<Capped> cap(logits.cap);

  // A row that needs a cluster is bound by latency, so it doesn't wait to learn if it is skipped.
  const bool finishes = rank == 0 && warp == 0;
  RowStatus status = temperature_status(options, row);
  // redux.sync leaves it in a uniform register, which spares each logit's FMA a register read.
  const float scale =
      __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(status.scale())));
  if (blocks_per_row == 1 || finishes)
    status = row_status(targets, options, row, logits.vocab_size);
  const bool wanted = status.active && !status.invalid;

  // The first 32 targets' logits are loaded now, so that the end of the row doesn't wait for them.
  T first_logit{};
  if (finishes && wanted && threadIdx.x < targets.per_row) {
    const int64_t id = target_id(targets, row, threadIdx.x);
    if (id != targets.ignore_index) first_logit = start[id];
  }
  if (wanted) {
    while (loader.has_step()) accumulator.add(loader.next(), cap, scale);
  }
#if __CUDA_ARCH__ >= 900
  if (blocks_per_row > 1 && warp != 0) sm90::cluster_wait();
#endif
  sm90::cp_async_wait<0>();  // a skipped row's copy
  Summary<Stats> summary = accumulator.summary();
  if (!merge_row(summary, shared, scale, rank, blocks_per_row)) return;
  write_scores(summary, status, targets, out, row, [&](int64_t k, int64_t id) {
    return cap(static_cast<float>(k < kWarp ? first_logit : start[id]));
  });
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

template <typename T, bool Stats, bool Squares, bool Capped>
void launch_forward(const Logits& logits, const Targets& targets, const RowOptions& options,
                    const Scores& out, const LaunchShape& shape, Stream stream) {
  const int bytes =
      sizeof(SharedStorage<Stats>) + shape.threads / kWarp * sizeof(WarpStorage<T, Stats, Squares>);
  const Grid grid{logits.rows.count * shape.blocks_per_row, shape.threads, bytes,
                  shape.blocks_per_row};
  launch(forward_kernel<T, Stats, Squares, Capped>, grid, stream, logits, targets, options, out,
         static_cast<unsigned>(shape.blocks_per_row));
}

}  // namespace

int max_blocks_per_row(int device) {
  return is_compiled_for_sm90(forward_kernel<float, false, false, false>, device) ? kMaxCluster : 1;
}

void score(const Logits& logits, const Targets& targets, const RowOptions& options,
           const Scores& out, bool log_softmax, const LaunchShape& shape, Stream stream) {
  const int64_t rows = logits.rows.count;
  with_float_type(logits.rows.dtype, [&](auto element) {
    using T = decltype(element);
    with_flag(logits.cap != 0.0f, [&](auto capped) {
      constexpr bool kCapped = decltype(capped)::value;
      // float32 is bound by memory, and a cap costs far more, so there the squares are just
      // dropped.
      constexpr bool kAlwaysSquares = !kPackedMinMax<T, kCapped>;
      const auto run = !out.entropy         ? launch_forward<T, false, false, kCapped>
                       : !out.sum_p_squared ? launch_forward<T, true, kAlwaysSquares, kCapped>
                                            : launch_forward<T, true, true, kCapped>;
      run(logits, targets, options, out, shape, stream);
      if (log_softmax) {
        const int tiles = Tile<float>::per_row(logits.rows.width, kRowThreads);
        launch(log_softmax_kernel<T, kCapped>, {rows * tiles, kRowThreads}, stream, logits, out,
               tiles);
      }
    });
  });
}

}  // namespace samebits::logprob
