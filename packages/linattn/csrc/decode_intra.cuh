// A decode step's a_kk and its one row of a_qk, with the arithmetic of the scan's producer.
#pragma once

#include "channel_gate_intra.cuh"
#include "decode_storage.cuh"

namespace samebits::linattn {

// A slice of a block's rows as an operand, in the order of channels of channel_gate_intra.cuh.
// `id` is the thread's lane.
__device__ __forceinline__ ChannelSlice slice_of(int block, int slice, uint32_t id = lane()) {
  const int first = (16 * block + id / 4) * 128 + (id % 4 * 8 ^ id / 4 * 16);
  return {(first ^ slice % 4 * 32) + slice / 4 * int{sizeof(SmemTile)}};
}

__device__ __forceinline__ Fragment load_slice(SmemTile* tiles, int block, int slice) {
  const ChannelSlice place = slice_of(block, slice);
  const uint2 upper = place.at(tiles, 0), lower = place.at(tiles, 1);
  return {upper.x, lower.x, upper.y, lower.y};
}

// sum += a q, for one slice. Every column of `sum` gets the product.
template <typename T>
__device__ __forceinline__ void add_query_product(float (&sum)[4], const Fragment& a,
                                                  const CommonDecodeStorage& smem, int slice) {
  const uint2 q = smem.q[slice][quad_lane()];
  mma_m16n8k16<T>(sum, a, q.x, q.y);
}

template <typename T>
__device__ __forceinline__ void scalar_gate_a_kk(CommonDecodeStorage& smem, int last_block) {
  CommonProducerStorage& scratch = smem.scratch;
  const int warp_id = warp_uniform(warp());
  AccTile dots;
  warpgroup_arrive();
  unrolled<kHeadTiles>([&](int p) {
    warpgroup_gemm<T, Major::K, Major::K>(dots, smem.k_tiles[p], smem.k_tiles[p], p > 0);
  });
  warpgroup_commit_batch();
  AccTile factors;
  unrolled<4>([&](int b) {
    factors.frag[b] = pair_decays(scratch.g_cumsum, b) * broadcast_columns(scratch.beta, b);
  });
  warpgroup_wait<0>(dots, factors);
  if (warp_id > last_block) return;
  unrolled<4>([&](int b) {
    if (b <= warp_id) store_a_kk(scratch, warp_id, b, -dots.frag[b] * factors.frag[b]);
  });
}

// A warp takes a block of keys.
template <typename T>
__device__ __forceinline__ void scalar_gate_a_qk(CommonDecodeStorage& smem, int row, float scale) {
  float dots[4] = {};
  unrolled<kSlices>([&](int slice) {
    add_query_product<T>(dots, load_slice(smem.k_tiles, warp(), slice), smem, slice);
  });
  const int half = quad_lane() % 2, key = 16 * warp() + 8 * half + quad();
  const float* g_cumsum = smem.scratch.g_cumsum;
  const float factor = fast_exp2(g_cumsum[row] - g_cumsum[key]) * smem.scratch.beta[key];
  if (quad_lane() < 2)
    smem.a_qk[key] = pack_pair<T>((half ? dots[2] : dots[0]) * factor * scale, 0);
}

__device__ __forceinline__ float4 row_of(const AccFragment& values, int m) {
  return {values.x[4 * m], values.x[4 * m + 1], values.x[4 * m + 2], values.x[4 * m + 3]};
}

template <Rule kRule>
__device__ __forceinline__ AccFragment block_decay(const DecodeStorage<kRule>& smem, int block,
                                                   int slice) {
  const float4 four = smem.block_decays[block][slice][quad_lane()];
  return concat(four, four);
}

// For channel gates, the sums of the pairs within a warp's block. Every row takes the new token's
// q, and only `new_row`'s results for it are kept. This loop is half of a head's latency, so it has
// no branch unless the token fills its chunk.
template <typename T, bool kFillsChunk, Rule kRule>
__device__ __forceinline__ IntraSums sums_within_block(DecodeStorage<kRule>& smem, int block,
                                                       int new_row, float scale) {
  const uint32_t id = lane();  // the compiler can't hoist lane() out of the loop
  const int row = 16 * block + id / 4;
  const float* betas = smem.scratch.beta + row;
  const AccFragment beta = make_acc([&](int i) { return betas[i / 4 * 8]; });
  IntraSums sums{};
#pragma unroll 1
  for (uint32_t slice = 0; slice < kSlices; ++slice) {
    const ChannelSlice place = slice_of(block, slice, id);
    float4 &upper_gates = smem.own_gates(block, slice, 0, id),
           &lower_gates = smem.own_gates(block, slice, 1, id);
    const AccFragment logs = concat(upper_gates, lower_gates), k = place.load<T>(smem.k_tiles);
    SegmentDecays<RowsAcrossLanes> segments{make_acc([&](int i) { return fast_exp(logs.x[i]); })};
    const uint2 q = smem.q[slice][id % 4];
    AccFragment query = upcast<T>(Fragment{q.x, q.y, q.x, q.y}) * scale, k_write = k, k_erase = -k;
    if constexpr (kRule == Rule::kGdn2) {
      k_erase = k_erase * place.load<__half>(smem.block_keys);
    } else {
      k_write = k_write * beta;
    }
    unrolled<8>([&](int i) {
      sums.qk_diagonal[i / 4] = fmaf(query.x[i], k_write.x[i], sums.qk_diagonal[i / 4]);
    });
    query = query * segments.total, k_erase = k_erase * segments.total;
    unrolled<kBlockLevels>([&](int level) {
      sums.add_level<T>(level, query, k_erase, k_write);
      segments.merge(level, k_write, query, k_erase);
    });
    upper_gates = row_of(k_erase, 0), lower_gates = row_of(k_erase, 1);
    place.store<T>(smem.block_keys, k_write);
    if (row == new_row) smem.block_query[slice][id % 4] = row_of(query, 0);
    if (id < 4) smem.block_decays[block][slice][id] = row_of(segments.total, 0);
    if (row + 8 == new_row) smem.block_query[slice][id % 4] = row_of(query, 1);
    if (!kFillsChunk) continue;

    warpgroup_sync();  // the chunk is full, so all warps are here
#pragma unroll 1
    for (int later = 3; later > block; --later) {
      const AccFragment skipped = block_decay(smem, later, slice);
      k_write = k_write * skipped, segments.total = segments.total * skipped;
    }
    place.store<T>(smem.k_tiles, k_write);
    if (row == 0) reinterpret_cast<float4*>(smem.decay)[4 * slice + id] = row_of(segments.total, 0);
  }
  return sums;
}

template <typename T, Rule kRule>
__device__ __forceinline__ void pairs_within_block(DecodeStorage<kRule>& smem, int block,
                                                   int new_row, float scale) {
  IntraSums sums = __builtin_expect(new_row == kChunk - 1, false)
                       ? sums_within_block<T, true>(smem, block, new_row, scale)
                       : sums_within_block<T, false>(smem, block, new_row, scale);
  store_a_kk(smem.scratch, block, block, sums.diagonal_block(2));
  if (block != new_row / 16) return;
  for (float& sum : sums.qk_diagonal) sum = warp_pairwise_sum<4>(sum);
  const Fragment a_qk = downcast<T>(sums.diagonal_block(0));
  uint32_t* pairs = reinterpret_cast<uint32_t*>(smem.a_qk) + 8 * block + quad_lane();
  if (quad() == new_row % 8) pairs[0] = new_row & 8 ? a_qk.x[1] : a_qk.x[0], pairs[4] = a_qk.x[3];
}

// Multiplies rows of `block` by the keys of each earlier block, nearest first, and so decays them
// from the chunk's start. Calls `store(earlier block, product)`.
template <typename T, Rule kRule, typename Store>
__device__ __forceinline__ void pairs_across_blocks(DecodeStorage<kRule>& smem, int block,
                                                    AccFragment (&rows)[kSlices], Store store) {
#pragma unroll 1
  for (int earlier = block - 1; earlier >= 0; --earlier) {
    AccFragment sum{};
    unrolled<kSlices>([&](int slice) {
      warp_gemm<T>(sum, slice_operand<T>(rows[slice]), load_slice(smem.block_keys, earlier, slice));
      rows[slice] = rows[slice] * block_decay(smem, earlier, slice);
    });
    store(earlier, sum);
  }
}

// The scan does both kinds of pairs in one loop, with a barrier for each slice. Two passes take
// less time when only one chunk is in flight.
template <typename T, Rule kRule>
__device__ __forceinline__ void channel_gate_row_intra(DecodeStorage<kRule>& smem, int new_row,
                                                       float scale) {
  const int block = warp_uniform(warp()), last_block = new_row / 16;
  if (block <= last_block) pairs_within_block<T>(smem, block, new_row, scale);
  warpgroup_sync();
  if (block > last_block) return;

  AccFragment rows[kSlices];
  unrolled<kSlices>([&](int slice) {
    rows[slice] = concat(smem.own_gates(block, slice, 0), smem.own_gates(block, slice, 1));
  });
  pairs_across_blocks<T>(smem, block, rows, [&](int earlier, const AccFragment& a_kk) {
    smem.scratch.a_kk.store(block, earlier, downcast<__half>(a_kk));
  });
  unrolled<kSlices>(
      [&](int slice) { smem.k_erase(block, slice) = as_vector(downcast<T>(rows[slice])); });
  if (block > 0) return;

  // The first block has no earlier one, so its warp takes q.
  unrolled<kSlices>([&](int slice) {
    const float4 query = smem.block_query[slice][quad_lane()];
    rows[slice] = concat(query, query);
  });
  pairs_across_blocks<T>(smem, last_block, rows, [&](int earlier, const AccFragment& sum) {
    const Fragment a_qk = downcast<T>(sum);
    uint32_t* pairs = reinterpret_cast<uint32_t*>(smem.a_qk) + 8 * earlier + quad_lane();
    if (quad() == 0) pairs[0] = a_qk.x[0], pairs[4] = a_qk.x[2];
  });
  unrolled<kSlices>([&](int slice) {
    const Fragment q = downcast<T>(rows[slice]);
    if (quad() == 0) smem.q[slice][quad_lane()] = {q.x[0], q.x[1]};
  });
}

}  // namespace samebits::linattn
