// A cache's buffers, and the launchers that only a cached call has.
#pragma once

#include "linattn.h"

namespace samebits::linattn {

// The cache stores the open chunk's rows after the fused norm and gates, and v times w.
struct Cache {
  int64_t* lengths;  // null without a cache
  int64_t length_stride;
  Array slots;
  int slot_count;
  TokenTensor k, v, g, b;
};

// Whether extra CTAs of the scan append the new rows to the cache, which saves a launch. That is
// safe for one token, since it overwrites no row that the scan reads.
inline bool scan_appends(const Call& call, const Cache& cache) {
  constexpr int kMaxSequences = 128;  // each takes a whole SM
  const Sizes& sizes = call.sizes;
  return cache.lengths && !call.offsets.data && sizes.tokens == 1 &&
         sizes.sequences <= kMaxSequences;
}

void append_to_cache(const Call& call, const Cache& cache, Stream stream);

}  // namespace samebits::linattn
