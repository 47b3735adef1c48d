// How threads share out the elements, and move them between memory and float32 registers.
#pragma once

#include <algorithm>

#include "samebits/launch.cuh"
#include "samebits/memory.cuh"
#include "swiglu.h"

namespace samebits::swiglu {

constexpr int kThreads = 256;

// Packed halves are a pair of views.
enum class Layout { kGateOnly, kPair, kInterleaved };

// All that a kernel is compiled for.
template <typename Input, typename Output, Layout L, bool Variant, bool Eager>
struct Form {
  using T = Input;
  using Result = Output;
  static constexpr Layout kLayout = L;
  static constexpr bool kVariant = Variant, kEager = Eager;
  static constexpr int kSpread = L == Layout::kInterleaved ? 2 : 1;  // input columns a result
  // Results in a step. The widest tensor moves 16 bytes, so a warp's accesses have no gaps.
  static constexpr int kSpan = 16 / std::max(sizeof(Input) * kSpread, sizeof(Output));
  static constexpr int kSteps = L == Layout::kPair ? 2 : 4;  // four loads in flight
};

// The inputs as `count` rows of `width` results. A block takes a tile of them, 2^lane_bits threads
// to a row.
struct Work {
  Rows gate, up;
  int64_t count, width;
  int lane_bits;
  unsigned tiles_per_row;
};

// A thread's spans: they lie in one row, `stride` apart from `column` on.
template <typename F>
struct Position {
  int64_t row, column;
  int stride, remaining;

  __device__ __forceinline__ explicit Position(const Work& work) {
    const unsigned band = work.count == 1 ? 0 : blockIdx.x / work.tiles_per_row;
    const unsigned tile = blockIdx.x - band * work.tiles_per_row;
    const int lane = threadIdx.x & ((1 << work.lane_bits) - 1);
    stride = F::kSpan << work.lane_bits;
    row = int64_t{band} * (kThreads >> work.lane_bits) + (threadIdx.x >> work.lane_bits);
    column = int64_t{tile} * (stride * F::kSteps) + lane * F::kSpan;
    remaining = row < work.count ? min(work.width - column, int64_t{stride * F::kSteps}) : 0;
  }

  __device__ __forceinline__ int count(int step) const { return remaining - step * stride; }
};

// A thread's gates and ups. All are requested before the first is used.
template <typename F>
struct Inputs {
  using T = typename F::T;
  MaskedVector<T, F::kSpan * F::kSpread> gates[F::kSteps];
  MaskedVector<T, F::kSpan> ups[F::kSteps];

  __device__ __forceinline__ Inputs(const Work& work, const Position<F>& at) {
    const T* gate = row_start<const T>(work.gate, at.row) + at.column * F::kSpread;
    const T* up = nullptr;
    if (F::kLayout == Layout::kPair) up = row_start<const T>(work.up, at.row) + at.column;
#pragma unroll
    for (int step = 0; step < F::kSteps; ++step) {
      gates[step].load(gate + step * at.stride * F::kSpread, at.count(step) * F::kSpread);
      if (F::kLayout == Layout::kPair) ups[step].load(up + step * at.stride, at.count(step));
    }
  }

  __device__ __forceinline__ void to_floats(int step, float (&gate)[F::kSpan],
                                            float (&up)[F::kSpan]) const {
    if constexpr (F::kLayout == Layout::kInterleaved) {
      float both[2 * F::kSpan];
      gates[step].to_floats(both);
#pragma unroll
      for (int i = 0; i < F::kSpan; ++i) gate[i] = both[2 * i], up[i] = both[2 * i + 1];
    } else {
      gates[step].to_floats(gate);
      if (F::kLayout == Layout::kPair) ups[step].to_floats(up);
    }
  }
};

}  // namespace samebits::swiglu
