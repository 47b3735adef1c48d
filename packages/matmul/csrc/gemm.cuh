// The TMA kernel: the shared mainloop, fed by a producer that can multicast B.
#pragma once

#include "config.cuh"
#include "samebits/sm90/grid_dependency.cuh"

namespace samebits::matmul {

struct Descriptors {
  sm90::TmaDescriptor a, b, out;
  // TMA is slow to fill in zeros, so a last tile of rows loads no more than it has.
  sm90::TmaDescriptor short_a;
  int short_rows;  // 0 if there is no short_a
};

// The part of an operand's tile that one CTA loads for all that share it. A K-major tile is
// divided along m or n, and an MN-major one along k.
template <Major kMajor>
struct Share {
  static constexpr uint16_t kBothCtas = 0b11;
  int first_line;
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
                              multicasts ? kBothCtas : 0);
      });
    } else if (multicasts) {
      for_each_copy([&](char* target, sm90::TmaCoord at) {
        sm90::tma_load_multicast(target, descriptor, at, full, kBothCtas);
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
  const Share<Config::kMajorA> a{0, false};
  using ShareB = Share<Config::kMajorB>;
  const ShareB b{int(per_cluster(cluster_rank(plan) * ShareB::lines(Config::kBlockN), plan)),
                 plan.cluster_size > 1};

  sm90::PipelineState state{Config::kStages};
  typename Config::Tiles scheduler(product, plan);
  for (Work work; scheduler.next(work);) {
    // Blocks of zeros that fill up the stages come first: after a sum of -0 they would change it.
    const int padding = k_stages<Config>(work) * Config::kStageK - k_blocks(work) * kBlockK;
    const bool is_short = max(work.rows.stop - work.rows.start, 1) <= descriptors.short_rows;
    const sm90::TmaDescriptor& a_descriptor = is_short ? descriptors.short_a : descriptors.a;
    const int a_rows = is_short ? descriptors.short_rows : Config::kRows;
    const int bytes = (a_rows + Config::kBlockN) * Config::kDepth * kLineBytes;
    // Nor does a CTA below the last row load zeros. Any rows do for it.
    const int first_row = work.rows.start < product.m ? work.rows.start : 0;
#pragma unroll 1
    for (int k = work.k.start - padding; k < work.k.stop; k += Config::kStageK, state.advance()) {
      auto& stage = storage.stages[state.index()];
      storage.pipeline.producer_acquire(state);
      if (sm90::elect_one()) {
        sm90::Mbarrier& full = storage.pipeline.producer_expect(state, bytes);
        if (Config::kMajorA == Major::MN && product.offsets_cut_k) {
          b.template load<true>(stage.b, descriptors.b, work.column, k, work.k.stop, full);
          a.template load<true>(stage.a, descriptors.a, work.rows.start, k, work.k.stop, full);
        } else {
          b.template load<false>(stage.b, descriptors.b, work.column, k, work.group, full);
          a.template load<false>(stage.a, a_descriptor, first_row, k, 0, full);
        }
      }
      __syncwarp();
    }
  }
  if (plan.cluster_size > 1) storage.pipeline.producer_tail(state);
}

// The compiler must see that a warp stays together, or it keeps the wgmmas' descriptors out of
// uniform registers, and each costs four moves.
template <typename Config>
__device__ __forceinline__ void consume(Storage<Config>& storage, const Descriptors& descriptors,
                                        const Product& product, const Plan& plan, int warp,
                                        bool stores_by_tma) {
  using T = typename Config::Element;
  const int consumer = warp / sm90::kWarpgroupWarps, ctas = plan.cluster_size;
  sm90::PipelineState state{Config::kStages};
  typename Config::Tiles scheduler(product, plan);
  for (Work work; scheduler.next(work);) {
    const int stages = sm90::warp_uniform(k_stages<Config>(work));
    const Bias<T, Config::kBlockN> bias(product, work);
    // A warpgroup with no rows multiplies all the same. That keeps the CTAs in step, so that those
    // which share an operand find it in L2.
    sm90::Accumulator<Config::kBlockN> acc[1] = {};
    if (stages > 0) sm90::gemm_mainloop<Config>(acc, storage, state, consumer, stages, ctas);

    const int row = work.rows.start + warp * sm90::kWarpRows;
    const int rows = sm90::warp_uniform(work.rows.stop - row);
    if (rows <= 0) continue;
    bias.add_to(acc[0], product, work);
    if (Config::kCanStoreByTma && stores_by_tma && rows >= sm90::kWarpRows) {
      Config::Epilogue::template store<T>(acc[0], product, work, row, descriptors.out,
                                          storage.epilogue[warp]);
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
  const int warp = sm90::warp_uniform(threadIdx.x / kWarp), ctas = plan.cluster_size;
  if (warp == Config::kConsumerWarps && sm90::elect_one()) {
    sm90::tma_prefetch_descriptor(descriptors.a);
    sm90::tma_prefetch_descriptor(descriptors.b);
    if (descriptors.short_rows > 0) sm90::tma_prefetch_descriptor(descriptors.short_a);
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
  sm90::grid_dependency_wait();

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
      describe<Config::kMajorA>(product, product.a, product.m, 1, plan.block_m, 1),
      describe<Config::kMajorB>(product, product.b, product.n, product.offsets_cut_k ? 1 : groups,
                                plan.block_n, plan.cluster_size)};
  if (Config::kMajorA == Major::K && product.m % plan.block_m != 0) {
    descriptors.short_rows = product.m % plan.block_m;
    descriptors.short_a = sm90::make_tma_descriptor(
        {product.a.data, product.m, product.k, product.a.mn_stride}, descriptors.short_rows);
  }
  const bool stores_by_tma =
      Config::kCanStoreByTma && product.out_dtype == product.dtype && product.n % 8 == 0;
  if (stores_by_tma) {
    descriptors.out = sm90::make_tma_descriptor(
        {product.out, product.m, product.n, product.n, product.offsets_cut_k ? groups : 1,
         int64_t{product.m} * product.n},
        sm90::kWarpRows);
  }
  const int ctas = plan.cluster_size;
  launch(gemm_kernel<Config>,
         {int64_t{plan.clusters} * ctas, Config::kThreads, sizeof(Storage<Config>), ctas,
          /*starts_early=*/true},
         stream, descriptors, product, plan, stores_by_tma);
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
           launch_one_of<T, K, MN, 128, 128, 192, 256>(product, plan, stream) ||
           launch_one_of<T, K, MN, 192, 128, 192>(product, plan, stream);
  }
  return launch_one_of<T, K, K, 16, 32, 48, 64, 96, 128, 192>(product, plan, stream) ||
         launch_one_of<T, K, K, 32, 32, 48, 64>(product, plan, stream) ||
         launch_one_of<T, K, K, 64, 32, 48, 64, 96, 128, 192, 256>(product, plan, stream) ||
         launch_one_of<T, K, K, 128, 96, 112, 128, 160, 192, 224, 256>(product, plan, stream) ||
         launch_one_of<T, K, K, 192, 96, 128, 192>(product, plan, stream);
}

// Each is compiled in a file of its own.
extern template bool launch_gemm<__nv_bfloat16>(const Product&, const Plan&, Stream);
extern template bool launch_gemm<__half>(const Product&, const Plan&, Stream);

}  // namespace samebits::matmul
