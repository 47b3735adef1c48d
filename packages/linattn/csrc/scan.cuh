// The frame that both scans share. A block's producer warpgroups prepare chunks into a ring of
// stages, running ahead even into the next job. Each of its consumer warpgroups carries 64 rows of
// the V x K state through them.
#pragma once

#include "prepare.cuh"
#include "step.cuh"

namespace samebits::linattn {

constexpr int kConsumers = kPanels;

// One gate a head is light on registers and shared memory, so two producers take turns.
template <Rule kRule>
struct Roles {
  static constexpr bool kLight = kRule == Rule::kGdn;
  static constexpr int kProducers = kLight ? 2 : 1, kStages = kProducers + 1;
  static constexpr int kThreads = (kConsumers + kProducers) * kWarpgroup;
  static constexpr int kRegisters = kLight ? 128 : 168;  // at the launch
  static constexpr int kConsumerRegisters = kLight ? 160 : 168,
                       kProducerRegisters = kLight ? 96 : 168;

  // When reading states is much of the work, as in decode, they land in the third stage.
  static __device__ __forceinline__ bool lands(const Scan& scan, const Schedule& schedule) {
    return kLight && schedule.is_short && scan.first;
  }
};

template <Rule kRule>
struct Ring {
  static constexpr int kStages = Roles<kRule>::kStages;

  Stage<kRule> stages[kStages];
  Workspace<kRule> workspaces[Roles<kRule>::kProducers];
  Barrier filled[kStages], emptied[kStages];
  Jobs jobs;

  __device__ __forceinline__ Landing& landing() {
    static_assert(sizeof(Landing) * 4 * kConsumers <= sizeof(CommonStage));
    return reinterpret_cast<Landing*>(&stages[kStages - 1])[thread() / 32];
  }
};

// Counts a block's chunks, modulo two laps of the ring.
struct Turn {
  int stages, count = 0;

