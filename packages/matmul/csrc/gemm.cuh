// The TMA kernel: the shared mainloop, fed by a producer that can multicast either operand.
#pragma once

#include "config.cuh"

namespace samebits::matmul {

struct Descriptors {
  sm90::TmaDescriptor a, b, out;
};

// The part of an operand's tile that one CTA loads for all `ctas` that share it. A K-major tile is
// divided along m or n, and an MN-major one along k.
template <Major kMajor>
struct Share {
  int first_line;
  uint16_t cta_mask;
  bool multicasts;

  static __host__ __device__ int lines(int extent) { return kMajor == Major::K ? extent : kBlockK; }

  // With kRagged, `batch` is the end of k instead, past which the tile is zeros.
  template <bool kRagged, int kExtent, int kDepth>
  __device__ __forceinline__ void load(StageTile<kMajor, kExtent, kDepth>& tile,
                                       const sm90::TmaDescriptor& descriptor, int mn, int first_k,
                                       int batch, sm90::Mbarrier& full) const {
    constexpr int kCopies = kMajor == Major::K ? 1 : kExtent / sm90::kBoxColumns;  // a block's
    const auto for_each_copy = [&](auto&& copy) {
      unrolled<kDepth * kCopies>([&](int index) {
        const int block = index / kCopies, box = index % kCopies, k = first_k + block * kBlockK;
        copy(tile.blocks[block].boxes[box] + first_line * kLineBytes,
             kMajor == Major::K
                 ? sm90::TmaCoord{k, mn + first_line, batch}
                 : sm90::TmaCoord{mn + box * sm90::kBoxColumns, k + first_line, batch});
      });
    };
    if constexpr (kRagged) {
      for_each_copy([&](char* target, sm90::TmaCoord at) {
        sm90::tma_load_ragged(target, descriptor, at.column, at.row, batch, full,
                              multicasts ? cta_mask : 0);
      });
    } else if (multicasts) {
      for_each_copy([&](char* target, sm90::TmaCoord at) {
        sm90::tma_load_multicast(target, descriptor, at, full, cta_mask);
      });
    } else {
      for_each_copy(
          [&](char* target, sm90::TmaCoord at) { sm90::tma_load(target, descriptor, at, full); });
    }
  }
};

__device__ __forceinline__ int k_blocks(const Work& work) {
  return unsigned(work.k.stop - work.k.start + kBlockK - 1) / kBlockK;
}

template <typename Config>
__device__ __forceinline__ int k_stages(const Work& work) {
  return unsigned(k_blocks(work) + Config::kDepth - 1) / Config::kDepth;
}

// A whole warp runs it.
template <typename Config>
__device__ __forceinline__ void produce(Storage<Config>& storage, const Descriptors& descriptors,
                                        const Product& product, const Plan& plan) {
  using ShareA = Share<Config::kMajorA>;
  using ShareB = Share<Config::kMajorB>;
  const uint2 coord = cluster_coord(plan);
  const int column_mask = (1 << plan.cluster_m) - 1;
  int row_mask = 1;  // every cluster_m-th rank
#pragma unroll
  for (int n = 1; n < 4; ++n) row_mask |= (n < plan.cluster_n) << n * plan.cluster_m;
  const ShareA a{int(divide_by_side(coord.y * ShareA::lines(Config::kRows), plan.cluster_n)),
                 uint16_t(row_mask << coord.x), plan.cluster_n > 1};
  const ShareB b{int(divide_by_side(coord.x * ShareB::lines(Config::kBlockN), plan.cluster_m)),
                 uint16_t(column_mask << coord.y * plan.cluster_m), plan.cluster_m > 1};

  sm90::PipelineState state{Config::kStages};
  typename Config::Tiles scheduler(product, plan);
  for (Work work; scheduler.next(work);) {
    // Blocks of zeros that fill up the stages come first: after a sum of -0 they would change it.
    const int padding = k_stages<Config>(work) * Config::kStageK - k_blocks(work) * kBlockK;
#pragma unroll 1
    for (int k = work.k.start - padding; k < work.k.stop; k += Config::kStageK, state.advance()) {
      auto& stage = storage.stages[state.index()];
      storage.pipeline.producer_acquire(state);
      if (sm90::elect_one()) {
        sm90::Mbarrier& full = storage.pipeline.producer_expect(state, sizeof(stage));
        if (Config::kMajorA == Major::MN && product.offsets_cut_k) {
          b.template load<true>(stage.b, descriptors.b, work.column, k, work.k.stop, full);
          a.template load<true>(stage.a, descriptors.a, work.rows.start, k, work.k.stop, full);
        } else {
          b.template load<false>(stage.b, descriptors.b, work.column, k, work.group, full);
          a.template load<false>(stage.a, descriptors.a, work.rows.start, k, 0, full);
        }
      }
      __syncwarp();
    }
  }
  if (cluster_size(plan) > 1) storage.pipeline.producer_tail(state);
}

// A warpgroup with nothing to store releases a tile's stages unread.
template <typename Config>
__device__ __forceinline__ void skip_tile(Storage<Config>& storage, sm90::PipelineState& state,
                                          int stages, int ctas) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage, state.advance()) {
    storage.pipeline.consumer_wait(state);
    __syncwarp();  // no lane may still wait when the stage is filled again
    if (lane < ctas) storage.pipeline.consumer_release(state, lane);
  }
}

