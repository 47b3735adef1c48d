// The GEMM mainloop. Each sum has one float32 accumulator, through which k ascends, so no bit
// depends on the config, the scheduler or the CTA. docs/hopper.md describes the scheduler's and the
// epilogue's members.
#pragma once

#include <utility>

#include "samebits/memory.cuh"
#include "samebits/sm90/cluster.cuh"
#include "samebits/sm90/gemm_config.cuh"
#include "samebits/sm90/pipeline.cuh"

namespace samebits::sm90 {

// The rows of a wgmma's accumulator that one warp holds.
constexpr int kWarpRows = kWgmmaM / kWarpgroupWarps;

// An epilogue derives from this, adds `store`, and replaces what else it needs. Each member is
// called by a whole warp, for the kWarpRows rows from `m`.
struct EpilogueBase {
  struct Storage {};  // a warp's shared memory
  struct State {};    // a thread's registers, kept through one work item

  template <typename Work>
  __device__ __forceinline__ State begin(const Work&, int /* m */) const {
    return {};
  }

  // Before a tile's product: may prefetch, or replace the accumulator's zeros.
  template <typename Work, int kRegisters>
  __device__ __forceinline__ void prologue(float (&)[kRegisters], const Work&, int /* m */,
                                           int /* n */) const {}

  template <typename AnyState, typename Work>
  __device__ __forceinline__ void end(AnyState&, const Work&, int /* m */) const {}
};

template <typename Config, typename Epilogue>
struct GemmStorage {
  struct Stage {
    typename Config::TileA a;
    typename Config::TileB b;
  };

  Stage stages[Config::kStages];
  typename Epilogue::Storage epilogue[Config::kConsumerWarps];
  Pipeline<Config::kStages> pipeline;
};

// One thread loads its CTA's A, and its part of the B that the cluster shares.
template <typename Config, typename Storage, typename Scheduler>
__device__ __forceinline__ void gemm_producer(Storage& storage, const TmaDescriptor& a,
                                              const TmaDescriptor& b, const Scheduler& scheduler) {
  using TileA = typename Config::TileA;
  using TileB = typename Config::TileB;
  const int ctas = scheduler.cluster_size, rank = blockIdx.x % ctas;
  PipelineState state{Config::kStages};
  scheduler.for_each_work([&](const auto& work) {
    scheduler.for_each_tile(work, [&](const Tile& tile) {
#pragma unroll 1
      for (int k = 0; k < tile.k_blocks * kBlockK; k += kBlockK, state.advance()) {
        auto& stage = storage.stages[state.index()];
        storage.pipeline.producer_acquire(state);
        Mbarrier& full = storage.pipeline.producer_expect(state, sizeof(stage));
#pragma unroll 1
        for (int box = rank; box < TileB::kBoxes; box += ctas) {
          const TmaCoord at = TileB::box_coord(tile.b, box, k);
          if (ctas > 1) {
            tma_load_multicast(stage.b.boxes[box], b, at, full, (1 << ctas) - 1);
          } else {
            tma_load(stage.b.boxes[box], b, at, full);
          }
        }
#pragma unroll
        for (int box = 0; box < TileA::kBoxes; ++box) {
          tma_load(stage.a.boxes[box], a, TileA::box_coord(tile.a, box, k), full);
        }
      }
    });
  });
  storage.pipeline.producer_tail(state);
}

// Adds a tile's product to one consumer's accumulators. One block's wgmmas stay in flight while the
// next block's start.
template <typename Config, typename Storage>
__device__ __forceinline__ void gemm_mainloop(Accumulator<Config::kBlockN> (&acc)[Config::kMmasM],
                                              Storage& storage, PipelineState& state, int consumer,
                                              int k_blocks, int cluster_size) {
  // Lane r of each warp releases a stage to CTA r.
  const int lane = threadIdx.x % kWarp;
  const bool releases = lane < cluster_size;
  PipelineState previous = state;
  int block = 0;
  warpgroup_fence_operand(acc);
#pragma unroll 1
  do {  // a loop that might not run would make ptxas serialise the wgmmas
    const auto& stage = storage.stages[state.index()];
    storage.pipeline.consumer_wait(state);
    warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < Config::kStageK / kWgmmaK; ++step) {
#pragma unroll
      for (int i = 0; i < Config::kMmasM; ++i) {
        wgmma<typename Config::Element, Config::kMajorA, Config::kMajorB>(
            acc[i], stage.a.smem_desc(consumer * Config::kMmasM + i, step),
            stage.b.smem_desc(0, step));
      }
    }
    warpgroup_commit_batch();
    warpgroup_wait<1>();
    if (block > 0 && releases) storage.pipeline.consumer_release(previous, lane);
    previous = state;
    state.advance();
  } while (++block < k_blocks);
  warpgroup_wait<0>(acc);
  if (releases) storage.pipeline.consumer_release(previous, lane);
}

