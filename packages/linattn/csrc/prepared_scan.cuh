// The scan for few heads, forward and backward. It runs beside prepare.cu, so only the products
// with the state are on its critical path. It has the bits of scan.cuh.
//
// Grid: one CTA for each 64 value channels of each sequence and head.
//
// Warpgroup 0, the consumer: keeps its rows of the state in registers, as in scan.cuh. It has the
// SM's tensor cores to itself, so a `Step` is scheduled for latency.
//
// Warpgroup 1, the loader: fills the stages with prepared chunks and v, and stores the output that
// the consumer leaves in v's tile.
#pragma once

#include "prepared.cuh"
#include "scan_consumer.cuh"
#include "tma_inputs.cuh"

namespace samebits::linattn {

template <Rule kRule>
struct PreparedScanStorage {
  static constexpr int kStages = 3;

  Stage<kRule, 1> stages[kStages];
  Pipeline<kStages> pipeline;
};

// Issues the copies of a chunk. Every thread must then arrive at `full`. Each warp issues one kind,
// since a single warp would take longer over them all than the consumer takes over a step.
template <Rule kRule, typename Step>
__device__ __forceinline__ void load_stage(Stage<kRule, 1>& stage, Mbarrier& full, const Call& call,
                                           const Cache& cache, const ScanParams& scan,
                                           const InputDescriptors& descriptors,
                                           bool has_descriptors, const WorkTile& work, int step,
                                           int warp_id) {
  using Layout = PreparedLayout<kRule>;
  constexpr bool kLoadsV = Step::kBackward || !Layout::kHasV;  // from the call's own tensor
  const Sizes& sizes = call.sizes;
  const Layout layout(call.normalize);
  const Chunk chunk = work.sequence.chunk(step);
  const bool loads_k = !layout.has_keys, loads_q = loads_k && Step::kUsesQ;
  const bool by_tma = has_descriptors && chunk.cached == 0;
  const int key_head = work.key_head;
  if (elect_one()) {
    if (warp_id == 0) {
      const int64_t index = prepared_index(sizes, work, step);
      const auto load = [&](void* target, int offset, int bytes) {
        full.expect_tx(bytes);
        tma_load_bulk(target, layout.address(scan.prepared, index, offset), bytes, full);
      };
      layout.for_parts(Step::kUsesQ, [&](int offset, int bytes) {
        load(reinterpret_cast<char*>(&stage) + offset, offset, bytes);
      });
      const int v_offset = Layout::kV + work.value_start / kTileWidth * sizeof(SmemTile);
      if (!kLoadsV) load(stage.v_tiles, v_offset, sizeof(SmemTile));
    } else if (warp_id == 1 && by_tma && loads_k) {
      tma_load_rows(stage.k_tiles, kHeadTiles, descriptors.k, call.k, chunk, key_head, 0, full);
    } else if (warp_id == 2 && by_tma && loads_q) {
      tma_load_rows(stage.q_tiles, kHeadTiles, descriptors.q, call.q, chunk, key_head, 0, full);
    } else if (warp_id == 3 && by_tma && kLoadsV) {
      tma_load_rows(stage.v_tiles, 1, descriptors.input, scan.input, chunk, work.head,
                    work.value_start, full);
    }
  }
  __syncwarp();
  if (by_tma) return;
  if (loads_k)
    copy_rows(stage.k_tiles, kHeadTiles, call.k, cache.k, chunk, key_head, 0, sizes.key_dim);
  if (loads_q) copy_rows(stage.q_tiles, kHeadTiles, call.q, {}, chunk, key_head, 0, sizes.key_dim);
  if (kLoadsV) {
    copy_rows(stage.v_tiles, 1, scan.input, cache.v, chunk, work.head, work.value_start,
              sizes.value_dim);
  }
  cp_async_commit();
  cp_async_wait<0>();
  fence_proxy_async();
}

template <Rule kRule, typename Step>
__device__ __forceinline__ void load_and_store(PreparedScanStorage<kRule>& smem, const Call& call,
                                               const Cache& cache, const ScanParams& scan,
                                               const InputDescriptors& descriptors,
                                               bool has_descriptors, const WorkTile& work) {
  constexpr int kStages = PreparedScanStorage<kRule>::kStages;
  constexpr int kFlagsAtOnce = 8;  // reading one takes about as long as a step
  const Sizes& sizes = call.sizes;
  const int warp_id = warp_uniform(warp());
  PipelineState pipe{kStages};
  for (int done = 0; done < work.chunks + kStages; ++done, pipe.advance()) {
    if (done % kFlagsAtOnce == 0) {
      if (lane() < min(kFlagsAtOnce, work.chunks - done)) {
        const int step = step_after<Step>(work, done + lane());
        counter_wait(scan.prepared.ready + prepared_index(sizes, work, step), 1);
      }
      __syncwarp();
      fence_proxy_async_global();
    }
    Stage<kRule, 1>& stage = smem.stages[pipe.index()];
    smem.pipeline.producer_acquire(pipe);
    if (Step::kUsesQ && done >= kStages) {
      const Chunk chunk = work.sequence.chunk(step_after<Step>(work, done - kStages));
      store_rows(stage.v_tiles[0], scan.output, chunk, work.head, work.value_start,
                 sizes.value_dim);
      warpgroup_sync();  // before TMA overwrites the tile
    }
    if (done >= work.chunks) continue;
    load_stage<kRule, Step>(stage, smem.pipeline.full[pipe.index()], call, cache, scan, descriptors,
                            has_descriptors, work, step_after<Step>(work, done), warp_id);
    smem.pipeline.producer_commit(pipe);
  }
}

// It starts while prepare.cu runs, and so after every earlier kernel has ended.
template <typename T, Rule kRule, typename Step>
__global__ void __launch_bounds__(2 * kWarpgroupThreads, 1)
    prepared_scan_kernel(const __grid_constant__ Call call,
                         const __grid_constant__ Cache given_cache,
                         const __grid_constant__ ScanParams scan,
                         const __grid_constant__ InputDescriptors descriptors, bool has_descriptors,
                         int split) {
  using Storage = PreparedScanStorage<kRule>;
  const Cache cache = Step::kBackward ? Cache{} : given_cache;
  Storage& smem = shared_storage<Storage>();
  WorkTile work = get_work_tile(call, cache, scan, blockIdx.x, split);
  work.chunks = warp_uniform(work.chunks);
  if (thread_index() < Storage::kStages)
    smem.pipeline.init(thread_index(), kWarpgroupThreads, kWarpgroupThreads);
  fence_proxy_async();
  __syncthreads();
  if (warpgroup_index() == 0) {
    scan_work_tile<T, Step>(smem, {call.sizes, scan, work}, cache);
  } else {
    load_and_store<kRule, Step>(smem, call, cache, scan, descriptors, has_descriptors, work);
    grid_dependency_wait();  // so that the next kernel follows both
  }
}

template <typename Step>
void launch_prepared_scan(const Call& call, const Cache& cache, const ScanParams& scan,
                          Stream stream) {
  const Sizes& sizes = call.sizes;
  const int split = sizes.value_dim > kTileWidth, ctas = sizes.sequences * sizes.heads << split;
  const int padding_ctas = call.offsets.data ? sizes.heads << split : 0;
  const Pass pass = Step::kBackward ? Pass::kBackward
                    : Step::kUsesQ  ? Pass::kForward
                                    : Pass::kStateOnly;
  const bool has_descriptors = tma_can_load(call, scan.input);
  const InputDescriptors descriptors =
      has_descriptors ? describe_inputs(call, scan.input, stream) : InputDescriptors{};
  prepare_chunks(call, cache, scan, pass, std::max(multiprocessors(stream) - ctas, 1), stream);
  with_type_and_rule(call, [&](auto type, auto rule) {
    constexpr Rule kRule = decltype(rule)::value;
    Grid grid{ctas + padding_ctas, 2 * kWarpgroupThreads, sizeof(PreparedScanStorage<kRule>)};
    grid.starts_early = true;
    launch(prepared_scan_kernel<decltype(type), kRule, Step>, grid, stream, call, cache, scan,
           descriptors, has_descriptors, split);
  });
}

}  // namespace samebits::linattn
