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

void append_to_cache(const Call& call, const Cache& cache, Stream stream);

}  // namespace samebits::linattn
