// Folds the segments that a cluster's CTAs have computed, and stores the results.
//
// The tile's rows are dealt out among the CTAs. After each round of segments a CTA sends every row
// to its owner, where a warp folds it in the order of the ranks.
#pragma once

#include "decode_loader.cuh"
#include "samebits/sm90/cluster.cuh"

namespace samebits::attention::decode {

// The CTAs of a cluster that work on its sequence.
struct Team {
  int size;  // a power of two
  int rank;
  int first_cta;  // in the cluster: the one with rank 0
};

template <typename C>
class Totals {
 public:
  __device__ __forceinline__ Totals(const Params& params, const Queries& queries, const Team& team)
      : params(params), queries(queries), team(team) {
#pragma unroll
    for (Row& row : rows) row = {no_keys(), {}};
  }

  // Begins a round, after a barrier that ends this CTA's reads of the inbox.
  __device__ __forceinline__ void open_inbox() const {
    if (team.size > 1) cluster_arrive_relaxed();
  }

  // Ends a round, in which the first `senders` ranks had a segment. This thread has the
  // accumulators of its warp's columns.
  __device__ __forceinline__ void fold(const Stats (&stats)[2], const Output<C>& output,
                                       int senders, int& phase) {
    if (team.size > 1) cluster_wait();
    if (team.rank < senders) send(stats, output);
    if (team.size > 1) {
      const int owned = (queries.count() - team.rank + team.size - 1) >> (__ffs(team.size) - 1);
      constexpr int kRowBytes = C::kHeadSize * sizeof(float) + sizeof(Stats);
      if (threadIdx.x == 0) storage.received.arrive_and_expect_tx(owned * senders * kRowBytes);
      storage.received.wait(phase);
      phase ^= 1;
    } else {
      __syncthreads();
    }
    for_each_row([&](Row& row, int tile_row) {
#pragma unroll 2
      for (int rank = 0; rank < senders; ++rank) {
        const auto& segment = storage.inbox[tile_row - team.rank + rank];
        const Fold fold = fold_stats(row.stats, segment.stats);
#pragma unroll
        for (int i = 0; i < kPairs; ++i) {
          const float2 sums = segment.sums[lane + i * kWarp];
          row.sums[i] = {fold(row.sums[i].x, sums.x), fold(row.sums[i].y, sums.y)};
        }
      }
    });
  }

  __device__ __forceinline__ void store() {
    const int64_t heads = params.problem.heads, query_rows = params.problem.sequences.query_rows;
    for_each_row([&](Row& row, int tile_row) {
      const Query query = queries.at(tile_row);
      Normalizer normalizer = normalizer_of(row.stats, sink_of<T>(params.problem, query.head));
      if (query.end_key <= queries.keys.begin) normalizer = {0.0f, INFINITY};
      uint32_t pairs[kPairs], check = 0;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const float pair[] = {row.sums[i].x * normalizer.factor, row.sums[i].y * normalizer.factor};
        check = check_finite<T>(pairs[i] = pack<T>(pair), check);
      }
      const bool spoiled = __any_sync(~0u, check != 0);
      const int batch = queries.sequence.batch;
      uint32_t* result =
          static_cast<uint32_t*>(params.result) +
          ((batch * query_rows + query.row) * heads + query.head) * (C::kHeadSize / 2);
#pragma unroll
      for (int i = 0; i < kPairs; ++i) result[lane + i * kWarp] = canonical<T>(pairs[i], spoiled);
      if (lane == 0) {
        params.lse[(batch * heads + query.head) * query_rows + query.row] =
            spoiled ? NAN : normalizer.lse;
      }
    });
  }

 private:
  using T = typename C::T;
  static constexpr int kPairs = C::kHeadSize / 2 / kWarp;

  struct Row {
    Stats stats;
    float2 sums[kPairs];
  };

  const Params& params;
  const Queries& queries;
  const Team& team;
  const uint32_t warp = warp_uniform(threadIdx.x / kWarp), lane = threadIdx.x % kWarp;
  Storage<C>& storage = shared_storage<Storage<C>>();
  Row rows[kRows / C::kWarps];

  // Those that this warp owns.
  template <typename Body>
  __device__ __forceinline__ void for_each_row(Body body) {
#pragma unroll
    for (int i = 0; i < kRows / C::kWarps; ++i) {
      const int tile_row = team.rank + (warp + i * C::kWarps) * team.size;
      if (tile_row < queries.count()) body(rows[i], tile_row);
    }
  }

  __device__ __forceinline__ void send(const Stats (&stats)[2], const Output<C>& output) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int tile_row = tile_row_of(row), owner = tile_row & (team.size - 1);
      if (tile_row >= queries.count()) continue;
      const int cta = (team.first_cta + owner) & (params.plan.cluster - 1);
      const auto put = [&](void* target, float2 pair) {
        if (team.size > 1) return store_remote(target, pair, storage.received, cta);
        *static_cast<float2*>(target) = pair;
      };
      auto& target = storage.inbox[tile_row - owner + team.rank];
      if (warp == 0 && lane % 4 == 0) put(&target.stats, {stats[row].max, stats[row].sum});
#pragma unroll
      for (int block = 0; block < C::kColumnBlocks; ++block) {
        const float* sums = &output[4 * block + 2 * row];
        put(&target.sums[(warp * C::kColumnBlocks + block) * 4 + lane % 4], {sums[0], sums[1]});
      }
    }
    __syncwarp();
  }
};

}  // namespace samebits::attention::decode
