// Where the forward kernels find keys and values.
#pragma once

#include <algorithm>

#include "forward.h"
#include "sequence.cuh"

namespace samebits::attention {

// The rows and batches of k and v, or of their pool of pages. TMA takes no size of 0.
struct KeyShape {
  int rows, batches;
};

inline KeyShape key_shape(const Forward& call) {
  const Sequences& all = call.problem.sequences;
  if (call.pages.table.data != nullptr) return {call.pages.size, std::max(call.pages.count, 1)};
  return {all.key_rows, all.packed ? 1 : all.count};
}

// Both lie outside any tensor, so TMA fills their boxes with zeros and reads nothing.
constexpr int kUnusedPage = -1, kBadPage = -2;

__device__ __forceinline__ int page_at(const Pages& pages, int sequence, int column) {
  const uint64_t page = index_at(pages.table, sequence * pages.table.stride + column);
  return page < pages.count ? int(page) : kBadPage;
}

}  // namespace samebits::attention
