// A decode step's a_kk and its one row of a_qk, with the arithmetic of the scan's producer.
#pragma once

#include "channel_gate_intra.cuh"
#include "decode_storage.cuh"

namespace samebits::linattn {

// sum += a x, where x is 16 values of a 16-bit type. Every column of `sum` gets the product.
template <typename T>
__device__ __forceinline__ void warp_gemv(float (&sum)[4], const Fragment& a, const void* x,
                                          int block) {
  const uint32_t* pairs = static_cast<const uint32_t*>(x) + 8 * block + quad_lane();
  mma_m16n8k16<T>(sum, a, pairs[0], pairs[4]);
}

template <typename T>
__device__ __forceinline__ void scalar_gate_a_kk(DecodeStorage<Rule::kGdn>& smem) {
  const int warp_id = warp_uniform(warp());
  AccTile dots, factors;
  warpgroup_arrive();
#pragma unroll
  for (int p = 0; p < kHeadTiles; ++p)
    warpgroup_gemm<T, Major::K, Major::K>(dots, smem.k_tiles[p], smem.k_tiles[p], p > 0);
  warpgroup_commit_batch();
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    factors.frag[b] =
        pair_decays(smem.scratch.g_cumsum, b) * broadcast_columns(smem.scratch.beta, b);
  }
  warpgroup_wait<0>(dots, factors);
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    if (b <= warp_id) store_a_kk(smem.scratch, warp_id, b, -dots.frag[b] * factors.frag[b]);
  }
}

// Each warp of a warpgroup takes 16 keys.
template <typename T>
__device__ __forceinline__ void scalar_gate_a_qk(DecodeStorage<Rule::kGdn>& smem, int row,
                                                 float scale) {
  float dots[4] = {};
#pragma unroll
  for (int b = 0; b < 4 * kHeadTiles; ++b)
    warp_gemv<T>(dots, smem.k_tiles[b / 4].load(warp(), b % 4), smem.q, b);
  const int half = quad_lane() % 2, key = 16 * warp() + 8 * half + quad();
  const float* g_cumsum = smem.scratch.g_cumsum;
  const float factor = fast_exp2(g_cumsum[row] - g_cumsum[key]) * smem.scratch.beta[key];
  if (quad_lane() < 2) smem.a_qk[key] = pack_pair<T>((half ? dots[2] : dots[0]) * factor * scale, 0);
}

