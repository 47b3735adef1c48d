// The forward launchers' arguments, which cuda/forward.py fills.
#pragma once

#include "attention.h"

namespace samebits::attention {

constexpr int kNoWindow = 1 << 30;

struct Pages {
  Indices table;  // null if the call isn't paged. Its stride steps from a sequence to the next
  int count, size;
};

// What the prefill and decode kernels both take.
struct Forward {
  Problem problem;
  Indices dropped_keys;
  Pages pages;
  void* result;
  float* lse;
};

// How the work is divided among CTAs. None of it changes a bit.
struct PrefillPlan {
  int ctas;
  int tile_heads, tile_tokens;  // a query tile's rows are tokens x heads that share their keys
};

struct DecodePlan {
  int query_tiles;  // for each sequence and head of k
  int cluster;      // the CTAs that share a sequence's segments
  int lookahead;    // the tiles of keys in flight: 1 or 2
};

// A sequence whose segments are separate work items. Its partial result for (segment, query, head)
// is in slot `first_slot + (segment * queries + query) * heads + head`.
struct alignas(16) Split {
  int batch, first_row, queries;
  int first_slot, segments;
};

struct Workspace {
  int* next_item;   // hands out work items. Null if there is a CTA for each
  float* totals;    // [ctas, tile rows, head_size - 64]: what shared memory has no room for
  int slots;        // 0 if no sequence may be split
  float* partials;  // [slots, head_size], then [slots, 2] of max and sum
  Split* splits;    // one for each sequence, at most
  int* split_count;
};

void launch_prefill(const Forward& call, const PrefillPlan& plan, const Workspace& workspace,
                    Stream stream);
void launch_decode(const Forward& call, const DecodePlan& plan, Stream stream);

}  // namespace samebits::attention
