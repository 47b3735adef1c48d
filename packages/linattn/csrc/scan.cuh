// The scan kernel, forward and backward. A `Step` supplies the consumers' arithmetic.
//
// Grid: one CTA for each work tile (a sequence and a head), or one for several short ones.
//
// Warpgroups 0 and 1, the consumers: each keeps 64 rows of the V x K state in registers, and takes
// them through the chunks in order.
//
// Warpgroup 2, and 3 for GDN, the producers: they load a chunk, apply the norm and gates, and put
// a_qk and the inverse into a pipeline stage. They run ahead, even into the next work tile.
#pragma once

#include "samebits/sm90/pipeline.cuh"
#include "scan_consumer.cuh"
#include "scan_producer.cuh"

namespace samebits::linattn {

constexpr int kConsumers = kHeadTiles;

// A scalar gate needs fewer registers and less shared memory, so two producers take turns.
template <Rule kRule>
struct ScanTraits {
  static constexpr bool kScalarGate = kRule == Rule::kGdn;
  static constexpr int kProducers = kScalarGate ? 2 : 1, kStages = kProducers + 1;
  static constexpr int kThreads = (kConsumers + kProducers) * kWarpgroupThreads;
  static constexpr int kRegisters = kScalarGate ? 128 : 168;  // at the launch
  static constexpr int kConsumerRegisters = kScalarGate ? 160 : 168,
                       kProducerRegisters = kScalarGate ? 96 : 168;

  // When loading states is much of the work, as in decode, the last stage becomes a prefetch buffer
  // for them.
  static __device__ __forceinline__ bool prefetches_states(const ScanParams& scan,
                                                           const Schedule& schedule) {
    return kScalarGate && schedule.is_short && scan.state_in;
  }
};

template <Rule kRule>
struct ScanStorage {
  static constexpr int kStages = ScanTraits<kRule>::kStages;

  Stage<kRule> stages[kStages];
  ProducerStorage<kRule> producers[ScanTraits<kRule>::kProducers];
  Pipeline<kStages> pipeline;
  WorkList work_list;

