// The frame that both scans share. A block's producer warpgroups prepare chunks into a ring of
// stages, running ahead even into the next job. Each of its consumer warpgroups carries 64 rows of
// the V x K state through them.
#pragma once

#include "prepare.cuh"
#include "state.cuh"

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

// What a consumer's step works on. The job stays in shared memory, since registers are all taken.
struct Place {
  const Sizes& sizes;
  const Scan& scan;
  const Job& job;
  int consumer, step;

  __device__ __forceinline__ int top() const { return job.left + consumer * kPanelWidth; }

  // Its rows of this chunk's matrix of V x `width`.
  __device__ __forceinline__ char* saved_matrix(char* saved, int width) const {
    const int64_t number = int64_t{job.first_chunk + step} * sizes.heads + job.head;
    return saved + number * (2 * sizes.value_dim * width);
  }

  // Through the consumer's panel of values, which it has read by now.
  __device__ __forceinline__ void store_output(const Operand& transposed, Panel& values) const {
    values.store_transposed(transposed);
    sync_warpgroup();
    store_rows(values, scan.output, job.sequence.chunk(step), job.head, top(), sizes.value_dim);
  }

  // For a sequence with nothing to compute.
  template <typename T>
  __device__ __forceinline__ void fill_output() const {
    const Sequence& sequence = job.sequence;
    const uint32_t pair = pack<T>(sequence.filler(), sequence.filler());
    const int column = top() + own_column();
    if (!scan.output.data || column >= sizes.value_dim) return;
#pragma unroll 1
    for (int row = own_row(0); row < sequence.length; row += 16) {
      char* start = address(scan.output, sequence.batch, sequence.start + row, job.head);
      *reinterpret_cast<uint4*>(start + 2 * column) = {pair, pair, pair, pair};
    }
  }

  // Before this step of a forward scan, the state may be wanted as a checkpoint or by the cache.
  __device__ __forceinline__ float* keeper_of_state(const Cache& cache) const {
    const Checkpoints& checkpoints = scan.checkpoints;
    if (checkpoints.states && step < job.chunks && step % checkpoints.every == 0) {
      const int64_t row = checkpoints.offsets[job.number] + step / checkpoints.every;
      return state_at(checkpoints.states, sizes, row, job.head);
    }
    const bool commits = cache.lengths && step > 0 && step == job.sequence.whole_chunks();
    return commits ? state_at(scan.first, sizes, job.sequence.slot, job.head) : nullptr;
  }
};

// Rounds the state into `operands`, decays it, and returns `operands panels^T`.
template <typename T, Rule kRule>
__device__ __forceinline__ Matrix read_state(State& state, Operand (&operands)[kPanels],
                                             const Panel* panels, const Stage<kRule>& stage,
                                             const Place& place) {
  const Sizes& sizes = place.sizes;
  operands[0] = rounded<T>(state.panels[0]), operands[1] = rounded<T>(state.panels[1]);
  if (place.scan.saved.states) {
    char* matrix = place.saved_matrix(place.scan.saved.states, sizes.key_dim);
    const int top = place.top();
    save_squares(operands[0], matrix, sizes.value_dim, sizes.key_dim, top, 0);
    save_squares(operands[1], matrix, sizes.value_dim, sizes.key_dim, top, kPanelWidth);
  }
  state.decay(stage);
  Matrix product;
  begin_products(operands[0], operands[1], state.panels[0], state.panels[1]);
#pragma unroll
  for (int p = 0; p < kPanels; ++p) start_product<T, kAsIs>(product, operands[p], panels[p], p > 0);
  commit_products();
  wait_for_products(product);
  return product;
}

template <typename T, Rule kRule, bool kBackward>
__device__ __forceinline__ void produce(Ring<kRule>& ring, Turn turn, int producer,
                                        const Call& call, const Cache& cache, const Scan& scan,
                                        const Schedule& schedule) {
  for (int at = 0; Jobs::has(schedule, at); ++at) {
    const Job& job = ring.jobs.list[at];
    for (int done = 0; uniform(done < job.chunks); ++done, turn.advance()) {
      if (turn.count % Roles<kRule>::kProducers != producer) continue;
      const int step = kBackward ? job.chunks - 1 - done : done;
      // With few heads, latency is the limit. Where bandwidth is, prefetching only costs.
      if (Roles<kRule>::kLight && !kBackward && schedule.split) prefetch_chunk(call, job, step);
      const auto claim = [&] { ring.emptied[turn.stage()].wait(turn.lap() ^ 1); };
      prepare<T, kRule, kBackward>(ring.stages[turn.stage()], ring.workspaces[producer], call,
                                   cache, scan.input, job, step, schedule.panels, claim);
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
  const auto first_state = [&](const Job& job) {
    const bool wanted = scan.first && uniform(job.sequence.slot >= 0 && (job.chunks || scan.last));
    return wanted ? state_at(scan.first, sizes, job.sequence.slot, job.head) : nullptr;
  };
  const auto start_landing = [&](int at) {
    if (!lands || !Jobs::has(schedule, at)) return;
    const Place place = place_of(at);
    if (float* first = first_state(place.job)) ring.landing().start_copy(sizes, first, place.top());
  };

  start_landing(0);
  for (int at = 0; Jobs::has(schedule, at); ++at) {
    const Job& job = ring.jobs.list[at];
    if (job.sequence.slot < 0) place_of(at).template fill_output<T>();
    State state;
    float* first = first_state(job);
    if (lands && uniform(first != nullptr)) {
      state.load(ring.landing());
    } else {
      state.fill(job.sequence.filler());
      if (first) state.load(sizes, first, place_of(at).top());
    }
    start_landing(at + 1);

    for (int done = 0;; ++done, turn.advance()) {
      const Place place = place_of(at, Step::kBackward ? job.chunks - 1 - done : done);
      if (float* keeper = Step::kBackward ? nullptr : place.keeper_of_state(cache)) {
        state.store(sizes, keeper, place.top());
      }
      if (uniform(done == job.chunks)) break;
      ring.filled[turn.stage()].wait(turn.lap());
      Step::template run<T>(state, ring.stages[turn.stage()], place);
      ring.emptied[turn.stage()].arrive();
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
    produce<T, kRule, Step::kBackward>(ring, turn, role - kConsumers, call, cache, scan, schedule);
  } else {
    change_registers<Role::kRegisters, Role::kConsumerRegisters>();
    if (role < schedule.panels)
      consume<T, kRule, Step>(ring, turn, role, call, cache, scan, schedule);
  }
}

template <typename Step>
void launch_scan(const Call& call, const Cache& cache, const Scan& scan, Stream stream) {
  const Schedule schedule = schedule_of(call, stream);
  if (schedule.jobs == 0) return;
  with_type_and_rule(call, [&](auto type, auto rule) {
    constexpr Rule kRule = decltype(rule)::value;
    static_assert(sizeof(Ring<kRule>) <= 227 * 1024);
    const Grid grid{schedule.blocks, Roles<kRule>::kThreads, sizeof(Ring<kRule>)};
    launch(scan_kernel<decltype(type), kRule, Step>, grid, stream, call, cache, scan, schedule);
  });
}

}  // namespace samebits::linattn
