// A consumer warpgroup, which has 64 rows of each work item.
//
// It starts a tile's q k^T and the previous tile's p v together, and runs the softmax during the
// second. The two warpgroups take turns to start their products, so that one's softmax also
// overlaps the other's products.
#pragma once

#include "forward_epilogue.cuh"

namespace samebits::attention::fwd {

template <typename C>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Params& params, Storage<C>& storage, int warpgroup)
      : params(params), storage(storage), warpgroup(warpgroup) {}

  __device__ __forceinline__ void run() {
    store_padding<C>(params);
    if (warpgroup == 1) end_turn();
    for (PipelineState work_state{kWorkStages};; work_state.advance(), query_state.advance()) {
      storage.work_pipeline.consumer_wait(work_state);
      const Work& work = storage.work[work_state.index()];
      const int first_tile = warp_uniform(work.first_tile), end_tile = warp_uniform(work.end_tile);
      if (first_tile == end_tile) break;
      const bool both = warp_uniform(work.tokens) * params.plan.tile_heads > kWgmmaM;
      storage.query_pipeline.consumer_wait(query_state);
      if (both || warpgroup == 0) {
        attend(work, first_tile, end_tile, both && !(params.plan.variant & 2));
      } else {
        skip(end_tile - first_tile);
      }
      warp_release(storage.work_pipeline, work_state);
    }
    if (warpgroup == 0) wait_for_turn();
  }

 private:
  using T = typename C::T;
  using Scores = Accumulator<C::kTileKeys>;
  using Output = Accumulator<C::kHeadSize>;
  using Probabilities = Fragment[C::kTileKeys / kWgmmaK];
  using Queries = Fragment[C::kQueriesInRegisters ? C::kHeadSize / kWgmmaK : 1];
  static constexpr int kBlockSteps = kBoxColumns / kWgmmaK;

  const Params& params;
  Storage<C>& storage;
  const int warpgroup;
  PipelineState query_state{1}, state{C::kStages};  // k and v pass through their rings in step

  __device__ __forceinline__ void wait_for_turn() const {
    named_barrier_sync<kConsumerThreads>(kFirstTurnBarrier + warpgroup);
  }

  __device__ __forceinline__ void end_turn() const {
    named_barrier_arrive<kConsumerThreads>(kFirstTurnBarrier + 1 - warpgroup);
  }

  // For an item with no rows for this warpgroup.
  __device__ __forceinline__ void skip(int tiles) {
    warp_release(storage.query_pipeline, query_state);
#pragma unroll 1
    for (; tiles > 0; --tiles, state.advance()) {
      storage.key_pipeline.consumer_wait(state);
      warp_release(storage.key_pipeline, state);
      storage.value_pipeline.consumer_wait(state);
      warp_release(storage.value_pipeline, state);
    }
  }

  __device__ __forceinline__ void read_queries(Queries& queries) const {
    const int thread = opaque_thread_index(), lane = thread % kWarp;
    const int row = thread / kWarp * kWarpRows + lane % 16;
#pragma unroll
    for (int step = 0; step < C::kHeadSize / kWgmmaK; ++step) {
      const int vector = (step % kBlockSteps * 2 + lane / 16) ^ lane % 8;
      queries[step] = ldmatrix<false>(&storage.queries.blocks[step / kBlockSteps][row][vector * 8]);
    }
  }

  __device__ __forceinline__ void start_scores(Scores& scores, Queries& queries) const {
    const auto& keys = storage.keys[state.index()];
    warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < C::kHeadSize / kWgmmaK; ++step) {
      const int block = step / kBlockSteps, k = step % kBlockSteps;
      const uint64_t b = make_tile_desc<Major::K, false>(keys.blocks[block], k);
      if constexpr (C::kQueriesInRegisters) {
        wgmma<T, Major::K>(scores, queries[step], b, step > 0);
      } else {
        const uint64_t a =
            make_tile_desc<Major::K, false>(storage.queries.blocks[block][warpgroup * kWgmmaM], k);
        wgmma<T, Major::K, Major::K>(scores, a, b, step > 0);
      }
    }
    warpgroup_commit_batch();
  }

  __device__ __forceinline__ void start_output(Output& output, Probabilities& probabilities,
                                               PipelineState at) const {
    const auto& values = storage.values[at.index()];
    storage.value_pipeline.consumer_wait(at);
    warpgroup_arrive(output, probabilities);
#pragma unroll
    for (int step = 0; step < C::kTileKeys / kWgmmaK; ++step) {
      wgmma<T, Major::MN>(
          output, probabilities[step],
          make_tile_desc<Major::MN, false>(&values, step, sizeof(values.blocks[0])));
    }
    warpgroup_commit_batch();
  }

  // Sets the score to -inf where `hidden(key - limit(token))`.
  template <typename Limit, typename Hidden>
  __device__ __forceinline__ void mask(Scores& scores, int tile, Limit limit, Hidden hidden) const {
    const int first_key = tile * C::kTileKeys + opaque_thread_index() % 4 * 2;
    const int limits[] = {limit(params.token_of(tile_row(0))) - first_key,
                          limit(params.token_of(tile_row(1))) - first_key};
#pragma unroll
    for (int i = 0; i < C::kTileKeys / 2; ++i) {
      if (hidden(i / 4 * 8 + i % 2, limits[row_of(i)])) scores[i] = -INFINITY;
    }
  }

  __device__ __forceinline__ void cap_and_mask(Scores& scores, const Work& work, int tile,
                                               int clear_begin, int clear_end) const {
    if (params.scales.to_tanh != 0) {
#pragma unroll
      for (float& score : scores) score = tanh_of_scaled(score * params.scales.to_tanh);
    }
    if (tile < clear_begin) {
      mask(
          scores, tile, [&](int token) { return work.first_key(token, params.window); },
          [](int key, int first) { return key < first; });
    }
    if (tile >= clear_end) {
      mask(
          scores, tile, [&](int token) { return work.end_key(token); },
          [](int key, int end) { return key >= end; });
    }
  }

  static __device__ __forceinline__ void round(const Scores& scores, Probabilities& probabilities) {
#pragma unroll
    for (int i = 0; i < C::kTileKeys / 4; ++i)
      probabilities[i / 4].x[i % 4] = pack<T>(&scores[2 * i]);
  }

  __device__ __forceinline__ void attend(const Work& work, int first_tile, int end_tile,
                                         bool takes_turns) {
    const int clear_begin = warp_uniform(work.clear_begin),
              clear_end = warp_uniform(work.clear_end);
    const int segment_mask = params.plan.segment_tiles - 1;
    Queries queries;
    Scores scores;
    Probabilities probabilities;
    Stats stats[] = {no_keys(), no_keys()};
    float rescale[2];

    if constexpr (C::kQueriesInRegisters) read_queries(queries);
    storage.key_pipeline.consumer_wait(state);
    start_scores(scores, queries);
    Output output = {};
    warpgroup_wait<0>(scores);
    warp_release(storage.key_pipeline, state);
    if constexpr (C::kQueriesInRegisters) warp_release(storage.query_pipeline, query_state);
    cap_and_mask(scores, work, first_tile, clear_begin, clear_end);
    softmax_step(scores, params.scales.to_logit, stats, rescale);
    round(scores, probabilities);

    bool has_total = false;
#pragma unroll 1
    for (int tile = first_tile + 1; tile < end_tile; ++tile) {
      const PipelineState previous = state;
      state.advance();
      storage.key_pipeline.consumer_wait(state);
      if (takes_turns) wait_for_turn();
      start_scores(scores, queries);
      start_output(output, probabilities, previous);
      if (takes_turns) end_turn();

      const bool restarts = (tile & segment_mask) == 0;
      Stats finished[] = {stats[0], stats[1]};
      if (restarts) stats[0] = stats[1] = no_keys();
      warpgroup_wait<1>(scores);
      warp_release(storage.key_pipeline, state);
      cap_and_mask(scores, work, tile, clear_begin, clear_end);
      softmax_step(scores, params.scales.to_logit, stats, rescale);
      warpgroup_fence_operand(scores);

      // In each branch, since ptxas would move one wait before them to the top of the softmax.
      const auto finish_output = [&] {
        warpgroup_wait<0>(output, probabilities);
        warp_release(storage.value_pipeline, previous);
        round(scores, probabilities);
      };
      if (restarts) {
        Total<C> total(params, storage);
        for (Stats& row : finished) row = of_whole_row(row);
        finish_output();
        if (has_total) total.fold_into(output, finished);
        total.store(output, finished);
        has_total = true;
#pragma unroll
        for (float& sum : output) sum = 0;
      } else {
        finish_output();
#pragma unroll
        for (int i = 0; i < C::kHeadSize / 2; ++i) output[i] *= rescale[row_of(i)];
      }
    }

    if constexpr (!C::kQueriesInRegisters) warp_release(storage.query_pipeline, query_state);
    start_output(output, probabilities, state);
    for (Stats& row : stats) row = of_whole_row(row);
    warpgroup_wait<0>(output, probabilities);
    warp_release(storage.value_pipeline, state);
    state.advance();

    if (has_total) Total<C>(params, storage).fold_into(output, stats);
    if (work.slot >= 0) {
      store_partial<C>(params, work, output, stats);
    } else {
      store_result(params, work, storage, output, stats);
    }
  }
};

}  // namespace samebits::attention::fwd
