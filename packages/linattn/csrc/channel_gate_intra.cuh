// a_qk and a_kk for channel gates, by the levels of decays.cuh. The same pass applies the decays to
// the stage's q and k.
//
// A warp has 16 rows, and takes the channels in slices of 16. A thread's value `4 m + n` is in row
// `8 m + quad` and channel `4 quad_lane + n`: the order of channels doesn't matter to a dot
// product.
#pragma once

#include "decays.cuh"
#include "inverse.cuh"

namespace samebits::linattn {

struct RowsAcrossLanes {
  static __device__ constexpr int lane_mask(int level) { return level < 3 ? 4 << level : 0; }
  static __device__ constexpr int value_mask(int level) { return level == 3 ? 4 : 0; }
};

// A thread's offset in a head's tiles, for one slice of channels.
struct ChannelSlice {
  int offset;

  __device__ __forceinline__ uint2& at(SmemTile* tiles, int m) const {
    return *reinterpret_cast<uint2*>(reinterpret_cast<char*>(tiles) + offset + m * 8 * 128);
  }

  template <typename T>
  __device__ __forceinline__ AccFragment load(SmemTile* tiles) const {
    const uint2 upper = at(tiles, 0), lower = at(tiles, 1);
    return upcast<T>(Fragment{upper.x, upper.y, lower.x, lower.y});
  }

  template <typename T>
  __device__ __forceinline__ void store(SmemTile* tiles, const AccFragment& values) const {
    const Fragment f = downcast<T>(values);
    at(tiles, 0) = {f.x[0], f.x[1]}, at(tiles, 1) = {f.x[2], f.x[3]};
  }
};

// Rounds a slice, and reorders it as an mma operand.
template <typename T>
__device__ __forceinline__ Fragment slice_operand(const AccFragment& values) {
  const Fragment f = downcast<T>(values);
  return {f.x[0], f.x[2], f.x[1], f.x[3]};
}

// A warp's accumulators. Within 16 rows, one mma gives both a_qk and a_kk of a level.
struct IntraSums {
  float qk_diagonal[2];          // q_t . k_t
  float fine[3][2][4];           // levels 0 to 2, for each 8 rows: two of a_qk, two of a_kk
  float level3[4];               // the same for level 3
  AccFragment a_qk[3], a_kk[3];  // against the rows of earlier warps, nearest first

  template <typename T>
  __device__ __forceinline__ void add_level(int level, const AccFragment& query,
                                            const AccFragment& k_erase,
                                            const AccFragment& k_write) {
    const Fragment q = downcast<T>(query), e = downcast<T>(k_erase), k = downcast<T>(k_write);
    const auto later = [&](int m) {
      return Fragment{q.x[2 * m], e.x[2 * m], q.x[2 * m + 1], e.x[2 * m + 1]};
    };
    if (level == 3) return mma_m16n8k16<T>(level3, later(1), k.x[0], k.x[1]);
#pragma unroll
    for (int m = 0; m < 2; ++m)
      mma_m16n8k16<T>(fine[level][m], later(m), k.x[2 * m], k.x[2 * m + 1]);
  }

