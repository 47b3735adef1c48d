// The forward launcher's arguments, which cuda/forward.py fills.
#pragma once

#include "attention.h"

namespace samebits::attention {

struct Pages {
  Indices table;  // null if the call isn't paged. Its stride steps from a sequence to the next
  int count, size;
};

// How the work is divided among CTAs. None of it changes a bit.
struct Plan {
  int ctas;
  int tile_heads, tile_tokens;  // a query tile's rows are tokens x heads that share their keys
  int segment_tiles, variant;
};

// A sequence whose segments are separate work items. Its partial result for (segment, query, head)
// is in slot `first_slot + (segment * queries + query) * heads + head`.
struct alignas(16) Split {
  int batch, first_row, queries;
  int first_slot, segments;
};

struct Workspace {
  int* next_item;   // hands out work items. If null, the CTAs take them in rotation
  float* totals;    // [ctas, 128, head_size], where shared memory has no room for the folded sums
  int slots;        // 0 if no sequence may be split
  float* partials;  // [slots, head_size], then [slots, 2] of max and sum
  Split* splits;    // one for each sequence, at most
  int* split_count;
};

struct Forward {
  Problem problem;
  Indices dropped_keys;
  Pages pages;
  void* result;
  float* lse;
  Plan plan;
  Workspace workspace;
};

void forward(const Forward& call, Stream stream);

}  // namespace samebits::attention