  __device__ __forceinline__ StatePrefetchBuffer& prefetch_buffer() {
    static_assert(sizeof(StatePrefetchBuffer) * 4 * kConsumers <= sizeof(Stage<kRule>));
    return reinterpret_cast<StatePrefetchBuffer*>(&stages[kStages - 1])[thread_index() / 32];
  }
};

template <typename T, Rule kRule, typename Step>
__device__ __forceinline__ void produce(ScanStorage<kRule>& smem, PipelineState pipe, int producer,
                                        const Call& call, const Cache& cache,
                                        const ScanParams& scan, const Schedule& schedule) {
  for (int at = 0; WorkList::has(schedule, at); ++at) {
    const WorkTile& work = smem.work_list.list[at];
    for (int done = 0; warp_uniform(done < work.chunks); ++done, pipe.advance()) {
      if (pipe.count % ScanTraits<kRule>::kProducers != producer) continue;
      const int step = step_after<Step>(work, done);
      const auto acquire_stage = [&] { smem.pipeline.producer_acquire(pipe); };
      produce_stage<T, kRule, Step>(smem.stages[pipe.index()], smem.producers[producer], call,
                                    cache, scan.input, work, step, schedule.value_tiles,
                                    acquire_stage);
      smem.pipeline.producer_commit(pipe);
    }
  }
}

template <typename T, Rule kRule, typename Step>
__device__ __forceinline__ void consume(ScanStorage<kRule>& smem, PipelineState pipe, int consumer,
                                        const Call& call, const Cache& cache,
                                        const ScanParams& scan, const Schedule& schedule) {
  const Sizes& sizes = call.sizes;
  const bool prefetches_states = ScanTraits<kRule>::prefetches_states(scan, schedule);
  const auto context_of = [&](int at, int step = 0) {
    return ChunkContext{sizes, scan, smem.work_list.list[at], consumer, step};
  };
  const auto prefetch_state = [&](int at) {
    if (!prefetches_states || !WorkList::has(schedule, at)) return;
    const ChunkContext context = context_of(at);
    if (context.work.state_in)
      smem.prefetch_buffer().issue_load(sizes, context.work.state_in, context.value_start());
  };
  const auto with_next_stage = [&](auto step) {
    smem.pipeline.consumer_wait(pipe);
    step(smem.stages[pipe.index()]);
    smem.pipeline.consumer_release(pipe);
    pipe.advance();
  };

  prefetch_state(0);
  for (int at = 0; WorkList::has(schedule, at); ++at) {
    const WorkTile& work = smem.work_list.list[at];
    if (work.sequence.slot < 0) context_of(at).template fill_output<T>();
    State state;
    if (prefetches_states && warp_uniform(work.state_in != nullptr)) {
      state.load(smem.prefetch_buffer());
    } else {
      state.fill(work.sequence.fill_value());
      if (work.state_in) state.load(sizes, work.state_in, context_of(at).value_start());
    }
    prefetch_state(at + 1);

    const int state_steps = warp_uniform(kWritesOutput<Step> ? work.state_steps : work.chunks);
    for (int done = 0;; ++done) {
      const ChunkContext context = context_of(at, step_after<Step>(work, done));
      float* destination = Step::kBackward ? nullptr : context.state_destination(cache);
      if (__builtin_expect(destination != nullptr, false))
        state.store(sizes, destination, context.value_start());
      if (done == state_steps) break;
      with_next_stage([&](Stage<kRule>& stage) { Step::template run<T>(state, stage, context); });
    }
    if constexpr (kWritesOutput<Step>) {
      if (warp_uniform(state_steps < work.chunks)) {
        with_next_stage([&](Stage<kRule>& stage) {
          Step::template run_output_only<T>(state, stage, context_of(at, state_steps));
        });
        continue;
      }
    }
    if (scan.state_out && work.number < sizes.sequences) {
      state.store(sizes, state_at(scan.state_out, sizes, work.number, work.head),
                  context_of(at).value_start());
    }
  }
}

template <typename T, Rule kRule, typename Step>
__global__ void __launch_bounds__(ScanTraits<kRule>::kThreads, 1)
    scan_kernel(const __grid_constant__ Call call, const __grid_constant__ Cache given_cache,
                const __grid_constant__ ScanParams scan,
                const __grid_constant__ Schedule schedule) {
  using Traits = ScanTraits<kRule>;
  const Cache cache = Step::kBackward ? Cache{} : given_cache;
  ScanStorage<kRule>& smem = shared_storage<ScanStorage<kRule>>();
  smem.work_list.read(call, cache, scan, schedule);
  for (Stage<kRule>& stage : smem.stages) clear<Traits::kThreads>(stage);
  if (thread_index() < Traits::kStages) {
    smem.pipeline.init(thread_index(), kWarpgroupThreads, kWarpgroupThreads * schedule.value_tiles);
  }
  __syncthreads();

  const PipelineState pipe{Traits::kStages - Traits::prefetches_states(scan, schedule)};
  const int warpgroup = warpgroup_index();
  if (warpgroup >= kConsumers) {
    warpgroup_reg_realloc<Traits::kRegisters, Traits::kProducerRegisters>();
    produce<T, kRule, Step>(smem, pipe, warpgroup - kConsumers, call, cache, scan, schedule);
  } else {
    warpgroup_reg_realloc<Traits::kRegisters, Traits::kConsumerRegisters>();
    if (warpgroup < schedule.value_tiles)
      consume<T, kRule, Step>(smem, pipe, warpgroup, call, cache, scan, schedule);
  }
}

template <typename Step>
void launch_scan(const Call& call, const Cache& cache, const ScanParams& scan,
                 const Schedule& schedule, Stream stream) {
  if (schedule.work_tiles == 0) return;
  with_type_and_rule(call, [&](auto type, auto rule) {
    constexpr Rule kRule = decltype(rule)::value;
    const Grid grid{schedule.ctas, ScanTraits<kRule>::kThreads, sizeof(ScanStorage<kRule>)};
    launch(scan_kernel<decltype(type), kRule, Step>, grid, stream, call, cache, scan, schedule);
  });
}

}  // namespace samebits::linattn