// A consumer has one accumulator, and one epilogue state, for each kMma.
template <typename Config, typename Storage, typename Scheduler, typename Epilogue, int... kMma>
__device__ __forceinline__ void gemm_consumer(Storage& storage, int warp,
                                              const Scheduler& scheduler, const Epilogue& epilogue,
                                              std::integer_sequence<int, kMma...>) {
  const int consumer = warp / kWarpgroupWarps;
  const int warp_offset = warp * kWarpRows + consumer * (Config::kMmasM - 1) * kWgmmaM;
  PipelineState state{Config::kStages};
  scheduler.for_each_work([&](const auto& work) {
    const int m[] = {work.m + warp_offset + kMma * kWgmmaM...};
    typename Epilogue::State kept[] = {epilogue.begin(work, m[kMma])...};
    scheduler.for_each_tile(work, [&](const Tile& tile) {
      Accumulator<Config::kBlockN> acc[Config::kMmasM] = {};
      (epilogue.prologue(acc[kMma], work, m[kMma], tile.b.mn), ...);
      gemm_mainloop<Config>(acc, storage, state, consumer, tile.k_blocks, scheduler.cluster_size);
      (epilogue.store(acc[kMma], work, m[kMma], tile.b.mn, kept[kMma], storage.epilogue[warp]),
       ...);
    });
    (epilogue.end(kept[kMma], work, m[kMma]), ...);
  });
}

// Grid: the scheduler's clusters, which are persistent. In each CTA:
//   the first warpgroups are consumers, which run the wgmmas and the epilogue for their rows;
//   the last is the producer, of which one thread issues the TMA loads.
template <typename Config, typename Scheduler, typename Epilogue>
__global__ void __launch_bounds__(Config::kThreads, 1)
    gemm_kernel(const __grid_constant__ TmaDescriptor a, const __grid_constant__ TmaDescriptor b,
                const __grid_constant__ Scheduler scheduler,
                const __grid_constant__ Epilogue epilogue) {
  auto& storage = shared_storage<GemmStorage<Config, Epilogue>>();
  if (threadIdx.x < Config::kStages) {
    storage.pipeline.init(threadIdx.x, 1, Config::kConsumerWarps * scheduler.cluster_size);
  }
  fence_barrier_init();
  cluster_sync();

  const int warp = warp_uniform(threadIdx.x / kWarp);
  if (warp >= Config::kConsumerWarps) {
    warpgroup_reg_realloc<Config::kLaunchRegisters, Config::kProducerRegisters>();
    if (threadIdx.x == Config::kConsumerWarps * kWarp) {
      gemm_producer<Config>(storage, a, b, scheduler);
    }
  } else {
    warpgroup_reg_realloc<Config::kLaunchRegisters, Config::kConsumerRegisters>();
    gemm_consumer<Config>(storage, warp, scheduler, epilogue,
                          std::make_integer_sequence<int, Config::kMmasM>{});
  }
}

// A K-major operand is stored as [m or n, k], and an MN-major one as [k, m or n].
template <typename Config, typename Scheduler, typename Epilogue>
void launch_gemm(const TmaTensor& a, const TmaTensor& b, const Scheduler& scheduler,
                 const Epilogue& epilogue, Stream stream) {
  check(cudaSetDevice(stream.device));  // making a descriptor needs a context
  const Grid grid{scheduler.clusters * scheduler.cluster_size, Config::kThreads,
                  sizeof(GemmStorage<Config, Epilogue>), scheduler.cluster_size};
  launch(gemm_kernel<Config, Scheduler, Epilogue>, grid, stream, Config::TileA::tma_descriptor(a),
         Config::TileB::tma_descriptor(b), scheduler, epilogue);
}

}  // namespace samebits::sm90
