// A consumer warpgroup, which has 64 rows of each work item.
//
// For each tile it runs q k^T, the softmax and p v, one after another. The warpgroups drift apart,
// so one's softmax overlaps the others' products.
#pragma once

#include "prefill_epilogue.cuh"
#include "forward_padding.cuh"

namespace samebits::attention::prefill {

template <typename C>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Params& params, Storage<C>& storage, int warpgroup)
      : params(params), storage(storage), warpgroup(warpgroup) {}

  __device__ __forceinline__ void run() {
    store_padding(params, blockIdx.x + threadIdx.x / kWarp * gridDim.x,
                  gridDim.x * C::kConsumerWarps);
    for (PipelineState work_state{kWorkStages};; work_state.advance(), query_state.advance()) {
      storage.work_pipeline.consumer_wait(work_state);
      const Work& work = storage.work[work_state.index()];
      const int first_tile = warp_uniform(work.first_tile), end_tile = warp_uniform(work.end_tile);
      if (first_tile == end_tile) break;
      storage.query_pipeline.consumer_wait(query_state);
      if (warp_uniform(work.tokens) * params.plan.tile_heads > warpgroup * kWgmmaM) {
        attend(work, first_tile, end_tile);
      } else {
        skip(end_tile - first_tile);
      }
      storage.work_pipeline.consumer_release(work_state);
    }
  }

 private:
  using T = typename C::T;
  using Scores = Accumulator<C::kTileKeys>;
  using Output = Accumulator<C::kHeadSize>;
  using Weights = Fragment[C::kTileKeys / kWgmmaK];
  using Queries = Fragment[C::kQueriesInRegisters ? C::kHeadSize / kWgmmaK : 1];
  static constexpr int kBlockSteps = kBoxColumns / kWgmmaK;

  const Params& params;
  Storage<C>& storage;
  const int warpgroup;
  PipelineState query_state{1}, state{C::kStages};  // k and v pass through their rings in step

  // For an item with no rows for this warpgroup.
  __device__ __forceinline__ void skip(int tiles) {
    storage.query_pipeline.consumer_release(query_state);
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

  __device__ __forceinline__ void multiply_keys(Scores& scores, Queries& queries) {
    const auto& keys = storage.keys[state.index()];
    // The first wgmma overwrites them, which the compiler can't know.
#pragma unroll
    for (float& score : scores) asm volatile("" : "=f"(score));
    storage.key_pipeline.consumer_wait(state);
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
    warpgroup_wait<0>(scores);
    warp_release(storage.key_pipeline, state);
  }

  __device__ __forceinline__ void multiply_values(Output& output, Weights& weights) {
    const auto& values = storage.values[state.index()];
    storage.value_pipeline.consumer_wait(state);
    warpgroup_arrive(output, weights);
#pragma unroll
    for (int step = 0; step < C::kTileKeys / kWgmmaK; ++step) {
      wgmma<T, Major::MN>(
          output, weights[step],
          make_tile_desc<Major::MN, false>(&values, step, sizeof(values.blocks[0])));
    }
    warpgroup_commit_batch();
    warpgroup_wait<0>(output, weights);
    warp_release(storage.value_pipeline, state);
    state.advance();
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

  __device__ __forceinline__ void softmax(const Scores& scores, Stats (&stats)[2], Output& output,
                                          Weights& weights) const {
    float maxima[2];
    row_maxima(scores, maxima);
    raise_maxima(maxima, params.scales.to_logit, stats, output);
#pragma unroll
    for (int step = 0; step < C::kTileKeys / kWgmmaK; ++step) {
      const Probabilities p = probabilities_of<T>(&scores[8 * step], params.scales.to_logit, stats);
      weights[step] = p.rounded;
      stats[0].sum += p.sums.x, stats[1].sum += p.sums.y;
    }
  }

  __device__ __forceinline__ void attend(const Work& work, int tile, int end_tile) {
    const int clear_begin = warp_uniform(work.clear_begin),
              clear_end = warp_uniform(work.clear_end);
    Queries queries;
    if constexpr (C::kQueriesInRegisters) read_queries(queries);
    Output output = {};
    Stats stats[] = {no_keys(), no_keys()};
#pragma unroll 1
    for (bool has_total = false;;) {
      Scores scores;
      Weights weights;
      multiply_keys(scores, queries);
      if (tile + 1 == end_tile) storage.query_pipeline.consumer_release(query_state);
      cap_and_mask(scores, work, tile, clear_begin, clear_end);
      softmax(scores, stats, output, weights);
      multiply_values(output, weights);
      if (++tile < end_tile && uint32_t(tile) % C::kSegmentTiles != 0) continue;

      Total<C> total(params, storage);
      for (Stats& row : stats) row = of_whole_row(row);
      if (has_total) total.fold_into(output, stats);
      if (tile == end_tile) break;
      total.store(output, stats);
      has_total = true;
      stats[0] = stats[1] = no_keys();
#pragma unroll
      for (float& sum : output) sum = 0;
    }

    if (work.slot >= 0) {
      store_partial<C>(params, work, output, stats);
    } else {
      store_result(params, work, storage, output, stats);
    }
  }
};

}  // namespace samebits::attention::prefill
