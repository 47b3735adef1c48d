// Attention for a few queries a sequence, where reading the keys once is the limit.
#include "decode_fold.cuh"
#include "dispatch.cuh"
#include "forward_padding.cuh"

namespace samebits::attention::decode {

// Runs a tile of queries over this CTA's segments.
template <typename C>
class Pass {
 public:
  __device__ __forceinline__ Pass(const Params& params, const Queries& tile, PipelineState& state)
      : params(params), tile(tile), keys(tile.keys), state(state) {}

  // The team's CTAs take the segments in rotation.
  __device__ __forceinline__ void run(const Team& team, int first_segment, int segments,
                                      int& inbox_phase) {
    const int end_tile = uint32_t(keys.end + C::kTileKeys - 1) / C::kTileKeys;
    int next = max((first_segment + team.rank) * C::kSegmentTiles, keys.begin / C::kTileKeys);
    Loader<C> loader(params, keys, next, state);
    load_queries();
#pragma unroll 1
    for (int i = 0; i < C::kLookahead; ++i) loader.load_next();
    read_queries();

    Totals<C> totals(params, tile, team);
    for (int round = 0; round < segments; round += team.size) {
      __syncthreads();
      totals.open_inbox();
      Stats stats[] = {no_keys(), no_keys()};
      Output<C> output = {};
      const int begin = (first_segment + round + team.rank) * C::kSegmentTiles;
#pragma unroll 1
      for (next = max(next, begin); next < min(begin + C::kSegmentTiles, end_tile); ++next) {
        add_tile(next, loader, stats, output);
      }
      for (Stats& row : stats) row = of_whole_row(row);
      totals.fold(stats, output, min(team.size, segments - round), inbox_phase);
    }
    totals.store();
  }

 private:
  using T = typename C::T;

  const Params& params;
  const Queries& tile;
  const Keys& keys;
  PipelineState& state;
  const uint32_t warp = warp_uniform(threadIdx.x / kWarp), lane = threadIdx.x % kWarp;
  Storage<C>& storage = shared_storage<Storage<C>>();
  int end_keys[2];
  Fragment queries[C::kHeadSize / 16];

  __device__ __forceinline__ void load_queries() {
    constexpr int kRowThreads = C::kThreads / kRows;
    const Heads& q = params.problem.q;
    const int row = threadIdx.x / kRowThreads;
    const Query query = tile.at(row);
    const T* source = static_cast<const T*>(q.data) + tile.sequence.batch * q.batch_stride +
                      query.row * q.row_stride + query.head * q.head_stride;
    for (int vector = threadIdx.x % kRowThreads; vector < C::kVectors; vector += kRowThreads) {
      cp_async_zfill<16>(storage.queries.at(row, vector), source + 8 * vector, row < tile.count());
    }
    cp_async_commit();
  }

  __device__ __forceinline__ void read_queries() {
#pragma unroll
    for (int row = 0; row < 2; ++row) end_keys[row] = tile.at(tile_row_of(row)).end_key;
    cp_async_wait<0>();
    __syncthreads();
#pragma unroll
    for (int step = 0; step < C::kHeadSize / 16; ++step) {
      queries[step] = ldmatrix<false>(storage.queries.at(lane % 16, 2 * step + lane / 16));
    }
  }

