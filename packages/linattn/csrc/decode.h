// The launcher of a cached call with one token a sequence.
#pragma once

#include "cache.h"

namespace samebits::linattn {

// Whether `decode` takes the call. The scan takes all others, and gives the same bits.
inline bool is_decode(const Call& call, const ScanParams& scan) {
  return call.sizes.tokens == 1 && !call.offsets.data && !scan.state_out;
}

void decode(const Call& call, const Cache& cache, const ScanParams& scan, Stream stream);

}  // namespace samebits::linattn
