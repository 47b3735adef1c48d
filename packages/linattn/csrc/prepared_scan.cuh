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
#include "samebits/sm90/pipeline.cuh"
#include "scan_consumer.cuh"

namespace samebits::linattn {

template <Rule kRule>
struct PreparedScanStorage {
  static constexpr int kStages = kRule == Rule::kGdn ? 3 : 3;

  Stage<kRule, 1> stages[kStages];
  Pipeline<kStages> pipeline;
};

template <typename Step>
__device__ __forceinline__ int step_after(const WorkTile& work, int done) {
  return Step::kBackward ? work.chunks - 1 - done : done;
}

// Issues the copies of a chunk, which all count on `full`.
template <Rule kRule, typename Step>
__device__ __forceinline__ void load_stage(Stage<kRule, 1>& stage, Mbarrier& full, const Call& call,
                                           const Cache& cache, const ScanParams& scan,
                                           const WorkTile& work, int step) {
  using Layout = PreparedLayout<kRule>;
  const Sizes& sizes = call.sizes;
  const Layout layout(call.normalize);
  const int64_t at = prepared_index(sizes, work, step);
  if (warp_uniform(warp()) == 0 && elect_one()) {
    layout.for_parts(Step::kUsesQ, [&](int offset, int bytes) {
      full.expect_tx(bytes);
      tma_load_bulk(reinterpret_cast<char*>(&stage) + offset,
                    layout.address(scan.prepared, at, offset), bytes, full);
    });
  }
  __syncwarp();
  const Chunk chunk = work.sequence.chunk(step);
  if (!layout.has_keys) {
    copy_rows(stage.k_tiles, kHeadTiles, call.k, cache.k, chunk, work.key_head, 0, sizes.key_dim);
    if (Step::kUsesQ)
      copy_rows(stage.q_tiles, kHeadTiles, call.q, {}, chunk, work.key_head, 0, sizes.key_dim);
  }
  if (Layout::kHasV && !Step::kBackward) {
    // The tile may not be aligned in global memory as its type says, so this adds bytes.
    const char* tile = layout.address(scan.prepared, at, Layout::kV) +
                       work.value_start / kTileWidth * sizeof(SmemTile);
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      uint4* own = &thread_vector(stage.v_tiles[0], i);
      cp_async<16>(own, tile + sizeof(uint4) * (own - stage.v_tiles[0].vectors));
    }
  } else {
    copy_rows(stage.v_tiles, 1, scan.input, cache.v, chunk, work.head, work.value_start,
              sizes.value_dim);
  }
  full.arrive_after_cp_async();
}

template <Rule kRule, typename Step>
__device__ __forceinline__ void load_and_store(PreparedScanStorage<kRule>& smem, const Call& call,
                                               const Cache& cache, const ScanParams& scan,
                                               const WorkTile& work) {
  constexpr int kStages = PreparedScanStorage<kRule>::kStages;
  constexpr int kFlagsAtOnce = 8;  // reading one takes about as long as a step
  const Sizes& sizes = call.sizes;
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
    if (const int ahead = done + 2; ahead < work.chunks) {
      const int step = step_after<Step>(work, ahead);
      const Chunk chunk = work.sequence.chunk(step);
      const PreparedLayout<kRule> layout(call.normalize);
      if (scan.prepared.tune & 2) prefetch_rows(scan.input, chunk, work.head, sizes.value_dim);
      if (scan.prepared.tune & 4) {
        if (!layout.has_keys) {
          prefetch_rows(call.k, chunk, work.key_head, sizes.key_dim);
          if (Step::kUsesQ) prefetch_rows(call.q, chunk, work.key_head, sizes.key_dim);
        }
        if (work.value_start == 0 && thread_index() == 160)
          layout.for_parts(Step::kUsesQ, [&](int offset, int bytes) {
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(layout.address(scan.prepared, prepared_index(sizes, work, step), offset)), "r"(bytes));
          });
        __syncwarp();
      }
    }
    // A thread stores the vectors of v's tile that it then loads, so no barrier is needed.
    Stage<kRule, 1>& stage = smem.stages[pipe.index()];
    smem.pipeline.producer_acquire(pipe);
    if (Step::kUsesQ && done >= kStages) {
      const Chunk chunk = work.sequence.chunk(step_after<Step>(work, done - kStages));
      store_rows(stage.v_tiles[0], scan.output, chunk, work.head, work.value_start,
                 sizes.value_dim);
    }
    if (done < work.chunks && (scan.prepared.tune & 16) && done >= kStages) {
      smem.pipeline.producer_commit(pipe);
    } else if (done < work.chunks) {
      load_stage<kRule, Step>(stage, smem.pipeline.full[pipe.index()], call, cache, scan, work,
                              step_after<Step>(work, done));
    }
  }
}

template <typename T, Rule kRule, typename Step>
__device__ __forceinline__ void consume(PreparedScanStorage<kRule>& smem, const Sizes& sizes,
                                        const Cache& cache, const ScanParams& scan,
                                        const WorkTile& work) {
  if (work.sequence.slot < 0) ChunkContext{sizes, scan, work}.template fill_output<T>();
  State state;
  state.fill(work.sequence.fill_value());
  if (work.state_in) state.load(sizes, work.state_in, work.value_start);
  PipelineState pipe{PreparedScanStorage<kRule>::kStages};
  for (int done = 0;; ++done, pipe.advance()) {
    const ChunkContext context{sizes, scan, work, 0, step_after<Step>(work, done)};
    float* destination = Step::kBackward ? nullptr : context.state_destination(cache);
    if (__builtin_expect(destination != nullptr, false))
      state.store(sizes, destination, work.value_start);
    if (done == work.chunks) break;
    smem.pipeline.consumer_wait(pipe);
    if (kRule == Rule::kGdn) fence_proxy_async();  // for q and k that came by cp.async
    Step::template run<T>(state, smem.stages[pipe.index()], context);
    smem.pipeline.consumer_release(pipe);
  }
  if (scan.state_out && work.number < sizes.sequences)
    state.store(sizes, state_at(scan.state_out, sizes, work.number, work.head), work.value_start);
}

// It starts while prepare.cu runs, and so after every earlier kernel has ended.
template <typename T, Rule kRule, typename Step>
__global__ void __launch_bounds__(2 * kWarpgroupThreads, 1)
    prepared_scan_kernel(const __grid_constant__ Call call,
                         const __grid_constant__ Cache given_cache,
                         const __grid_constant__ ScanParams scan, int split) {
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
    consume<T, kRule, Step>(smem, call.sizes, cache, scan, work);
  } else {
    load_and_store<kRule, Step>(smem, call, cache, scan, work);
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
  const bool serial = scan.prepared.tune & 8;
  prepare_chunks(call, cache, scan, pass, std::max(multiprocessors(stream) - (serial ? 0 : ctas), 1), stream);
  with_type_and_rule(call, [&](auto type, auto rule) {
    constexpr Rule kRule = decltype(rule)::value;
    Grid grid{ctas + padding_ctas, 2 * kWarpgroupThreads, sizeof(PreparedScanStorage<kRule>)};
    grid.starts_early = !serial;
    launch(prepared_scan_kernel<decltype(type), kRule, Step>, grid, stream, call, cache, scan,
           split);
  });
}

}  // namespace samebits::linattn
