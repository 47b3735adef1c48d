// What a consumer warp does with a finished segment: folds it into its total, stores it as a
// partial result, or stores the final one.
#pragma once

#include "prefill_storage.cuh"

namespace samebits::attention::prefill {

// The tile's row for this thread's row 0 or 1.
__device__ __forceinline__ int tile_row(int row) {
  const uint32_t thread = opaque_thread_index();
  return thread / kWarp * kWarpRows + thread % kWarp / 4 + 8 * row;
}

// The fold of a work item's finished segments. Registers have no room for it, and shared memory
// has room for 64 columns, so the rest is in global memory, where it stays in L2.
template <typename C>
class Total {
 public:
  using Output = Accumulator<C::kHeadSize>;
  static constexpr int kVectors = C::kHeadSize / 8, kGlobalVectors = kVectors - kSharedVectors;

  __device__ __forceinline__ Total(const Params& params, Storage<C>& storage)
      : params(params), storage(storage) {}

  // Replaces a segment with the fold of the total and it.
  __device__ __forceinline__ void fold_into(Output& output, Stats (&whole)[2]) const {
    Fold folds[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      Stats total = storage.total_stats[tile_row(row)];
      folds[row] = fold_stats(total, whole[row]);
      whole[row] = total;
    }
    const float4 *global = global_sums(), *shared = shared_sums();
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 total =
          i < kGlobalVectors ? global[i * kWarp] : shared[(i - kGlobalVectors) * kWarp];
      float* sums = &output[4 * i];
      sums[0] = folds[0](total.x, sums[0]), sums[1] = folds[0](total.y, sums[1]);
      sums[2] = folds[1](total.z, sums[2]), sums[3] = folds[1](total.w, sums[3]);
    }
  }

  __device__ __forceinline__ void store(const Output& output, const Stats (&whole)[2]) {
    __syncwarp();
    if (threadIdx.x % 4 == 0) {
      storage.total_stats[tile_row(0)] = whole[0], storage.total_stats[tile_row(1)] = whole[1];
    }
    float4 *global = global_sums(), *shared = shared_sums();
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 sums{output[4 * i], output[4 * i + 1], output[4 * i + 2], output[4 * i + 3]};
      if (i < kGlobalVectors) {
        global[i * kWarp] = sums;
      } else {
        shared[(i - kGlobalVectors) * kWarp] = sums;
      }
    }
    __syncwarp();
  }

 private:
  const Params& params;
  Storage<C>& storage;

  __device__ __forceinline__ float4* shared_sums() const {
    const uint32_t thread = opaque_thread_index();
    return &storage.warps[thread / kWarp].totals[0][thread % kWarp];
  }

  __device__ __forceinline__ float4* global_sums() const {
    const uint32_t thread = opaque_thread_index();
    const uint32_t warp = blockIdx.x * C::kConsumerWarps + thread / kWarp;
    return reinterpret_cast<float4*>(params.workspace.totals) +
           (warp * kGlobalVectors * kWarp + thread % kWarp);
  }
};

// Which query a row of the tile is.
struct Query {
  int token, head;  // from the item's first

  __device__ __forceinline__ Query(const Params& params, int row)
      : token(params.token_of(row)), head(row - token * params.plan.tile_heads) {}

  __device__ __forceinline__ bool is_spoiled(const Work& work) const {
    return work.spoiled[token / 32] >> token % 32 & 1;
  }
};

template <typename C>
__device__ __forceinline__ void store_partial(const Params& params, const Work& work,
                                              const Accumulator<C::kHeadSize>& output,
                                              const Stats (&whole)[2]) {
  float* partials = params.workspace.partials;
  auto* stats = reinterpret_cast<Stats*>(partials + params.workspace.slots * C::kHeadSize);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const Query query(params, tile_row(row));
    if (query.token >= work.tokens) continue;
    const int slot = work.slot + query.token * params.problem.heads + query.head;
    const int quad_lane = threadIdx.x % 4;
    if (quad_lane == 0)
      stats[slot] = {whole[row].max, query.is_spoiled(work) ? NAN : whole[row].sum};
    float2* target = reinterpret_cast<float2*>(partials + slot * C::kHeadSize) + quad_lane;
#pragma unroll
    for (int j = 0; j < C::kHeadSize / 8; ++j) {
      target[4 * j] = {output[4 * j + 2 * row], output[4 * j + 2 * row + 1]};
    }
  }
}

