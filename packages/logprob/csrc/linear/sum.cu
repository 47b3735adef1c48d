// Forward: a tile's logits go from the accumulators into integer sums, and never to memory.
#include "../message.cuh"
#include "logits.cuh"

namespace samebits::logprob {
namespace {

// Tiles start on a group's boundary, so each thread has one group of a slab.
template <bool Stats>
struct SumGroups : LogitsEpilogue {
  Targets targets;
  RowOptions options;
  Shard shard;

  struct State {
    Summary<Stats> summary;
    float scale;
    int first_target, last_target;  // as columns: most groups lie outside them
  };

  __device__ __forceinline__ State begin(int row) const {
    const float temperature =
        options.temperatures ? options.temperatures[row] : options.temperature;
    State state{Summary<Stats>::empty(), float(kLog2e) / temperature, INT_MAX, INT_MIN};
#pragma unroll 1
    for (int64_t k = 0; k < targets.per_row; ++k) {
      const int64_t id = target_id(targets, row, k);
      if (id < shard.start || id >= shard.stop) continue;
      state.first_target = min(state.first_target, int(id) - shard.start);
      state.last_target = max(state.last_target, int(id) - shard.start);
    }
    return state;
  }

  __device__ __forceinline__ void take(State& state, const Slab& slab) const {
    const int at = slab.half() * kGroup, column = slab.column + at;
    if (column >= logits.width) return;
    if (!logits.are_the_sums()) finish_in_place(slab, at);
    if (column <= state.last_target && column + kGroup > state.first_target) pick(slab, column);
    if (column < 0 || column + kGroup > logits.width) return keep_edge(slab, column);
    float z[kGroup];
    slab.get(z, at);
    add_group(state.summary, z, state.scale);
  }

  __device__ __forceinline__ void finish_in_place(const Slab& slab, int group_at) const {
    constexpr int kRun = 16;
#pragma unroll 1
    for (int at = group_at; at < group_at + kGroup; at += kRun) {
      float z[kRun];
      slab.get(z, at);
      logits.finish(z, slab.row, slab.column + at);
      slab.set(z, at);
    }
  }

  __device__ __forceinline__ void pick(const Slab& slab, int column) const {
    const int first = shard.start + max(column, 0);
    const int end = shard.start + min(column + kGroup, logits.width);
#pragma unroll 1
    for (int64_t k = 0; k < targets.per_row; ++k) {
      const int64_t id = target_id(targets, slab.row, k);
      if (id < first || id >= end) continue;
      const float z = slab[int(id) - shard.start - slab.column];
      message_of(shard.messages, slab.row, targets)[kPicked + k] = __float_as_int(z);
    }
  }

  __device__ __forceinline__ void keep_edge(const Slab& slab, int column) const {
    int64_t* message = message_of(shard.messages, slab.row, targets);
#pragma unroll 1
    for (int at = max(column, 0); at < min(column + kGroup, logits.width); ++at) {
      *edge_of(message, shard, shard.start + at) = slab[at - slab.column];
    }
  }

  // The row's two threads join their sums through the part.
  __device__ __forceinline__ void end(State& state, int row, int split) const {
    int64_t* part = shard.parts + (int64_t{row} * shard.splits + split) * kPartWords;
    if (threadIdx.x % 2 == 1) store_part(part, state.summary);
    __syncwarp(3u << (threadIdx.x % kWarp & ~1));
    if (threadIdx.x % 2 == 1) return;
    state.summary.merge(load_part<Stats>(part, state.scale));
    store_part(part, state.summary);
  }
};

}  // namespace

void sum_products(const Projection& projection, const Allowed& allowed, float cap,
                  const Targets& targets, const RowOptions& options, bool with_stats,
                  const Shard& shard, const Plan& plan, Stream stream) {
  const int skew = shard.start % kGroup;
  const LogitMaker maker(projection, cap, allowed, skew);
  mark_allowed(allowed, projection.hidden.rows, skew, stream);
  with_operand_type(projection.hidden.dtype, [&](auto element) {
    with_flag(with_stats, [&](auto stats) {
      const SumGroups<decltype(stats)::value> epilogue{{{}, maker}, targets, options, shard};
      launch_product<decltype(element), Depth::kAlongRows, Depth::kAlongRows>(
          projection.hidden, projection.weight, epilogue, plan, stream, skew);
    });
  });
}

}  // namespace samebits::logprob
