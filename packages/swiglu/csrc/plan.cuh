// The host's part of a call: which kernel, and what grid. No bit depends on the grid.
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
    if (options.eager) return body(Form<T, Result, L, kVariant, kCanRound>{});
    body(Form<T, Result, L, kVariant, false>{});
  });
}

template <typename T, typename Result, typename Body>
void with_layout(const Rows& up, const Options& options, Body&& body) {
  if (options.interleaved) return with_formula<T, Result, Layout::kInterleaved>(options, body);
  if (options.packed || up.data) return with_formula<T, Result, Layout::kPair>(options, body);
  body(Form<T, Result, Layout::kGateOnly, false, false>{});
}

// Calls `body(Form<...>{})`.
template <typename Body>
void with_form(const Rows& gate, const Rows& up, const Options& options, Body&& body) {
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

// The most threads to a row's tile that leave at most an eighth of those `needed` idle.
inline int lanes_for(int64_t needed) {
  constexpr int kLanesPerLine = 8;  // fewer would cut cache lines, so only a short row gets fewer
  int lanes = kThreads;
  while (lanes >= 2 * needed) lanes /= 2;
  while (lanes > kLanesPerLine && 8 * (ceil_div(needed, lanes) * lanes - needed) > needed) {
    lanes /= 2;
  }
  return lanes;
}

// `may_join` says that no other tensor of the call has gaps between its rows.
template <typename F>
Work plan(const Rows& gate, const Rows& up, const Options& options, bool may_join, Grid& grid) {
  Work work{gate, up, gate.count, options.packed ? gate.width / 2 : gate.width};
  if (has_halves(options)) {
    work.up = gate;
    work.up.data = static_cast<typename F::T*>(gate.data) + work.width;
  } else if (may_join && is_contiguous(gate) && is_contiguous(up)) {
    work.width *= work.count;  // one long row is whole vectors, whatever the width
    work.count = 1;
  }
  const int64_t needed = ceil_div(work.width, F::kSpan * F::kSteps);
  const int lanes = lanes_for(needed);
  const int64_t tiles_per_row = ceil_div(needed, lanes);
  work.lane_bits = __builtin_ctz(lanes);
  work.tiles_per_row = static_cast<unsigned>(tiles_per_row);
  grid = {ceil_div(work.count, kThreads / lanes) * tiles_per_row, kThreads};
  return work;
}

}  // namespace samebits::swiglu
