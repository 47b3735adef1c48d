// The decode step's producer: brings a head's open chunk into shared memory, appends the token to
// it, and computes what doesn't depend on the state.
#pragma once

#include "decode_intra.cuh"
#include "decode_token.cuh"

namespace samebits::linattn {

// Issues the copies of a tensor's cached rows, and of zeros after the new token's.
__device__ __forceinline__ void copy_cached_rows(SmemTile* tiles, const TokenTensor& x,
                                                 const DecodeHead& work, int head, int width) {
  const uint32_t vector = thread_index() % 16, first = thread_index() / 16;
  const char* source = address(x, work.slot, first, head) + 16 * vector;
  uint4* target = &tiles[vector / 8].at(first, vector % 8);
  const int distance = work.row - first, end = kVector * vector < width ? distance : 0;
#pragma unroll 1
  for (int block = 0; block <= work.row; block += 16) {
#pragma unroll
    for (int row = block; row < block + 16; row += 8, source += 8 * x.token_bytes) {
      if (row != distance) cp_async_zfill<16>(target + row * 8, source, row < end);
    }
  }
}

// The same for channel gates, which are float32.
template <Rule kRule>
__device__ __forceinline__ void copy_cached_gates(DecodeStorage<kRule>& smem, const TokenTensor& x,
                                                  const DecodeHead& work, int width) {
  const char* source = address(x, work.slot, warp(), work.head) + 16 * lane();
  float4* target = &smem.gates[warp()][lane() ^ warp() % 2 * 4];
  const int distance = work.row - warp(), end = 4 * lane() < width ? distance : 0;
#pragma unroll 1
  for (int block = 0; block <= work.row; block += 16) {
#pragma unroll
    for (int row = block; row < block + 16; row += 4, source += 4 * x.token_bytes) {
      if (row != distance) cp_async_zfill<16>(target + row * kWarp, source, row < end);
    }
  }
}

// Prefetches the half of a head's state that the consumer loads first. All of it is slower on an
// H100.
__device__ __forceinline__ void prefetch_state(const Sizes& sizes, const float* matrix) {
  constexpr int kLine = 128 / sizeof(float);
  const int count = sizes.value_dim * sizes.key_dim / 2;
#pragma unroll 1
  for (int at = thread_index() * kLine; at < count; at += kWarpgroupThreads * kLine)
    prefetch_to_l2(matrix + at);
}

// `next` is the CTA's next head, which may be padding. `parity` is that of this head's phases.
template <typename T, Rule kRule>
__device__ __forceinline__ void produce_head(DecodeStorage<kRule>& smem, const Call& call,
                                             const Cache& cache, const ScanParams& scan,
                                             const DecodeHead work, const DecodeHead& next,
                                             int parity) {
  constexpr bool kScalarGate = kRule == Rule::kGdn;
  const Sizes& sizes = call.sizes;
  NewToken<T, kRule> token;
  token.load(call, cache, work);
  smem.released.wait(parity ^ 1);
  copy_cached_rows(smem.k_tiles, cache.k, work, work.key_head, sizes.key_dim);
  if constexpr (kRule == Rule::kGdn2)
    copy_cached_rows(smem.block_keys, cache.b, work, work.head, sizes.key_dim);
  if constexpr (!kScalarGate) copy_cached_gates(smem, cache.g, work, sizes.key_dim);
  cp_async_commit();
  copy_cached_rows(smem.v_tiles, cache.v, work, work.head, sizes.value_dim);
  cp_async_commit();
  token.store(smem, call, cache, work);

  const int row = warp_uniform(work.row), last_block = row / 16;
  if constexpr (kScalarGate) {
    cp_async_wait<0>();
    fence_proxy_async();
    warpgroup_sync();
    smem.keys_ready.arrive();
    scalar_gate_a_kk<T>(smem, last_block);
    if (warp_uniform(warp()) <= last_block) scalar_gate_a_qk<T>(smem, row, call.scale);
  } else {
    cp_async_wait<1>();
    warpgroup_sync();
    channel_gate_row_intra<T>(smem, row, call.scale);
    cp_async_wait<0>();
    smem.keys_ready.arrive();
  }
  if (next.slot >= 0) prefetch_state(sizes, next.state(sizes, scan));
  invert<T>(smem.inverse, smem.scratch);  // its rows after the last block mean nothing
  fence_proxy_async();
  smem.inverse_ready.arrive();
}

}  // namespace samebits::linattn
