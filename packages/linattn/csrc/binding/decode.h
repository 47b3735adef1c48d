#pragma once

#include "scans.h"

SAMEBITS_FIELDS(Cache, lengths, length_stride, slots, slot_count, k, v, g, b);

inline void append(const Call& call, const Cache& cache, const ScanParams& scan, Stream stream) {
  plan(call, {}, stream);
  scan_forward(call, cache, scan, stream);
  append_to_cache(call, cache, stream);
}

inline void bind_decode(pybind11::module_& module) {
  def_launcher(module, "append", &append, "call, cache, scan");
}
