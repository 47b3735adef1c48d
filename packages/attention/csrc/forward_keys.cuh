// Where the forward kernels find keys and values: TMA descriptors, and the block table.
#pragma once

#include <algorithm>

#include "forward.h"
#include "samebits/sm90/tma.cuh"
#include "sequence.cuh"

namespace samebits::attention {

// Its coordinates are (channel, head, row, batch or page).
inline sm90::TmaDescriptor describe_heads(const Heads& x, int head_size, int heads, int rows,
                                          int batches, int box_heads, int box_rows) {
  using Size = cuuint64_t;
  return sm90::encode_tma_descriptor<4>(
      x.data, {Size(head_size), Size(heads), Size(rows), Size(std::max(batches, 1))},
      {Size(2 * x.head_stride), Size(2 * x.row_stride), Size(2 * x.batch_stride)}, box_heads,
      box_rows);
}

// For k or v.
inline sm90::TmaDescriptor describe_keys(const Forward& call, const Heads& x, int box_rows) {
  const Problem& problem = call.problem;
  const Sequences& all = problem.sequences;
  const bool paged = call.pages.table.data != nullptr;
  return describe_heads(x, problem.head_size, problem.kv_heads,
                        paged ? call.pages.size : all.key_rows,
                        paged        ? call.pages.count
                        : all.packed ? 1
                                     : all.count,
                        1, box_rows);
}

// Both lie outside any tensor, so TMA fills their boxes with zeros and reads nothing.
constexpr int kUnusedPage = -1, kBadPage = -2;

__device__ __forceinline__ int page_at(const Pages& pages, int sequence, int column) {
  const uint64_t page = index_at(pages.table, sequence * pages.table.stride + column);
  return page < pages.count ? int(page) : kBadPage;
}

}  // namespace samebits::attention
