// The scan for GDN's long sequences, without a cache or checkpoints: what training runs. It has the
// warpgroups, stages and steps of scan.cuh, and loads by TMA.
//
// Grid: one CTA for each work tile.
//
// The limit is the shared-memory pipe, which cp.async also occupies. The kernel leaves out whatever
// such a call doesn't need, since a short call's time goes largely to fetching instructions.
#pragma once

#include "scan.cuh"
#include "tma_inputs.cuh"

namespace samebits::linattn {

using LongScanTraits = ScanTraits<Rule::kGdn>;

struct LongScanStorage {
  static constexpr int kStages = LongScanTraits::kStages;

  Stage<Rule::kGdn> stages[kStages];
  ProducerStorage<Rule::kGdn> producers[LongScanTraits::kProducers];
  Pipeline<kStages> pipeline;
  Mbarrier keys_loaded[kStages];  // q and k; v counts on the pipeline's barrier
  WorkTile work;
};

template <typename T, typename Step>
__device__ __forceinline__ void produce_by_tma(LongScanStorage& smem, int producer,
                                               const Call& call, const TokenTensor& input,
                                               const InputDescriptors& descriptors,
                                               int value_tiles) {
  constexpr int kStages = LongScanStorage::kStages;
  const WorkTile& work = smem.work;
  ProducerStorage<Rule::kGdn>& scratch = smem.producers[producer];
  const int chunks = warp_uniform(work.chunks);
  for (int done = producer; done < chunks; done += LongScanTraits::kProducers) {
    const PipelineState pipe{kStages, done % (2 * kStages)};
    Stage<Rule::kGdn>& stage = smem.stages[pipe.index()];
    Mbarrier& keys_loaded = smem.keys_loaded[pipe.index()];
    Chunk chunk = work.sequence.chunk(step_after<Step>(work, done));
    chunk.cached = 0;
    const int warp_id = warp_uniform(warp());
    if (warp_id == 1) {
      RowScalars<Rule::kGdn> scalars;
      scalars.load(call, Cache{}, chunk, work.head);
      smem.pipeline.producer_acquire(pipe);
      write_row_factors(stage, scratch, scalars, call, chunk);
    } else {
      smem.pipeline.producer_acquire(pipe);
    }
    // Warp 0 has the least of an inverse to do, so it is the first here.
    if (warp_id == 0 && elect_one()) {
      const int head = work.key_head;
      tma_load_rows(stage.k_tiles, kHeadTiles, descriptors.k, call.k, chunk, head, 0, keys_loaded);
      if (Step::kUsesQ)
        tma_load_rows(stage.q_tiles, kHeadTiles, descriptors.q, call.q, chunk, head, 0,
                      keys_loaded);
      keys_loaded.arrive();
      tma_load_rows(stage.v_tiles, value_tiles, descriptors.input, input, chunk, work.head,
                    work.value_start, smem.pipeline.full[pipe.index()]);
    }
    __syncwarp();
    keys_loaded.wait(pipe.phase());
    if (call.normalize) {
#pragma unroll 1
      for (int pass = 0; pass <= Step::kUsesQ; ++pass)
        normalize_thread_rows<T, kRowsPerThread>(pass ? stage.q_tiles : stage.k_tiles, 0, 0);
      fence_proxy_async();
    }
    warpgroup_sync();
    scalar_gate_intra<T, Step::kUsesQ>(stage, scratch, call.scale);
    invert<T>(stage.inverse, scratch);
    fence_proxy_async();
    smem.pipeline.producer_commit(pipe);
  }
}

template <typename T, typename Step>
__global__ void __launch_bounds__(LongScanTraits::kThreads, 1)
    long_scan_kernel(const __grid_constant__ Call call,
                     const __grid_constant__ ScanParams given_scan,
                     const __grid_constant__ InputDescriptors descriptors, int split,
                     int value_tiles) {
  using Traits = LongScanTraits;
  constexpr int kConsumerRegisters = 168, kProducerRegisters = 88;
  ScanParams scan = given_scan;
  scan.checkpoints = {};
  if (kWritesOutput<Step>) scan.saved = {};
  LongScanStorage& smem = shared_storage<LongScanStorage>();
  if (thread_index() == 0) smem.work = get_work_tile(call, Cache{}, scan, blockIdx.x, split);
  if (thread_index() == 32) {
#pragma unroll
    for (int index = 0; index < Traits::kStages; ++index) {
      smem.pipeline.init(index, kWarpgroupThreads, kWarpgroupThreads * value_tiles);
      smem.keys_loaded[index].init(1);
    }
    tma_prefetch_descriptor(descriptors.k);
    tma_prefetch_descriptor(descriptors.q);
    tma_prefetch_descriptor(descriptors.input);
  }
  for (Stage<Rule::kGdn>& stage : smem.stages) stage.inverse.vectors[thread_index()] = uint4{};
  fence_proxy_async();
  __syncthreads();

  const int warpgroup = warpgroup_index();
  if (warpgroup >= kConsumers) {
    warpgroup_reg_realloc<Traits::kRegisters, kProducerRegisters>();
    produce_by_tma<T, Step>(smem, warpgroup - kConsumers, call, scan.input, descriptors,
                            value_tiles);
  } else {
    warpgroup_reg_realloc<Traits::kRegisters, kConsumerRegisters>();
    if (warpgroup < value_tiles)
      scan_work_tile<T, Step>(smem, {call.sizes, scan, smem.work, warpgroup}, Cache{});
  }
}

// Launches whichever of the two kernels suits the call.
template <typename Step>
void launch_best_scan(const Call& call, const Cache& cache, const ScanParams& scan, Stream stream) {
  const Schedule schedule = make_schedule(call, stream);
  if (schedule.work_tiles == 0) return;
  const bool has_extras =
      cache.lengths || scan.checkpoints.states || (kWritesOutput<Step> && scan.saved.states);
  if (call.rule != Rule::kGdn || schedule.is_short || has_extras || !tma_can_load(call, scan.input))
    return launch_scan<Step>(call, cache, scan, schedule, stream);
  const InputDescriptors descriptors = describe_inputs(call, scan.input, stream);
  with_type(call, [&](auto type) {
    const Grid grid{schedule.work_tiles, LongScanTraits::kThreads, sizeof(LongScanStorage)};
    launch(long_scan_kernel<decltype(type), Step>, grid, stream, call, scan, descriptors,
           schedule.split, schedule.value_tiles);
  });
}

}  // namespace samebits::linattn
