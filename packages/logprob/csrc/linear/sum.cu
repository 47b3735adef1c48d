// The fused forward: the epilogue adds each logit's exponential to its row's integer sums, so
// logits never reach global memory. gemm.cuh gives the grid and the warpgroups' jobs.
#include "../message.cuh"
#include "logits.cuh"

namespace samebits::logprob {
namespace {

// Tiles start at a multiple of kGroup ids, so a thread's half of an epilogue tile's row is one
// group.
template <bool Stats>
struct SumExponentials : LogitsVisitor {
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

  __device__ __forceinline__ void visit(State& state, const EpilogueTile& tile) const {
    const int at = tile.lane_half() * kGroup, column = tile.column + at;
    if (column >= logits.width) return;
    if (!logits.is_identity()) transform_in_place(tile, at);
    if (column <= state.last_target && column + kGroup > state.first_target)
      save_targets(tile, column);
    if (column < 0 || column + kGroup > logits.width) return save_partial_group(tile, column);
    float z[kGroup];
    tile.load(z, at);
    add_group(state.summary, z, state.scale);
  }

  __device__ __forceinline__ void transform_in_place(const EpilogueTile& tile, int group_at) const {
    constexpr int kVector = 16;
#pragma unroll 1
    for (int at = group_at; at < group_at + kGroup; at += kVector) {
      float z[kVector];
      tile.load(z, at);
      logits.apply(z, tile.row, tile.column + at);
      tile.store(z, at);
    }
  }

  // Copies the logits of the row's targets in this group to its message.
  __device__ __forceinline__ void save_targets(const EpilogueTile& tile, int column) const {
    const int first = shard.start + max(column, 0);
    const int end = shard.start + min(column + kGroup, logits.width);
#pragma unroll 1
    for (int64_t k = 0; k < targets.per_row; ++k) {
      const int64_t id = target_id(targets, tile.row, k);
      if (id < first || id >= end) continue;
      const float z = tile[int(id) - shard.start - tile.column];
      message_of(shard.messages, tile.row, targets)[kPicked + k] = __float_as_int(z);
    }
  }

  // A group that crosses the shard's edge is summed later, by the merge, so the message gets its
  // logits.
  __device__ __forceinline__ void save_partial_group(const EpilogueTile& tile, int column) const {
    int64_t* message = message_of(shard.messages, tile.row, targets);
#pragma unroll 1
    for (int at = max(column, 0); at < min(column + kGroup, logits.width); ++at) {
      *edge_of(message, shard, shard.start + at) = tile[at - tile.column];
    }
  }

  // Writes the split's partial sums. The row's two threads merge theirs through that same memory.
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
  const int left_pad = shard.start % kGroup;
  const LogitTransform transform(projection, cap, allowed, left_pad);
  mark_allowed(allowed, projection.hidden.rows, left_pad, stream);
  with_operand_type(projection.hidden.dtype, [&](auto element) {
    with_flag(with_stats, [&](auto stats) {
      const SumExponentials<decltype(stats)::value> visitor{
          {{}, transform}, targets, options, shard};
      launch_head_gemm<decltype(element), Major::K, Major::K>(projection.hidden, projection.weight,
                                                              visitor, plan, stream, left_pad);
    });
  });
}

}  // namespace samebits::logprob
