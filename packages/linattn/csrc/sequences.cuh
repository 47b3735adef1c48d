// Cuts a call into sequences and chunks, and copies a chunk's rows. Only this file and plan.cu read
// offsets and slots, so only they have to validate them.
#pragma once

#include "tiles.cuh"

namespace samebits::linattn {

constexpr int kPadding = -1, kMalformed = -2;

// Rows below `cached` are in the cache's slot. The others, up to `count`, are the call's tokens
// `token + row`.
struct Chunk {
  int batch, token, cached, count, slot;

  __device__ __forceinline__ bool is_new(int row) const { return row >= cached && row < count; }
};

struct Sequence {
  int batch, start, length;
  int cached;  // rows of its open chunk in the cache
  int slot;    // its own number without a cache; negative if there is nothing to compute

  __device__ __forceinline__ int whole_chunks() const { return (cached + length) / kChunk; }

  // Chunks are counted from the sequence's first token, which may be in the cache.
  __device__ __forceinline__ Chunk chunk(int step) const {
    const int before = step * kChunk - cached;
    return {batch, start + before, max(-before, 0), min(length - before, kChunk), slot};
  }

  __device__ __forceinline__ float fill_value() const {
    return __uint_as_float(slot == kMalformed ? 0x7fffffffu : 0u);
  }
};

__device__ __forceinline__ int64_t index_at(const Array& indices, int at) {
  return indices.dtype == Dtype::kInt64 ? static_cast<const int64_t*>(indices.data)[at]
                                        : static_cast<const int32_t*>(indices.data)[at];
}

__device__ __forceinline__ int64_t* length_of(const Cache& cache, int slot) {
  return cache.lengths + slot * cache.length_stride;
}

// `number` may be `sizes.sequences`: in a packed call, that stands for the padding after the last
// offset.
__device__ __forceinline__ Sequence get_sequence(const Call& call, const Cache& cache, int number) {
  const bool real = number < call.sizes.sequences;
  Sequence sequence{number, 0, call.sizes.tokens, 0, real ? number : kPadding};
  if (cache.slots.data && real) {
    const int64_t slot = index_at(cache.slots, number);
    sequence.slot = slot < kPadding || slot >= cache.slot_count ? kMalformed : slot;
  }
  if (call.offsets.data) {
    if (*call.malformed) return {0, 0, real ? 0 : call.sizes.tokens, 0, kMalformed};
    sequence.batch = 0;
    sequence.start = index_at(call.offsets, number);
    if (real) sequence.length = index_at(call.offsets, number + 1);
    sequence.length -= sequence.start;
  }
  if (cache.lengths && sequence.slot >= 0) {
    sequence.cached = *length_of(cache, sequence.slot) & (kChunk - 1);
  }
  return sequence;
}

// Where a sequence's chunks start in what a scan saves. This leaves gaps, but needs no prefix sum.
__device__ __forceinline__ int first_chunk(const Call& call, int number) {
  if (!call.offsets.data) return number * ((call.sizes.tokens + kChunk - 1) / kChunk);
  return (index_at(call.offsets, number) + int64_t{kChunk - 1} * number) / kChunk;
}

__device__ __forceinline__ char* address(const TokenTensor& x, uint32_t batch, int token,
                                         uint32_t head) {
  return x.data + batch * x.batch_bytes + head * x.head_bytes + token * x.token_bytes;
}

__device__ __forceinline__ char* new_row(const TokenTensor& x, const Chunk& chunk, int head,
                                         int row) {
  return address(x, chunk.batch, chunk.token, head) + row * x.token_bytes;
}

// A warpgroup issues the copies of a chunk's rows into `count` tiles. Rows and columns that the
// chunk doesn't have become zero.
__device__ __forceinline__ void copy_rows(SmemTile* tiles, int count, const TokenTensor& x,
                                          const TokenTensor& cached, const Chunk& chunk, int head,
                                          int first_column, int width) {
  const int column = first_column + thread_column(), row = thread_row(0);
  uint4* target = &thread_vector(tiles[0], 0);
  const auto copy = [&](int i, const char* source, bool present) {
    cp_async_zfill<16>(target + i * 16 * 8, source, present && column < width);
    if (count == 1) return;
    cp_async_zfill<16>(target + (kChunk + i * 16) * 8, source + 2 * kTileWidth,
                       present && column + kTileWidth < width);
  };
  const int end = x.data ? chunk.count : 0;
  const char* source = new_row(x, chunk, head, row) + 2 * column;
  if (chunk.cached == 0) {
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i, source += 16 * x.token_bytes)
      copy(i, source, row + 16 * i < end);
    return;
  }
  const char* old = address(cached, chunk.slot, row, head) + 2 * column;
#pragma unroll
  for (int i = 0; i < kRowsPerThread;
       ++i, source += 16 * x.token_bytes, old += 16 * cached.token_bytes) {
    const bool is_cached = row + 16 * i < chunk.cached;
    copy(i, is_cached ? old : source, is_cached ? cached.data != nullptr : row + 16 * i < end);
  }
}

// A warpgroup writes a tile's rows to global memory, apart from the cached ones.
__device__ __forceinline__ void store_rows(SmemTile& tile, const TokenTensor& x, const Chunk& chunk,
                                           int head, int first_column, int width) {
  const int column = first_column + thread_column(), row = thread_row(0);
  const uint4* source = &thread_vector(tile, 0);
  const uint4 vectors[kRowsPerThread] = {source[0], source[16 * 8], source[32 * 8], source[48 * 8]};
  char* target = new_row(x, chunk, head, row) + 2 * column;
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i, target += 16 * x.token_bytes) {
    if (chunk.is_new(row + 16 * i) && column < width)
      *reinterpret_cast<uint4*>(target) = vectors[i];
  }
}

// A warpgroup prefetches a chunk's new rows into L2.
__device__ __forceinline__ void prefetch_rows(const TokenTensor& x, const Chunk& chunk, int head,
                                              int width) {
  constexpr int kLine = 128;
  const int row = thread_index() % kWarpgroupThreads / 2, at = thread_index() % 2 * kLine;
  const int bytes = chunk.is_new(row) && x.data ? width * x.item_bytes : 0;
  const char* start = new_row(x, chunk, head, row) + at;
  if (at < bytes) prefetch_to_l2(start);
  if (at + 2 * kLine < bytes) prefetch_to_l2(start + 2 * kLine);
}

}  // namespace samebits::linattn
