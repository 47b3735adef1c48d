// The reference on a CPU. reference/compiled.py fills these structs.
#pragma once

#include <cstdint>

#include "samebits/types.h"

namespace samebits::attention::cpu {

constexpr int kTile = 64;  // keys or rows that are summed in float32

// `[batch or page, row, head, channel]`, with strides in elements.
struct Strided {
  void* data;
  int64_t batch_stride, row_stride, head_stride;
};

struct Problem {
  Strided q, k, v;
  float* lse;  // [batch, heads, query_rows]
  Dtype dtype;
  int64_t query_rows;
  int heads, kv_heads, head_size;
  bool causal;
  int64_t window;                  // 0 for none
  float inner_scale, outer_scale;  // before and after the soft cap's tanh; outer is 0 for no cap
  int threads;
};

struct Pages {
  const void* table;  // null if the call isn't paged
  Dtype dtype;
  int64_t stride, count, size;
};

struct Forward {
  Problem problem;
  Strided result;
  const float* sinks;  // logits of base 2, or null
  Pages pages;
};

struct Backward {
  Problem problem;
  Strided upstream;
  const float* delta;  // like lse
  float scale;
  Strided grad_q, grad_k, grad_v;
};

// Every query of it sees a key.
struct Sequence {
  int64_t number, batch, query_start, queries, key_start, keys, dropped_keys;
};

// A row is a query's head. Those of a key head are numbered by query, and then by head.
struct Task {
  const Sequence* sequence;
  int kv_head;
  int64_t first_row;
};

// Each is compiled once for each vector width, and all widths give the same bits.
template <int kLanes>
void attend(const Forward& call, const Task& task);  // kTile rows
template <int kLanes>
void differentiate(const Backward& call, const Task& task);  // all rows

}  // namespace samebits::attention::cpu