  // The largest of each row's scores in the whole tile.
  __device__ __forceinline__ void tile_maxima(const float (&scores)[8], float (&maxima)[2]) {
    row_maxima(scores, maxima);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float* target = reinterpret_cast<float*>(storage.maxima[tile_row_of(row)]) + warp;
      if (lane % 4 == 0) *target = maxima[row];
    }
    __syncthreads();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (const float4 x : storage.maxima[tile_row_of(row)]) {
        maxima[row] = fmaxf(maxima[row], fmaxf(fmaxf(x.x, x.y), fmaxf(x.z, x.w)));
      }
    }
  }

  __device__ __forceinline__ void score(Buffer<C>& k, float (&scores)[8]) const {
    constexpr int kBlockSteps = kBoxColumns / 16;
    const uint32_t key = lane / 16 * 8 + lane % 8, box = warp * kWarpKeys * C::kVectors;
    Fragment b[C::kHeadSize / 16];
#pragma unroll
    for (int step = 0; step < C::kHeadSize / 16; ++step) {
      const uint4* first = k.at(key, step % kBlockSteps * 2 + lane / 8 % 2) + box;
      b[step] = ldmatrix<false>(first + step / kBlockSteps * kWarpKeys * 8);
    }
#pragma unroll
    for (int step = 0; step < C::kHeadSize / 16; ++step) {
      mma_m16n8k16<T>(scores, queries[step], b[step].x[0], b[step].x[1]);
      mma_m16n8k16<T>(scores + 4, queries[step], b[step].x[2], b[step].x[3]);
    }
    if (params.scales.to_tanh != 0) {
#pragma unroll
      for (float& score : scores) score = tanh_of_scaled(score * params.scales.to_tanh);
    }
  }

  __device__ __forceinline__ void mask(float (&scores)[8], int first_key, bool bad_page) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int key = first_key + i / 4 * 8 + lane % 4 * 2 + i % 2, end = end_keys[row_of(i)];
      if (bad_page) scores[i] = NAN;
      if (key < max(keys.begin, end - params.window) || key >= end) scores[i] = -INFINITY;
    }
  }

  // A warp scores its own keys, and then sums all the tile's values for its own columns.
  __device__ __forceinline__ void add_tile(int key_tile, Loader<C>& loader, Stats (&stats)[2],
                                           Output<C>& output) {
    const int first_key = key_tile * C::kTileKeys + warp * kWarpKeys;
    Buffer<C>& k = storage.buffer(state);
    storage.wait(state);
    state.advance();
    Buffer<C>& v = storage.buffer(state);
    const bool seen_by_none = first_key >= keys.end || first_key + kWarpKeys <= keys.begin;
    const bool seen_by_all = first_key >= max(keys.begin, keys.end - params.window) &&
                             first_key + kWarpKeys <= keys.end - (tile.sequence.queries - 1);
    if (!seen_by_none && !seen_by_all) {
      storage.wait(state);
      clean_values<C>(k, v);
    }

    float scores[8] = {}, maxima[2];
    score(k, scores);
    if (!seen_by_all || loader.has_bad_page()) mask(scores, first_key, loader.has_bad_page());
    tile_maxima(scores, maxima);
    loader.load_next();  // into this tile's k and the last one's v
    raise_maxima(maxima, params.scales.to_logit, stats, output);
    const Probabilities own = probabilities_of<T>(scores, params.scales.to_logit, stats);
    const uint32_t* words = own.rounded.x;
    storage.probabilities[warp][lane] = {words[0], words[1], words[2], words[3]};
    storage.sums[warp][lane] = own.sums;
    storage.wait(state);
    state.advance();
    add_values(v, stats, output);
  }

  // The warps meet here for each other's probabilities.
  __device__ __forceinline__ void add_values(Buffer<C>& v, Stats (&stats)[2], Output<C>& output) {
    Fragment b[C::kWarps / 2][C::kColumnBlocks];  // of 32 keys each
    const auto read_values = [&](int pair) {
#pragma unroll
      for (int block = 0; block < C::kColumnBlocks; ++block) {
        const uint4* first = v.at(lane, warp * C::kColumnBlocks + block);
        b[pair][block] = ldmatrix<true>(first + pair * 2 * kWarpKeys * C::kVectors);
      }
    };
    // Where registers allow, the values are read before the barrier.
    constexpr int kEarlyPairs = C::kCtasPerSm == 1 && C::kHeadSize < 256 ? C::kWarps / 2 : 0;
#pragma unroll
    for (int pair = 0; pair < kEarlyPairs; ++pair) read_values(pair);
    __syncthreads();
    uint4 words[C::kWarps];
#pragma unroll
    for (int step = 0; step < 2 * kEarlyPairs; ++step)
      words[step] = storage.probabilities[step][lane];
#pragma unroll
    for (int step = 0; step < C::kWarps; ++step) {
      if (kEarlyPairs == 0) words[step] = storage.probabilities[step][lane];
      if (kEarlyPairs == 0 && step % 2 == 0) read_values(step / 2);
      const Fragment p{words[step].x, words[step].y, words[step].z, words[step].w};
#pragma unroll
      for (int block = 0; block < C::kColumnBlocks; ++block) {
        const uint32_t* values = &b[step / 2][block].x[step % 2 * 2];
        mma_m16n8k16<T>(&output[4 * block], p, values[0], values[1]);
      }
    }
    if (warp > 0) return;  // only the first warp's sums reach the fold
#pragma unroll
    for (int step = 0; step < C::kWarps; ++step) {
      const float2 sums = storage.sums[step][lane];
      stats[0].sum += sums.x, stats[1].sum += sums.y;
    }
  }
};

