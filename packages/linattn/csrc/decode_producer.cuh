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

// A warpgroup prefetches a head's cached rows into L2.
template <Rule kRule>
__device__ __forceinline__ void prefetch_cached_rows(const Sizes& sizes, const Cache& cache,
                                                     const DecodeHead& work, bool dense) {
  constexpr int kLine = 128;
  const int row = thread_index() % kWarpgroupThreads / 2, first = thread_index() % 2 * kLine;
  if (row >= work.row) return;
  const auto prefetch = [&](const TokenTensor& x, int head, int at, int bytes) {
    if (at < bytes) prefetch_to_l2(address(x, work.slot, row, head) + at);
    if (dense) prefetch_to_l2(address(x, work.slot, row, head) + at + 64);  // DEV
  };
  prefetch(cache.k, work.key_head, first, 2 * sizes.key_dim);
  prefetch(cache.v, work.head, first, 2 * sizes.value_dim);
  if (kRule == Rule::kGdn) return;
  prefetch(cache.g, work.head, first, 4 * sizes.key_dim);
  prefetch(cache.g, work.head, first + 2 * kLine, 4 * sizes.key_dim);
  if (kRule == Rule::kGdn2) prefetch(cache.b, work.head, first, 2 * sizes.key_dim);
}

template <typename T, Rule kRule, typename Hook>
__device__ __forceinline__ void produce_head(DecodeStorage<kRule>& smem, const Call& call,
                                             const Cache& cache, const DecodeHead work, const Dev& dev, int at, Hook hook) {
  constexpr bool kScalarGate = kRule == Rule::kGdn;
  const Sizes& sizes = call.sizes;
  NewToken<T, kRule> token;
  token.load(call, cache, work);
  named_barrier_sync<kDecodeThreads>(kStorageFree);
  dev.mark(at, 0);
  copy_cached_rows(smem.k_tiles, cache.k, work, work.key_head, sizes.key_dim);
  if constexpr (kRule == Rule::kGdn2)
    copy_cached_rows(smem.block_keys, cache.b, work, work.head, sizes.key_dim);
  if constexpr (!kScalarGate) copy_cached_gates(smem, cache.g, work, sizes.key_dim);
  cp_async_commit();
  copy_cached_rows(smem.v_tiles, cache.v, work, work.head, sizes.value_dim);
  cp_async_commit();
  dev.mark(at, 1);
  token.store(smem, call, cache, work);
  dev.mark(at, 2);

  const int row = warp_uniform(work.row), last_block = row / 16;
  if constexpr (kScalarGate) {
    cp_async_wait<0>();
    fence_proxy_async();
    warpgroup_sync();
    named_barrier_arrive<kDecodeThreads>(kKeysReady);
    dev.mark(at, 3);
    hook(0);
    scalar_gate_a_kk<T>(smem, last_block);
#ifndef AQKC
    if (warp_uniform(warp()) <= last_block) scalar_gate_a_qk<T>(smem, row, call.scale);
#endif
  } else {
    cp_async_wait<1>();
    warpgroup_sync();
    dev.mark(at, 3);
    hook(0);
    channel_gate_row_intra<T>(smem, row, call.scale, dev, at);
    cp_async_wait<0>();
    named_barrier_arrive<kDecodeThreads>(kKeysReady);
  }
  dev.mark(at, 5);
  hook(1);
  if (warp_uniform(warp()) <= last_block) {
    invert<T>(smem.inverse, smem.scratch);
  } else {
    warpgroup_sync();  // `invert` has one
  }
  fence_proxy_async();
  named_barrier_arrive<kDecodeThreads>(kInverseReady);
  dev.mark(at, 6);
  hook(2);
}

}  // namespace samebits::linattn
