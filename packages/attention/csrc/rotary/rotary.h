// What rope and write_kv take from Python. rotary/calls.py says what the fields mean.
#pragma once

#include "samebits/types.h"

namespace samebits::rotary {

// `[..., heads, channels]`. Strides count elements.
struct Tokens {
  Rows first_heads;
  int heads;
  int64_t head_stride;
};

struct Rotation {
  Tokens x;
  Rows cos, sin;  // a row for each token
  void* result;
  bool interleaved;
  bool inverse;  // for backward
};

struct Pool {
  void* data;
  int64_t page_stride, row_stride, head_stride;
};

struct Write {
  Tokens k, v;
  Pool key_pages, value_pages;
  int64_t pages, page_size;
  const void* slots;
  Dtype slots_dtype;
};

void rope(Rotation rotation, Stream stream);
void write_kv(Write write, Stream stream);

}  // namespace samebits::rotary