  // Picks each entry from its level. `which` is 0 for a_qk and 2 for a_kk.
  __device__ __forceinline__ AccFragment diagonal_block(int which) const {
    return make_acc([&](int i) {
      const int m = i / 4, h = i / 2 % 2, at = which + i % 2;
      if (m != h) return h ? level3[at] : 0.0f;
      const int differing = quad() ^ (2 * quad_lane() + i % 2);
      const float near = differing >= 2 ? fine[1][m][at]
                         : differing    ? fine[0][m][at]
                                        : qk_diagonal[m];
      return differing >= 4 ? fine[2][m][at] : near;
    });
  }
};

// On entry the stage holds q and k, and for GDN-2, b in float16 in k_erase's tiles. Without kUsesQ
// it has no q, and the compiler removes that arithmetic.
template <typename T, Rule kRule, bool kUsesQ>
__device__ __forceinline__ void channel_gate_intra(KeyStage<kRule>& stage,
                                                   ProducerStorage<kRule>& scratch, float scale,
                                                   int width) {
  constexpr bool kHasBeta = kRule != Rule::kGdn2;
  const int warp_id = warp_uniform(warp()), row = 16 * warp_id + quad();
  const int first_offset = row * 128 + (quad_lane() * 8 ^ quad() * 16);
  const AccFragment beta =
      make_acc([&](int i) { return kHasBeta ? scratch.beta[row + i / 4 * 8] : 1; });
  IntraSums sums{};
#pragma unroll 1
  for (int slice_index = 0; 16 * slice_index < width; ++slice_index) {
    const ChannelSlice slice{(first_offset ^ slice_index % 4 * 32) +
                             slice_index / 4 * int{sizeof(SmemTile)}};
    const float4* gate = &scratch.gates[row][4 * (slice_index ^ row % 2) + quad_lane()];
    const AccFragment gates = concat(gate[0], gate[8 * kMaxHeadDim / 4]),
                      k = slice.load<T>(stage.k_tiles);
    SegmentDecays<RowsAcrossLanes> segments{make_acc([&](int i) { return fast_exp(gates.x[i]); })};
    AccFragment query = slice.load<T>(stage.q_tiles) * scale, k_write = kHasBeta ? k * beta : k;
    AccFragment k_erase =
        (kHasBeta ? -k : -k * slice.load<__half>(stage.k_erase_tiles())) * segments.total;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      sums.qk_diagonal[i / 4] = fmaf(query.x[i], k_write.x[i], sums.qk_diagonal[i / 4]);
    query = query * segments.total;
#pragma unroll
    for (int level = 0; level < kBlockLevels; ++level) {
      sums.add_level<T>(level, kUsesQ ? query : k_erase, k_erase, k_write);
      segments.merge(level, k_write, query, k_erase);
    }

    // Pairs across warps: k_write is decayed to the end of its 16 rows, and later rows from there.
    uint4* k_exchange = scratch.k_exchange[slice_index % 2][0] + lane();
    float4* totals = scratch.decay_exchange[slice_index % 2][0] + quad_lane();
    float* total = segments.total.x;
    k_exchange[32 * warp_id] = as_vector(slice_operand<T>(k_write));
    if (quad() == 0) totals[4 * warp_id] = {total[0], total[1], total[2], total[3]};
    warpgroup_sync();
#pragma unroll
    for (int distance = 1; distance < 4; ++distance) {
      const int other = (warp_id - distance) & 3;
      const AccFragment skipped = concat(totals[4 * other], totals[4 * other]);
      if (distance <= warp_id) {
        const uint4 vector = k_exchange[32 * other];
        const Fragment earlier{vector.x, vector.y, vector.z, vector.w};
        if (kUsesQ) warp_gemm<T>(sums.a_qk[distance - 1], slice_operand<T>(query), earlier);
        warp_gemm<T>(sums.a_kk[distance - 1], slice_operand<T>(k_erase), earlier);
        query = query * skipped, k_erase = k_erase * skipped;
      } else {
        k_write = k_write * skipped, segments.total = segments.total * skipped;
      }
    }
    if (kUsesQ) slice.store<T>(stage.q_tiles, query);
    slice.store<T>(stage.k_erase_tiles(), k_erase);
    slice.store<T>(stage.k_tiles, k_write);
    if (row == 0) {
      reinterpret_cast<float4*>(stage.decay)[4 * slice_index + lane()] = {total[0], total[1],
                                                                          total[2], total[3]};
    }
  }

  sums.qk_diagonal[0] = warp_pairwise_sum<4>(sums.qk_diagonal[0]),
  sums.qk_diagonal[1] = warp_pairwise_sum<4>(sums.qk_diagonal[1]);
  if (kUsesQ)
    stage.a_qk.store(warp_id, warp_id, downcast<T>(lower_triangle(sums.diagonal_block(0), 0)));
  store_a_kk(scratch, warp_id, warp_id, sums.diagonal_block(2));
#pragma unroll
  for (int distance = 1; distance < 4; ++distance) {
    if (distance > warp_id) break;
    if (kUsesQ) stage.a_qk.store(warp_id, warp_id - distance, downcast<T>(sums.a_qk[distance - 1]));
    scratch.a_kk.store(warp_id, warp_id - distance, downcast<__half>(sums.a_kk[distance - 1]));
  }
}

}  // namespace samebits::linattn
