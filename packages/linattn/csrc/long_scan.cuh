// The scan for GDN's long sequences, without a cache or checkpoints: what training runs. It has the
// warpgroups and stages of scan.cuh, and loads by TMA. In a forward pass, the producers also store
// the output.
//
// Grid: one CTA for each work tile.
//
// The limit is the SM's total work, in instructions and in traffic on the shared-memory pipe. The
// kernel leaves out whatever such a call doesn't need, since a short call's time goes largely to
// fetching instructions.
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
  int4 q, k, input;  // TMA coordinates of token 0
};

struct LongScanDescriptors : InputDescriptors {
  TmaDescriptor output;  // a matrix for each head, whose rows are all tokens of the batch
};

// Refills a stage. In a forward pass, its v tiles hold an earlier chunk's output, which must leave
// first. That chunk is a whole one, since others follow it. One thread calls this.
template <typename Step>
__device__ __forceinline__ void issue_copies(LongScanStorage& smem, int index, const Chunk& chunk,
                                             bool has_output, const Sizes& sizes,
                                             const LongScanDescriptors& descriptors,
                                             int value_tiles) {
  Stage<Rule::kGdn>& stage = smem.stages[index];
  Mbarrier &keys_loaded = smem.keys_loaded[index], &full = smem.pipeline.full[index];
  keys_loaded.arrive_and_expect_tx((1 + Step::kUsesQ) * sizeof(stage.k_tiles));
  tma_load_tiles(stage.k_tiles, descriptors.k, smem.k, chunk.token, keys_loaded);
  if (Step::kUsesQ) tma_load_tiles(stage.q_tiles, descriptors.q, smem.q, chunk.token, keys_loaded);
  const int first_column = smem.work.value_start;
  if (has_output) {
    const int row = chunk.batch * sizes.tokens + chunk.token - LongScanStorage::kStages * kChunk;
    const int head = smem.work.head;
    tma_store(stage.v_tiles, descriptors.output, {first_column, row, head});
    if (value_tiles > 1) tma_store(stage.v_tiles + 1, descriptors.output, {kTileWidth, row, head});
    tma_store_wait<0>();
  }
  full.expect_tx(value_tiles * sizeof(SmemTile));
  tma_load_tiles(stage.v_tiles, descriptors.input, smem.input, chunk.token, full, first_column,
                 value_tiles);
}

// Stores the outputs in the stages that no chunk refills. The last may have fewer than 64 rows.
__device__ __forceinline__ void store_last_outputs(LongScanStorage& smem, int producer,
                                                   const Sizes& sizes, const TokenTensor& output,
                                                   int value_tiles) {
  constexpr int kStages = LongScanStorage::kStages;
  const WorkTile& work = smem.work;
#pragma unroll 1
  for (int step = max(work.chunks - kStages, 0); step < work.chunks; ++step) {
    const PipelineState next_use{kStages, (step + kStages) % (2 * kStages)};
    smem.pipeline.producer_acquire(next_use);
    if (producer >= value_tiles) continue;
    store_rows(smem.stages[next_use.index()].v_tiles[producer], output, work.sequence.chunk(step),
               work.head, work.value_start + producer * kTileWidth, sizes.value_dim);
  }
}

