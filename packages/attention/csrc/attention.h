// What forward and backward both take from Python. calls.py says what the fields mean.
#pragma once

#include "samebits/types.h"

namespace samebits::attention {

// `[batch or page, row, head, channel]`. Strides count elements, and are whole 16-byte vectors.
struct Heads {
  void* data;
  int64_t batch_stride, row_stride, head_stride;
};

// A value for each sequence, in int32 or int64. May be null.
struct Indices {
  const void* data;
  Dtype dtype;
  int64_t stride;
};

struct Sequences {
  int count;
  bool packed;
  int query_rows, key_rows;
  Indices query_starts, query_ends, key_starts, key_ends;
};

struct Problem {
  Heads q, k, v;
  Dtype dtype;
  int heads, kv_heads, head_size;
  Sequences sequences;
  bool causal;
  int window;  // 0 for none
  float scale;
  float softcap;      // 0 for none
  const void* sinks;  // may be null
  Dtype sinks_dtype;
};

}  // namespace samebits::attention