// The compiler must see that a warp stays together, or it keeps the wgmmas' descriptors out of
// uniform registers, and each costs four moves.
template <typename Config>
__device__ __forceinline__ void consume(Storage<Config>& storage, const Descriptors& descriptors,
                                        const Product& product, const Plan& plan, int warp,
                                        bool stores_by_tma) {
  using T = typename Config::Element;
  const int consumer = warp / sm90::kWarpgroupWarps, ctas = cluster_size(plan);
  sm90::PipelineState state{Config::kStages};
  typename Config::Tiles scheduler(product, plan);
  for (Work work; scheduler.next(work);) {
    const int stages = sm90::warp_uniform(k_stages<Config>(work));
    if (sm90::warp_uniform(work.rows.start + consumer * sm90::kWgmmaM >= work.rows.stop ||
                           work.column >= product.n)) {
      skip_tile<Config>(storage, state, stages, ctas);
      continue;
    }
    const Bias<T, Config::kBlockN> bias(product, work);
    sm90::Accumulator<Config::kBlockN> acc[1] = {};
    if (stages > 0) sm90::gemm_mainloop<Config>(acc, storage, state, consumer, stages, ctas);

    const int row = work.rows.start + warp * sm90::kWarpRows;
    const int rows = sm90::warp_uniform(work.rows.stop - row);
    if (rows <= 0) continue;
    bias.add_to(acc[0], product, work);
    if (Config::kCanStoreByTma && stores_by_tma && rows >= sm90::kWarpRows) {
      TmaEpilogue::store<T>(acc[0], product, work, row, descriptors.out, storage.epilogue[warp]);
    } else {
      store_directly<T>(acc[0], product, work, row);
    }
    __syncwarp();
  }
  sm90::tma_store_wait<0>();  // shared memory must outlive the stores
}

// Grid: the plan's clusters, which are persistent. In each CTA:
//   the first warpgroups are consumers, which run the wgmmas and the epilogue for 64 rows each;
//   the last is the producer, of which one warp issues the TMA loads.
template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    gemm_kernel(const __grid_constant__ Descriptors descriptors,
                const __grid_constant__ Product product, const __grid_constant__ Plan plan,
                bool stores_by_tma) {
  auto& storage = sm90::shared_storage<Storage<Config>>();
  const int warp = sm90::warp_uniform(threadIdx.x / kWarp), ctas = cluster_size(plan);
  if (warp == Config::kConsumerWarps && sm90::elect_one()) {
    sm90::tma_prefetch_descriptor(descriptors.a);
    sm90::tma_prefetch_descriptor(descriptors.b);
    if (stores_by_tma) sm90::tma_prefetch_descriptor(descriptors.out);
  }
  prefetch_offsets(product.offsets);
  if (warp == 0 && sm90::elect_one()) {
    unrolled<Config::kStages>(
        [&](int stage) { storage.pipeline.init(stage, 1, Config::kConsumerWarps * ctas); });
    sm90::fence_barrier_init();
  }
  __syncwarp();
  if (ctas > 1) {
    sm90::cluster_sync();
  } else {
    __syncthreads();
  }

  if (warp >= Config::kConsumerWarps) {
    sm90::warpgroup_reg_realloc<Config::kLaunchRegisters, Config::kProducerRegisters>();
    if (warp == Config::kConsumerWarps) produce<Config>(storage, descriptors, product, plan);
  } else {
    sm90::warpgroup_reg_realloc<Config::kLaunchRegisters, Config::kConsumerRegisters>();
    consume<Config>(storage, descriptors, product, plan, warp, stores_by_tma);
  }
}

