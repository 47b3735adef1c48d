// The launchers and their arguments. Absent tensors are null pointers, and outputs are contiguous.
// A "choice" is one of a token's k experts; choice i belongs to token i / k.
#pragma once

#include "samebits/types.h"

namespace samebits::moe {

// The options of `route`: see samebits/moe/calls.py.
struct Scoring {
  bool sigmoid, normalize;
  float scale;
};

struct Selection {
  int k, groups, top_groups;
  bool group_max;
};

// With `replay`, its ids are copied to `experts` and nothing is selected.
void route(const Rows& logits, const Rows& bias, const Rows& replay, const Rows& weights,
           int64_t* experts, const Scoring& scoring, const Selection& selection, Stream stream);

void route_backward(const Rows& logits, const Rows& experts, const Rows& upstream,
                    const Rows& grad_logits, const Scoring& scoring, Stream stream);

struct Dispatched {
  void* rows;
  int *offsets, *order;
};

// As in samebits/moe/sorting.py.
constexpr int kChunk = 256;

// Scratch for the sort. Both tables have a column for each chunk of kChunk choices.
struct SortTables {
  int* below;   // [experts + 2, chunks]: the chunk's choices in lower buckets
  int* shifts;  // [experts + 1, chunks]: a choice's row less its place in the sorted chunk
};

constexpr int kMostChoicesInOneKernel = 4096;

// Without tables, one kernel takes up to kMostChoicesInOneKernel choices.
void dispatch(const Rows& x, const Rows& experts, int num_experts, const SortTables& tables,
              const Dispatched& out, Stream stream);

// Without weights, each is 1.
void combine(const Rows& rows, const Rows& weights, const Rows& order, void* result, Stream stream);

void combine_backward(const Rows& rows, const Rows& weights, const Rows& order,
                      const Rows& upstream, void* grad_rows, const Rows& grad_weights,
                      Stream stream);

}  // namespace samebits::moe
