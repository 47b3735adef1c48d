// Forward reads the logits once and is only just memory-bound: an H100 can issue about 20
// instructions for each bf16 logit that it loads, and the contract takes 15 to 18. So each thread
// sums whole groups of 32 logits, and the threads' sums meet only at the end of the row.
#include <algorithm>

#include "accumulator.cuh"
#include "group_loader.cuh"
#include "merge.cuh"
#include "rows.cuh"
#include "samebits/architecture.cuh"
#include "samebits/launch.cuh"
#include "samebits/sm90/cluster.cuh"
#include "samebits/sm90/warpgroup.cuh"

namespace samebits::logprob {
namespace {

constexpr int kPortableCluster = 8;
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

template <typename T, bool Stats, bool Squares>
struct WarpStorage {
  typename GroupLoader<T>::Buffer buffer;
  typename Accumulator<Stats, Squares>::Rings rings;
};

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
    sm90::cluster_wait();  // the first block's barrier now exists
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
  sm90::cp_async_wait<0>();  // a skipped row's copy
  accumulator.store_summary(shared.of_warps[warp]);
  if (!merge_row(shared, scale, warp, rank, blocks_per_row)) return;
  write_scores(shared.of_row, status, scale, targets, out, row, [&](int64_t k, int64_t id) {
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

// Opts in to large clusters, and returns the largest that fits. A stream that has only a part of
// the GPU, as in MIG or a green context, may have no room for kMaxCluster blocks.
template <auto Kernel>
int largest_cluster(Stream stream, size_t shared_bytes) {
  thread_local std::map<std::pair<int, const void*>, int> sizes;
  int& size = sizes[{stream.device, stream.handle}];
  if (size == 0) {
    check(cudaSetDevice(stream.device));
    check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    allow_shared_bytes(reinterpret_cast<const void*>(Kernel), stream.device, shared_bytes);
    const cudaLaunchConfig_t config{dim3(kMaxCluster), dim3(kMaxThreads), shared_bytes,
                                    static_cast<cudaStream_t>(stream.handle)};
    check(cudaOccupancyMaxPotentialClusterSize(&size, Kernel, &config));
  }
  return size;
}

template <typename T, bool Stats, bool Squares, bool Capped>
void launch_forward(const Logits& logits, const Targets& targets, const RowOptions& options,
                    const Scores& out, const LaunchShape& shape, Stream stream) {
  constexpr auto kKernel = forward_kernel<T, Stats, Squares, Capped>;
  const auto bytes = [](int threads) -> int {
    return sizeof(SharedStorage<Stats>) + threads / kWarp * sizeof(WarpStorage<T, Stats, Squares>);
  };
  int blocks = shape.blocks_per_row;
  if (blocks > kPortableCluster) {
    blocks = std::min(blocks, largest_cluster<kKernel>(stream, bytes(kMaxThreads)));
  }
  launch(kKernel, {logits.rows.count * blocks, shape.threads, bytes(shape.threads), blocks}, stream,
         logits, targets, options, out, static_cast<unsigned>(blocks));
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
