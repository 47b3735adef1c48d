// Reads a sequence's rows from the device, clamped so that no bad offset leads out of bounds.
#pragma once

#include "attention.h"

namespace samebits::attention {

struct Sequence {
  int batch;
  int query_start, queries;
  int key_start, keys;
};

__device__ __forceinline__ int64_t index_at(const Indices& x, int64_t offset) {
  return x.dtype == Dtype::kInt32 ? static_cast<const int32_t*>(x.data)[offset]
                                  : static_cast<const int64_t*>(x.data)[offset];
}

__device__ __forceinline__ int clamped_index(const Indices& x, int at, int missing, int low,
                                             int high) {
  if (x.data == nullptr) return missing;
  const int64_t value = index_at(x, at * x.stride);
  return value < low ? low : value > high ? high : static_cast<int>(value);
}

// A sequence's start, and its number of rows.
__device__ __forceinline__ int2 range_at(const Sequences& all, int s, const Indices& starts,
                                         const Indices& ends, int rows) {
  int start = clamped_index(starts, s, 0, -1, rows),
      end = clamped_index(ends, s, rows, 0, rows + 1);
  // An inner offset outside the tensor empties its two sequences, which would overlap the others.
  if (all.packed && starts.data != nullptr) {
    if (start < 0 && s > 0) start = rows;
    if (end > rows && s < all.count - 1) end = 0;
  }
  start = max(start, 0);
  return {start, max(min(end, rows) - start, 0)};
}

__device__ __forceinline__ Sequence sequence_at(const Sequences& all, int s) {
  const int2 queries = range_at(all, s, all.query_starts, all.query_ends, all.query_rows);
  const int2 keys = range_at(all, s, all.key_starts, all.key_ends, all.key_rows);
  return {all.packed ? 0 : s, queries.x, queries.y, keys.x, keys.y};
}

}  // namespace samebits::attention