// Passes the warp's 16 rows through shared memory, so that each thread stores whole vectors.
template <typename C>
__device__ __forceinline__ void store_rows(const Params& params, const Work& work,
                                           Storage<C>& storage,
                                           const Fragment (&result)[C::kHeadSize / 16]) {
  constexpr int kVectors = C::kStagedColumns / 8, kRowVectors = C::kHeadSize / 8;
  const uint32_t thread = opaque_thread_index(), warp = thread / kWarp, lane = thread % kWarp;
  const int heads = params.problem.heads, tokens = work.tokens;
  const int64_t first_row =
      int64_t{work.batch} * params.problem.sequences.query_rows + work.first_row;
  uint4* target =
      static_cast<uint4*>(params.result) + (first_row * heads + work.first_head) * kRowVectors;
  auto& staged = storage.warps[warp].staged;
#pragma unroll
  for (int first = 0; first < kRowVectors; first += kVectors) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kVectors; i += 2) {
      stmatrix<false>(&staged[lane % 16][(i + lane / 16) ^ lane % 8], result[(first + i) / 2]);
    }
    __syncwarp();
    constexpr int kStepRows = kWarp / kVectors;
    const uint32_t vector = lane % kVectors;
    uint4 values[kWarpRows / kStepRows];
#pragma unroll
    for (int step = 0; step < kWarpRows / kStepRows; ++step) {
      const uint32_t row = step * kStepRows + lane / kVectors;
      values[step] = staged[row][vector ^ row % 8];
    }
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kWarpRows / kStepRows; ++step) {
      const Query query(params, warp * kWarpRows + step * kStepRows + lane / kVectors);
      const uint32_t offset = (query.token * heads + query.head) * kRowVectors + first + vector;
      if (query.token < tokens) target[offset] = values[step];
    }
  }
}

template <typename C>
__device__ __forceinline__ void store_result(const Params& params, const Work& work,
                                             Storage<C>& storage,
                                             const Accumulator<C::kHeadSize>& output,
                                             const Stats (&whole)[2]) {
  using T = typename C::T;
  const Problem& problem = params.problem;
  Fragment result[C::kHeadSize / 16];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const Query query(params, tile_row(row));
    const int head = work.first_head + query.head;
    Normalizer normalizer = normalizer_of(whole[row], sink_of<T>(problem, head));
    if (work.end_key(query.token) <= work.key_begin) normalizer = {0.0f, INFINITY};
    uint32_t check = query.is_spoiled(work) ? ~0u : 0;
#pragma unroll
    for (int j = 0; j < C::kHeadSize / 8; ++j) {
      const float* sums = &output[4 * j + 2 * row];
      const float pair[] = {sums[0] * normalizer.factor, sums[1] * normalizer.factor};
      check = check_finite<T>(result[j / 2].x[j % 2 * 2 + row] = pack<T>(pair), check);
    }
    const bool spoiled = __ballot_sync(~0u, check != 0) >> (threadIdx.x % kWarp / 4 * 4) & 0xf;
#pragma unroll
    for (int j = 0; j < C::kHeadSize / 8; ++j) {
      uint32_t& pair = result[j / 2].x[j % 2 * 2 + row];
      pair = canonical<T>(pair, spoiled);
    }
    if (threadIdx.x % 4 == 0 && query.token < work.tokens) {
      const int64_t first =
          (int64_t{work.batch} * problem.heads + head) * problem.sequences.query_rows;
      params.lse[first + work.first_row + query.token] = spoiled ? NAN : normalizer.lse;
    }
  }
  store_rows(params, work, storage, result);
}

}  // namespace samebits::attention::prefill