  __device__ __forceinline__ int lap() const { return count >= stages; }
  __device__ __forceinline__ int stage() const { return count - (lap() ? stages : 0); }
  __device__ __forceinline__ void advance() { count = count + 1 == 2 * stages ? 0 : count + 1; }
};

template <typename T, Rule kRule, typename Step>
__device__ __forceinline__ void produce(Ring<kRule>& ring, Turn turn, int producer,
                                        const Call& call, const Cache& cache, const Scan& scan,
                                        const Schedule& schedule) {
  for (int at = 0; Jobs::has(schedule, at); ++at) {
    const Job& job = ring.jobs.list[at];
    for (int done = 0; uniform(done < job.chunks); ++done, turn.advance()) {
      if (turn.count % Roles<kRule>::kProducers != producer) continue;
      const int step = Step::kBackward ? job.chunks - 1 - done : done;
      const auto claim = [&] { ring.emptied[turn.stage()].wait(turn.lap() ^ 1); };
      prepare<T, kRule, Step>(ring.stages[turn.stage()], ring.workspaces[producer], call, cache,
                              scan.input, job, step, schedule.panels, claim);
      ring.filled[turn.stage()].arrive();
    }
  }
}

template <typename T, Rule kRule, typename Step>
__device__ __forceinline__ void consume(Ring<kRule>& ring, Turn turn, int consumer,
                                        const Call& call, const Cache& cache, const Scan& scan,
                                        const Schedule& schedule) {
  const Sizes& sizes = call.sizes;
  const bool lands = Roles<kRule>::lands(scan, schedule);
  const auto place_of = [&](int at, int step = 0) {
    return Place{sizes, scan, ring.jobs.list[at], consumer, step};
  };
  const auto start_landing = [&](int at) {
    if (!lands || !Jobs::has(schedule, at)) return;
    const Place place = place_of(at);
    if (place.job.first) ring.landing().start_copy(sizes, place.job.first, place.top());
  };
  const auto take_stage = [&](auto step) {
    ring.filled[turn.stage()].wait(turn.lap());
    step(ring.stages[turn.stage()]);
    ring.emptied[turn.stage()].arrive();
    turn.advance();
  };

  start_landing(0);
  for (int at = 0; Jobs::has(schedule, at); ++at) {
    const Job& job = ring.jobs.list[at];
    if (job.sequence.slot < 0) place_of(at).template fill_output<T>();
    State state;
    if (lands && uniform(job.first != nullptr)) {
      state.load(ring.landing());
    } else {
      state.fill(job.sequence.filler());
      if (job.first) state.load(sizes, job.first, place_of(at).top());
    }
    start_landing(at + 1);

    const int carried = uniform(kGivesOutput<Step> ? job.carried : job.chunks);
    for (int done = 0;; ++done) {
      const Place place = place_of(at, Step::kBackward ? job.chunks - 1 - done : done);
      float* keeper = Step::kBackward ? nullptr : place.keeper_of_state(cache);
      if (__builtin_expect(keeper != nullptr, false)) state.store(sizes, keeper, place.top());
      if (done == carried) break;
      take_stage([&](Stage<kRule>& stage) { Step::template run<T>(state, stage, place); });
    }
    if constexpr (kGivesOutput<Step>) {
      if (uniform(carried < job.chunks)) {
        take_stage([&](Stage<kRule>& stage) {
          Step::template run_last<T>(state, stage, place_of(at, carried));
        });
        continue;
      }
    }
    if (scan.last && job.number < sizes.sequences) {
      state.store(sizes, state_at(scan.last, sizes, job.number, job.head), place_of(at).top());
    }
  }
}

// Zeroes what no producer writes: the upper triangles, and channels past a narrow head's.
template <Rule kRule>
__device__ __forceinline__ void clear(Stage<kRule>& stage) {
  for (int at = thread(); at < kChunk * 8; at += Roles<kRule>::kThreads) {
    stage.scores.vectors[at] = stage.inverse.vectors[at] = uint4{};
    if constexpr (kRule != Rule::kGdn) {
      stage.erasers()[0].vectors[at] = stage.erasers()[1].vectors[at] = uint4{};
      if (at < kWidest) stage.decay[at] = 0;
    }
  }
}

template <typename T, Rule kRule, typename Step>
__global__ void __launch_bounds__(Roles<kRule>::kThreads, 1)
    scan_kernel(const __grid_constant__ Call call, const __grid_constant__ Cache given_cache,
                const __grid_constant__ Scan scan, const __grid_constant__ Schedule schedule) {
  using Role = Roles<kRule>;
  const Cache cache = Step::kBackward ? Cache{} : given_cache;
  if (kGivesOutput<Step> && blockIdx.x >= schedule.blocks) {
    return hold_token<T>(call, cache, blockIdx.x - schedule.blocks, schedule.readers);
  }
  Ring<kRule>& ring = shared_memory<Ring<kRule>>();
  ring.jobs.read(call, cache, scan, schedule);
  for (Stage<kRule>& stage : ring.stages) clear(stage);
  if (thread() < Role::kStages) {
    ring.filled[thread()].expect(kWarpgroup);
    ring.emptied[thread()].expect(kWarpgroup * schedule.panels);
  }
  __syncthreads();

  const Turn turn{Role::kStages - Role::lands(scan, schedule)};
  const int role = warpgroup();
  if (role >= kConsumers) {
    change_registers<Role::kRegisters, Role::kProducerRegisters>();
    produce<T, kRule, Step>(ring, turn, role - kConsumers, call, cache, scan, schedule);
    if (kGivesOutput<Step> && role == kConsumers) ring.jobs.count_tokens(cache, schedule);
  } else {
    change_registers<Role::kRegisters, Role::kConsumerRegisters>();
    if (role < schedule.panels)
      consume<T, kRule, Step>(ring, turn, role, call, cache, scan, schedule);
  }
}

template <typename Step>
void launch_scan(const Call& call, const Cache& cache, const Scan& scan, Stream stream) {
  const Schedule schedule = schedule_of(call, cache, stream);
  if (schedule.jobs == 0) return;
  with_type_and_rule(call, [&](auto type, auto rule) {
    constexpr Rule kRule = decltype(rule)::value;
    static_assert(sizeof(Ring<kRule>) <= 227 * 1024);
    const int holders = schedule.readers ? call.sizes.sequences : 0;
    const Grid grid{schedule.blocks + holders, Roles<kRule>::kThreads, sizeof(Ring<kRule>)};
    launch(scan_kernel<decltype(type), kRule, Step>, grid, stream, call, cache, scan, schedule);
  });
}

}  // namespace samebits::linattn