// Grid: a cluster for each sequence, head of k, and tile of 16 queries that share that head. A
// packed sequence with more queries than the plan expects takes several passes.
template <typename C>
__global__ void __launch_bounds__(C::kThreads, C::kCtasPerSm)
    decode_kernel(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const DecodePlan& plan = params.plan;
  const uint32_t unit = blockIdx.x >> (__ffs(plan.cluster) - 1);
  // Rank 0 moves about the cluster, or short sequences would all share a few SMs.
  const int first_cta = unit * 0x9e3779b9u >> 28,
            rank = (blockIdx.x - first_cta) & (plan.cluster - 1);
  const uint32_t sequence_head = unit / plan.query_tiles, s = sequence_head / problem.kv_heads;

  if (threadIdx.x == C::kThreads - 1) {
    auto& storage = shared_storage<Storage<C>>();
    for (Mbarrier& barrier : storage.loaded) barrier.init(C::kWarps);
    storage.received.init(1);
    fence_barrier_init();
  }
  if (threadIdx.x == 2 * kWarp)
    tma_prefetch_descriptor(params.keys), tma_prefetch_descriptor(params.values);

  // The likely part of the block table loads while the length does.
  if (const Indices& table = params.pages.table; table.data != nullptr) {
    const uint32_t key = rank * kSegmentKeys + threadIdx.x * kWarpKeys;
    if (key < problem.sequences.key_rows && threadIdx.x < kSegmentKeys / kWarpKeys) {
      const int bytes = table.dtype == Dtype::kInt32 ? 4 : 8;
      prefetch_to_l2(static_cast<const char*>(table.data) +
                     (s * table.stride + key / params.pages.size) * bytes);
    }
  }
  const Sequence sequence = sequence_at(problem.sequences, s);
  const int shift = clamped_index(params.dropped_keys, s, 0, 0, INT_MAX) % kSegmentKeys;
  const Keys keys{int(s),
                  sequence.batch,
                  int(sequence_head - s * problem.kv_heads),
                  shift + max(sequence.keys - sequence.queries + 1 - params.window, 0),
                  shift + sequence.keys,
                  sequence.key_start - shift};
  const int first_segment = keys.begin / kSegmentKeys;
  const int segments = max((keys.end - 1) / kSegmentKeys + 1 - first_segment, 1);
  const Team team{min(1 << (32 - __clz(segments - 1)), plan.cluster), rank, first_cta};
  if (rank >= team.size) return;
  __syncthreads();

  PipelineState state{C::kBuffers};
  int inbox_phase = 0;
  for (int first = (unit - sequence_head * plan.query_tiles) * kRows;
       first < sequence.queries * params.group_size; first += plan.query_tiles * kRows) {
    const Queries tile{params, sequence, keys, first};
    Pass<C>(params, tile, state).run(team, first_segment, segments, inbox_phase);
    __syncthreads();
  }
  if (rank == 0) {
    store_padding(params, unit * C::kWarps + threadIdx.x / kWarp,
                  gridDim.x / plan.cluster * C::kWarps);
  }
}

template <typename C>
void launch_config(const Forward& call, const DecodePlan& plan, Stream stream) {
  const Problem& problem = call.problem;
  check(cudaSetDevice(stream.device));  // making a descriptor needs a context
  const Params params{call,
                      plan,
                      describe_keys(call, problem.k),
                      describe_keys(call, problem.v),
                      scales_of(problem),
                      problem.window > 0 ? problem.window : kNoWindow,
                      problem.heads / problem.kv_heads};
  const int64_t clusters = int64_t{problem.sequences.count} * problem.kv_heads * plan.query_tiles;
  launch(decode_kernel<C>, {clusters * plan.cluster, C::kThreads, sizeof(Storage<C>), plan.cluster},
         stream, params);
}

}  // namespace samebits::attention::decode

namespace samebits::attention {

void launch_decode(const Forward& call, const DecodePlan& plan, Stream stream) {
  with_type_and_size(call.problem, [&](auto element, auto size) {
    using T = decltype(element);
    if constexpr (size() < 256) {  // where two CTAs fit on an SM
      if (plan.lookahead == 1)
        return decode::launch_config<decode::Config<T, size(), 1>>(call, plan, stream);
    }
    decode::launch_config<decode::Config<T, size(), 2>>(call, plan, stream);
  });
}

}  // namespace samebits::attention