template <typename T, typename Step>
__device__ __forceinline__ void produce_by_tma(LongScanStorage& smem, int producer,
                                               const Call& call,
                                               const LongScanDescriptors& descriptors,
                                               int value_tiles) {
  constexpr int kStages = LongScanStorage::kStages;
  const WorkTile& work = smem.work;
  ProducerStorage<Rule::kGdn>& scratch = smem.producers[producer];
  const int chunks = warp_uniform(work.chunks);
  for (int done = producer; done < chunks; done += LongScanTraits::kProducers) {
    const PipelineState pipe{kStages, done % (2 * kStages)};
    Stage<Rule::kGdn>& stage = smem.stages[pipe.index()];
    Chunk chunk = work.sequence.chunk(step_after<Step>(work, done));
    chunk.cached = 0;
    const int warp_id = warp_uniform(warp());
    // Warps 0 and 1 have the least of an inverse to do, so they are the first here.
    if (warp_id == 0) {
      RowScalars<Rule::kGdn> scalars;
      scalars.load(call, Cache{}, chunk, work.head);
      smem.pipeline.producer_acquire(pipe);
      write_row_factors(stage, scratch, scalars, call, chunk);
    } else {
      smem.pipeline.producer_acquire(pipe);
    }
    if (warp_id == 1 && elect_one()) {
      issue_copies<Step>(smem, pipe.index(), chunk, kWritesOutput<Step> && done >= kStages,
                         call.sizes, descriptors, value_tiles);
    }
    __syncwarp();
    smem.keys_loaded[pipe.index()].wait(pipe.phase());
    if (call.normalize) {
#pragma unroll 1
      for (int pass = 0; pass <= Step::kUsesQ; ++pass) {
        SmemTile* tiles = pass ? stage.q_tiles : stage.k_tiles;
        unrolled<kRowsPerThread / 2>([&](int i) { normalize_thread_rows<T, 2>(tiles, 2 * i, 0); });
      }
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
                     const __grid_constant__ LongScanDescriptors descriptors, int split,
                     int value_tiles) {
  using Traits = LongScanTraits;
  constexpr int kConsumerRegisters = kWritesOutput<Step> ? 176 : 168;
  constexpr int kProducerRegisters = 2 * Traits::kRegisters - kConsumerRegisters;
  ScanParams scan = given_scan;
  scan.checkpoints = {};
  if (kWritesOutput<Step>) scan.saved = {};
  LongScanStorage& smem = shared_storage<LongScanStorage>();
  if (thread_index() == 0) {
    const WorkTile work = get_work_tile(call, Cache{}, scan, blockIdx.x, split);
    const int batch = work.sequence.batch, end = work.sequence.start + work.sequence.length;
    smem.work = work;
    smem.q = head_origin(call.q, batch, work.key_head, end);
    smem.k = head_origin(call.k, batch, work.key_head, end);
    smem.input = head_origin(scan.input, batch, work.head, end);
  }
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
    produce_by_tma<T, Step>(smem, warpgroup - kConsumers, call, descriptors, value_tiles);
    if (kWritesOutput<Step>)
      store_last_outputs(smem, warpgroup - kConsumers, call.sizes, scan.output, value_tiles);
  } else {
    warpgroup_reg_realloc<Traits::kRegisters, kConsumerRegisters>();
    if (warpgroup < value_tiles)
      scan_work_tile<T, Step>(smem, {call.sizes, scan, smem.work, warpgroup}, Cache{});
  }
}

inline bool fits_long_scan(const Call& call, const Cache& cache, const ScanParams& scan,
                           const Schedule& schedule) {
  const bool fits_tma =
      tma_can_load(call, scan.input) && int64_t{call.sizes.batch} * call.sizes.tokens <= INT_MAX;
  return call.rule == Rule::kGdn && schedule.work_tiles > 0 && !schedule.is_short &&
         !cache.lengths && !scan.checkpoints.states && fits_tma;
}

template <typename Step>
void launch_long_scan(const Call& call, const ScanParams& scan, const Schedule& schedule,
                      Stream stream) {
  LongScanDescriptors descriptors{describe_inputs(call, scan.input, stream)};
  if (kWritesOutput<Step>) {
    const Sizes& sizes = call.sizes;
    const int rows = sizes.batch * sizes.tokens;
    const int64_t stride = int64_t{sizes.heads} * sizes.value_dim;
    descriptors.output = make_tma_descriptor(
        {scan.output.data, rows, sizes.value_dim, stride, sizes.heads, sizes.value_dim}, kChunk);
  }
  with_type(call, [&](auto type) {
    const Grid grid{schedule.work_tiles, LongScanTraits::kThreads, sizeof(LongScanStorage)};
    launch(long_scan_kernel<decltype(type), Step>, grid, stream, call, scan, descriptors,
           schedule.split, schedule.value_tiles);
  });
}

// Launches whichever kernel suits the call, for a Step that both can run.
template <typename Step>
void launch_best_scan(const Call& call, const Cache& cache, const ScanParams& scan, Stream stream) {
  const Schedule schedule = make_schedule(call, stream);
  if (fits_long_scan(call, cache, scan, schedule))
    return launch_long_scan<Step>(call, scan, schedule, stream);
  launch_scan<Step>(call, cache, scan, schedule, stream);
}

void long_scan_forward(const Call& call, const ScanParams& scan, const Schedule& schedule,
                       Stream stream);

}  // namespace samebits::linattn
