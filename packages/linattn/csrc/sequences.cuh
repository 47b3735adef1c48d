// Cuts a call into sequences and chunks, and moves a chunk's rows. Only this file and `plan` read
// offsets and slots, so only they have to distrust them.
#pragma once

#include "tiles.cuh"

namespace samebits::linattn {

constexpr int kPadding = -1, kMalformed = -2;

// Rows below `held` are in a cache's slot. The rest, to `count`, are tokens `token + row`.
struct Chunk {
  int batch, token, held, count, slot;

  __device__ __forceinline__ bool is_new(int row) const { return row >= held && row < count; }
};

struct Sequence {
  int batch, start, length;
  int held;  // rows of its open chunk in the cache
  int slot;  // its own number without a cache; negative if there is nothing to compute

  __device__ __forceinline__ int whole_chunks() const { return (held + length) / kChunk; }

  // The grid starts at the sequence's first token, which may be in a cache.
  __device__ __forceinline__ Chunk chunk(int step) const {
    const int before = step * kChunk - held;
    return {batch, start + before, max(-before, 0), min(length - before, kChunk), slot};
  }

  __device__ __forceinline__ float filler() const {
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

// A packed call has one more than `sizes.sequences`: the tokens past the last offset.
__device__ __forceinline__ Sequence sequence_of(const Call& call, const Cache& cache, int number) {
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
    sequence.held = *length_of(cache, sequence.slot) & (kChunk - 1);
  }
  return sequence;
}

// Where a sequence's chunks start in what a scan saves. This leaves gaps, but needs no prefix sum.
__device__ __forceinline__ int first_chunk(const Call& call, int number) {
  if (!call.offsets.data) return number * ((call.sizes.tokens + kChunk - 1) / kChunk);
  return (index_at(call.offsets, number) + int64_t{kChunk - 1} * number) / kChunk;
}

__device__ __forceinline__ char* address(const Tokens& x, uint32_t batch, int token,
                                         uint32_t head) {
  return x.data + batch * x.batch_bytes + head * x.head_bytes + token * x.token_bytes;
}

__device__ __forceinline__ char* new_row(const Tokens& x, const Chunk& chunk, int head, int row) {
  return address(x, chunk.batch, chunk.token, head) + row * x.token_bytes;
}

// A warpgroup starts to copy a chunk's rows, from column `left` on, into `count` panels. Whatever
// the chunk doesn't have becomes zero.
__device__ __forceinline__ void copy_rows(Panel* panels, int count, const Tokens& x,
                                          const Tokens& held, const Chunk& chunk, int head,
                                          int left, int width) {
  const int column = left + own_column(), row = own_row(0);
  uint4* target = &own_vector(panels[0], 0);
  const auto copy = [&](int i, const char* source, bool present) {
    copy_async(target + i * 16 * 8, source, present && column < width);
    if (count == 1) return;
    copy_async(target + (kChunk + i * 16) * 8, source + 2 * kPanelWidth,
               present && column + kPanelWidth < width);
  };
  const int end = x.data ? chunk.count : 0;
  const char* source = new_row(x, chunk, head, row) + 2 * column;
  if (chunk.held == 0) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i, source += 16 * x.token_bytes)
      copy(i, source, row + 16 * i < end);
    return;
  }
  const char* old = address(held, chunk.slot, row, head) + 2 * column;
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i, source += 16 * x.token_bytes, old += 16 * held.token_bytes) {
    const bool is_held = row + 16 * i < chunk.held;
    copy(i, is_held ? old : source, is_held ? held.data != nullptr : row + 16 * i < end);
  }
}

// A warpgroup writes a panel's new rows, from column `left` on.
__device__ __forceinline__ void store_rows(Panel& panel, const Tokens& x, const Chunk& chunk,
                                           int head, int left, int width) {
  const int column = left + own_column(), row = own_row(0);
  const uint4* source = &own_vector(panel, 0);
  const uint4 vectors[kOwnRows] = {source[0], source[16 * 8], source[32 * 8], source[48 * 8]};
  char* target = new_row(x, chunk, head, row) + 2 * column;
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i, target += 16 * x.token_bytes) {
    if (chunk.is_new(row + 16 * i) && column < width)
      *reinterpret_cast<uint4*>(target) = vectors[i];
  }
}

// A warpgroup asks for a chunk's new rows in L2.
__device__ __forceinline__ void prefetch_rows(const Tokens& x, const Chunk& chunk, int head,
                                              int width) {
  constexpr int kLine = 128;
  const int row = thread() % kWarpgroup / 2, at = thread() % 2 * kLine;
  const int bytes = chunk.is_new(row) && x.data ? width * x.item_bytes : 0;
  const char* start = new_row(x, chunk, head, row) + at;
  if (at < bytes) prefetch(start);
  if (at + 2 * kLine < bytes) prefetch(start + 2 * kLine);
}

}  // namespace samebits::linattn
