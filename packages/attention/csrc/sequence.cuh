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

__device__ __forceinline__ Sequence sequence_at(const Sequences& all, int s) {
  const int query_rows = all.query_rows, key_rows = all.key_rows;
  const int query_start = clamped_index(all.query_starts, s, 0, 0, query_rows);
  const int query_end = clamped_index(all.query_ends, s, query_rows, query_start, query_rows);
  const int key_start = clamped_index(all.key_starts, s, 0, 0, key_rows);
  const int key_end = clamped_index(all.key_ends, s, key_rows, key_start, key_rows);
  return {all.packed ? 0 : s, query_start, query_end - query_start, key_start, key_end - key_start};
}

}  // namespace samebits::attention
