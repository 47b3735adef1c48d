// The decode step's producer: brings a head's open chunk into shared memory, appends the token to
// it, and computes what doesn't depend on the state.
#pragma once

#include "decode_intra.cuh"
#include "decode_token.cuh"
#include "samebits/sm90/cache_policy.cuh"

namespace samebits::linattn {

// Copies a tensor's cached rows, skips the new token's row, and zeroes the rest of its block. A
// thread takes one vector of every kRowStep-th row. In shared memory, a row has kRowVectors.
template <int kRowStep, int kRowVectors>
struct RowCopier {
  uint4* target;
  const char* source;
  int64_t token_bytes;
  int new_row;  // counted from the thread's first
  bool in_row;  // false past a narrow head's width, where it writes zeros

  __device__ __forceinline__ void copy_block(int start) {
#pragma unroll
    for (int i = 0; i < 16; i += kRowStep, source += kRowStep * token_bytes) {
      if (start + i == new_row) continue;
      cp_async_zfill_with_policy(target + (start + i) * kRowVectors, source,
                                 start + i < (in_row ? new_row : 0), evict_first_policy());
    }
  }
};

__device__ __forceinline__ RowCopier<8, 8> tile_copier(SmemTile* tiles, const TokenTensor& x,
                                                       const DecodeHead& work, int head,
                                                       int width) {
  const int vector = thread_index() % 16, first = thread_index() / 16;
  return {&tiles[vector / 8].at(first, vector % 8),
          address(x, work.slot, first, head) + 16 * vector, x.token_bytes, work.row - first,
          kVector * vector < width};
}

template <Rule kRule>
__device__ __forceinline__ RowCopier<4, kWarp> gate_copier(DecodeStorage<kRule>& smem,
                                                           const TokenTensor& x,
                                                           const DecodeHead& work, int width) {
  return {reinterpret_cast<uint4*>(&smem.gates[warp()][lane() ^ warp() % 2 * 4]),
          address(x, work.slot, warp(), work.head) + 16 * lane(), x.token_bytes, work.row - warp(),
          4 * lane() < width};
}

// Issues the copies of the blocks that hold tokens, as one group.
template <typename... Copiers>
__device__ __forceinline__ void copy_blocks(const DecodeHead& work, Copiers... copiers) {
#pragma unroll 1
  for (int start = 0; start <= work.row; start += 16) (copiers.copy_block(start), ...);
  cp_async_commit();
}

template <Rule kRule>
__device__ __forceinline__ void copy_keys(DecodeStorage<kRule>& smem, const Cache& cache,
                                          const DecodeHead& work, int width) {
  const auto k = tile_copier(smem.k_tiles, cache.k, work, work.key_head, width);
  if constexpr (kRule == Rule::kGdn) {
    copy_blocks(work, k);
  } else if constexpr (kRule == Rule::kKda) {
    copy_blocks(work, k, gate_copier(smem, cache.g, work, width));
  } else {
    copy_blocks(work, k, tile_copier(smem.block_keys, cache.b, work, work.head, width),
                gate_copier(smem, cache.g, work, width));
  }
}

// `parity` is that of this head's phases.
template <typename T, Rule kRule>
__device__ __forceinline__ void produce_head(DecodeStorage<kRule>& smem, const Call& call,
                                             const Cache& cache, const DecodeHead work,
                                             int parity) {
  const Sizes& sizes = call.sizes;
  NewToken<T, kRule> token;
  token.load(call, cache, work);
  smem.keys_released.wait(parity ^ 1);
  copy_keys(smem, cache, work, sizes.key_dim);
  smem.released.wait(parity ^ 1);
  copy_blocks(work, tile_copier(smem.v_tiles, cache.v, work, work.head, sizes.value_dim));
  token.store(smem, call, cache, work);

  const int row = warp_uniform(work.row), last_block = row / 16;
  if constexpr (kRule == Rule::kGdn) {
    cp_async_wait<0>();
    fence_proxy_async();
    warpgroup_sync();
    smem.keys_ready.arrive();
    scalar_gate_a_kk<T>(smem, last_block);
    if (warp_uniform(warp()) <= last_block) scalar_gate_a_qk<T>(smem, row, call.scale);
  } else {
    cp_async_wait<1>();
    warpgroup_sync();
    smem.keys_loaded.arrive();
    channel_gate_row_intra<T>(smem, row, call.scale);
    cp_async_wait<0>();
    smem.keys_ready.arrive();
  }
  invert<T>(smem.inverse, smem.scratch);  // its rows after the last block mean nothing
  fence_proxy_async();
  smem.inverse_ready.arrive();
}

}  // namespace samebits::linattn
