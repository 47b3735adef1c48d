// Host code that chooses the kernel and its grid. The grid affects only speed.
#pragma once

#include <cmath>

#include "tiles.cuh"

namespace samebits::swiglu {

template <typename T, typename Result, Layout L, typename Body>
void with_formula(const Options& options, Body&& body) {
  const bool is_variant =
      options.alpha != 1.0f || options.up_offset != 0.0f || !std::isinf(options.limit);
  with_flag(is_variant, [&](auto variant) {
    constexpr bool kVariant = decltype(variant)::value;
    constexpr bool kCanRound = sizeof(T) < sizeof(float);
    if (options.eager) return body(KernelTraits<T, Result, L, kVariant, kCanRound>{});
    body(KernelTraits<T, Result, L, kVariant, false>{});
  });
}

template <typename T, typename Result, typename Body>
void with_layout(const Rows& up, const Options& options, Body&& body) {
  if (options.interleaved) return with_formula<T, Result, Layout::kInterleaved>(options, body);
  if (options.packed || up.data) return with_formula<T, Result, Layout::kPair>(options, body);
  body(KernelTraits<T, Result, Layout::kGateOnly, false, false>{});
}

// Calls `body(KernelTraits<...>{})`.
template <typename Body>
void with_traits(const Rows& gate, const Rows& up, const Options& options, Body&& body) {
  with_float_type(gate.dtype, [&](auto element) {
    using T = decltype(element);
    if (options.float32_result) return with_layout<T, float>(up, options, body);
    with_layout<T, T>(up, options, body);
  });
}

inline bool is_contiguous(const Rows& rows) {
  return !rows.data || (rows.inner == rows.count && rows.inner_stride == rows.width);
}

inline bool has_halves(const Options& options) { return options.packed && !options.interleaved; }

// The widest tile, in threads, that pads a row of `needed` threads by at most an eighth.
inline int threads_per_row(int64_t needed) {
  constexpr int kThreadsPerLine = 8;  // narrower tiles split cache lines
  int threads = kThreads;
  while (threads >= 2 * needed) threads /= 2;
  while (threads > kThreadsPerLine && 8 * (ceil_div(needed, threads) * threads - needed) > needed) {
    threads /= 2;
  }
  return threads;
}

// `may_flatten` says that the call's other tensors are contiguous.
template <typename Traits>
Tiling plan(const Rows& gate, const Rows& up, const Options& options, bool may_flatten,
            Grid& grid) {
  Tiling tiling{gate, up, gate.count, options.packed ? gate.width / 2 : gate.width};
  if (has_halves(options)) {
    tiling.up = gate;
    tiling.up.data = static_cast<typename Traits::T*>(gate.data) + tiling.width;
  } else if (may_flatten && is_contiguous(gate) && is_contiguous(up)) {
    tiling.width *= tiling.count;  // as one long row, any width vectorises
    tiling.count = 1;
  }
  const int64_t needed = ceil_div(tiling.width, Traits::kVector * Traits::kSteps);
  const int threads = threads_per_row(needed);
  const int64_t tiles_per_row = ceil_div(needed, threads);
  tiling.log2_row_threads = __builtin_ctz(threads);
  tiling.tiles_per_row = static_cast<unsigned>(tiles_per_row);
  grid = {ceil_div(tiling.count, kThreads / threads) * tiles_per_row, kThreads};
  return tiling;
}

}  // namespace samebits::swiglu