// The same slices and levels as `channel_gate_intra`, for the warps that have rows. Every row takes
// the new token's q, and only `new_row`'s results for it are kept.
template <typename T, Rule kRule>
__device__ __forceinline__ void channel_gate_row_intra(DecodeStorage<kRule>& smem, int new_row,
                                                       float scale, int width) {
  constexpr bool kHasBeta = kRule != Rule::kGdn2;
  ProducerStorage<kRule>& scratch = smem.scratch;
  const int warp_id = warp_uniform(warp()), last_warp = new_row / 16, row = 16 * warp_id + quad();
  const bool lower = new_row & 8, fills_chunk = new_row == kChunk - 1;
  const bool has_query = row == (new_row & ~8);
  const int first_offset = row * 128 + (quad_lane() * 8 ^ quad() * 16);
  const AccFragment beta =
      make_acc([&](int i) { return kHasBeta ? scratch.beta[row + i / 4 * 8] : 1; });
  IntraSums sums{};
  float a_qk[3][4] = {};  // an earlier warp's keys x the 8 rows around the new one
  const int slices = warp_id <= last_warp ? (width + 15) / 16 : 0;
#pragma unroll 1
  for (int at = 0; at < slices; ++at) {
    const ChannelSlice slice{(first_offset ^ at % 4 * 32) + at / 4 * int{sizeof(SmemTile)}};
    const float4* gates = &scratch.gates[row][4 * (at ^ row % 2) + quad_lane()];
    const AccFragment logs = concat(gates[0], gates[8 * kMaxHeadDim / 4]);
    SegmentDecays<RowsAcrossLanes> segments{make_acc([&](int i) { return fast_exp(logs.x[i]); })};
    uint2& q = reinterpret_cast<uint2*>(smem.q)[4 * at + quad_lane()];
    const AccFragment k = slice.load<T>(smem.k_tiles);
    AccFragment query = upcast<T>(Fragment{q.x, q.y, q.x, q.y}) * scale;
    AccFragment k_write = kHasBeta ? k * beta : k;
    AccFragment k_erase =
        (kHasBeta ? -k : -k * slice.load<__half>(smem.k_write_tiles)) * segments.total;
    unrolled<8>([&](int i) {
      sums.qk_diagonal[i / 4] = fmaf(query.x[i], k_write.x[i], sums.qk_diagonal[i / 4]);
    });
    query = query * segments.total;
    unrolled<kBlockLevels>([&](int level) {
      sums.add_level<T>(level, query, k_erase, k_write);
      segments.merge(level, k_write, query, k_erase);
    });
    query = make_acc([&](int i) { return lower ? query.x[4 + i % 4] : query.x[i % 4]; });

    uint4(&keys)[4][32] = scratch.k_exchange[at % 2];
    float4(&totals)[4][4] = scratch.decay_exchange[at % 2];
    const auto first_four = [](const AccFragment& f) {
      return float4{f.x[0], f.x[1], f.x[2], f.x[3]};
    };
    keys[warp_id][lane()] = as_vector(slice_operand<T>(k_write));
    if (quad() == 0) totals[warp_id][quad_lane()] = first_four(segments.total);
    named_barrier_sync(kSliceExchanged, kWarp * (last_warp + 1));
    const auto decay_over = [&](int other) {
      return concat(totals[other][quad_lane()], totals[other][quad_lane()]);
    };
#pragma unroll
    for (int distance = 1; distance < 4; ++distance) {
      if (distance > warp_id) break;
      const uint4 vector = keys[warp_id - distance][lane()];
      const Fragment earlier{vector.x, vector.y, vector.z, vector.w}, rounded = downcast<T>(query);
      mma_m16n8k16<T>(a_qk[distance - 1], earlier, rounded.x[0], rounded.x[1]);
      warp_gemm<T>(sums.a_kk[distance - 1], slice_operand<T>(k_erase), earlier);
      const AccFragment skipped = decay_over(warp_id - distance);
      query = query * skipped, k_erase = k_erase * skipped;
    }
    slice.store<T>(smem.k_tiles, k_erase);
    if (has_query) q = {downcast<T>(query).x[0], downcast<T>(query).x[1]};
    if (!fills_chunk) continue;
#pragma unroll 1
    for (int later = 3; later > warp_id; --later)
      k_write = k_write * decay_over(later), segments.total = segments.total * decay_over(later);
    slice.store<T>(smem.k_write_tiles, k_write);
    if (row == 0) reinterpret_cast<float4*>(smem.decay)[4 * at + lane()] = first_four(segments.total);
  }

  store_a_kk(scratch, warp_id, warp_id, sums.diagonal_block(2));
#pragma unroll
  for (int distance = 1; distance < 4; ++distance) {
    if (distance > warp_id) break;
    store_a_kk(scratch, warp_id, warp_id - distance, sums.a_kk[distance - 1]);
    if (warp_id != last_warp || quad_lane() != new_row % 8 / 2) continue;
    const float* sum = a_qk[distance - 1];
    uint16_t* entries = smem.a_qk + 16 * (warp_id - distance) + quad();
    entries[0] = pack_pair<T>(new_row % 2 ? sum[1] : sum[0], 0);
    entries[8] = pack_pair<T>(new_row % 2 ? sum[3] : sum[2], 0);
  }
  unrolled<2>([&](int m) { sums.qk_diagonal[m] = warp_pairwise_sum<4>(sums.qk_diagonal[m]); });
  const Fragment diagonal = downcast<T>(sums.diagonal_block(0));
  if (has_query) {
    uint32_t* pairs = reinterpret_cast<uint32_t*>(smem.a_qk) + 8 * warp_id + quad_lane();
    pairs[0] = lower ? diagonal.x[1] : diagonal.x[0], pairs[4] = diagonal.x[3];
  }
}

}  // namespace samebits::linattn