// Describes an operand of `size` values of m or n, of which `ctas` share a tile of `extent`.
template <Major kMajor>
sm90::TmaDescriptor describe(const Product& product, const Operand& x, int size, int batches,
                             int extent, int ctas) {
  const int lines = Share<kMajor>::lines(extent);
  if (lines % (8 * ctas) != 0) {
    throw std::invalid_argument("samebits: a CTA's share of a tile must be a multiple of 8 rows");
  }
  const auto tensor =
      kMajor == Major::K
          ? sm90::TmaTensor{x.data, size, product.k, x.mn_stride, batches, x.group_stride}
          : sm90::TmaTensor{x.data, product.k, size, x.k_stride, batches, x.group_stride};
  return product.offsets_cut_k ? sm90::make_ragged_tma_descriptor(tensor, lines / ctas)
                               : sm90::make_tma_descriptor(tensor, lines / ctas);
}

// Launches, if this config is the plan's.
template <typename Config>
bool launch_if_planned(const Product& product, const Plan& plan, Stream stream) {
  if (plan.block_m != Config::kRows || plan.block_n != Config::kBlockN) return false;

  check(cudaSetDevice(stream.device));  // making a descriptor needs a context
  const int groups = std::max(product.offsets.groups, 1);
  Descriptors descriptors{
      describe<Config::kMajorA>(product, product.a, product.m, 1, plan.block_m, plan.cluster_n),
      describe<Config::kMajorB>(product, product.b, product.n, product.offsets_cut_k ? 1 : groups,
                                plan.block_n, plan.cluster_m)};
  const bool stores_by_tma =
      Config::kCanStoreByTma && product.out_dtype == product.dtype && product.n % 8 == 0;
  if (stores_by_tma) {
    descriptors.out = sm90::make_tma_descriptor(
        {product.out, product.m, product.n, product.n, product.offsets_cut_k ? groups : 1,
         int64_t{product.m} * product.n},
        sm90::kWarpRows);
  }
  const int ctas = cluster_size(plan);
  launch(gemm_kernel<Config>,
         {int64_t{plan.clusters} * ctas, Config::kThreads, sizeof(Storage<Config>), ctas}, stream,
         descriptors, product, plan, stores_by_tma);
  return true;
}

template <typename T, Major kMajorA, Major kMajorB, int kBlockM, int... kBlockN>
bool launch_one_of(const Product& product, const Plan& plan, Stream stream) {
  return (launch_if_planned<Config<T, kMajorA, kMajorB, kBlockM, kBlockN>>(product, plan, stream) ||
          ...);
}

// The compiled tiles, which cuda_tiles.py lists too. False if none is the plan's.
template <typename T>
bool launch_gemm(const Product& product, const Plan& plan, Stream stream) {
  constexpr Major K = Major::K, MN = Major::MN;
  const bool k_major_a = product.a.k_stride == 1, k_major_b = product.b.k_stride == 1;
  if (!k_major_a && !k_major_b) {
    return launch_one_of<T, MN, MN, 64, 64, 128>(product, plan, stream) ||
           launch_one_of<T, MN, MN, 128, 128, 192, 256>(product, plan, stream);
  }
  if (!k_major_a || product.offsets_cut_k) return false;
  if (!k_major_b) {
    return launch_one_of<T, K, MN, 16, 64, 128>(product, plan, stream) ||
           launch_one_of<T, K, MN, 64, 64, 128>(product, plan, stream) ||
           launch_one_of<T, K, MN, 128, 128, 192, 256>(product, plan, stream);
  }
  return launch_one_of<T, K, K, 16, 16, 32, 48, 64, 96, 128, 192>(product, plan, stream) ||
         launch_one_of<T, K, K, 32, 16, 32, 48, 64>(product, plan, stream) ||
         launch_one_of<T, K, K, 64, 32, 48, 64, 96, 128, 192>(product, plan, stream) ||
         launch_one_of<T, K, K, 128, 96, 128, 160, 192, 224, 256>(product, plan, stream);
}

// Each is compiled in a file of its own.
extern template bool launch_gemm<__nv_bfloat16>(const Product&, const Plan&, Stream);
extern template bool launch_gemm<__half>(const Product&, const Plan&, Stream);

}  // namespace samebits::matmul
