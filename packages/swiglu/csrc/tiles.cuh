// The mapping from threads to elements, and their loads.
#pragma once

#include <algorithm>

#include "samebits/launch.cuh"
#include "samebits/memory.cuh"
#include "swiglu.h"

namespace samebits::swiglu {

constexpr int kThreads = 256;

// A packed [gate | up] tensor counts as kPair: two views of it.
enum class Layout { kGateOnly, kPair, kInterleaved };

template <typename Input, typename Output, Layout L, bool Variant, bool Eager>
struct KernelTraits {
  using T = Input;
  using Result = Output;
  static constexpr Layout kLayout = L;
  static constexpr bool kVariant = Variant, kEager = Eager;
  static constexpr int kColumnsPerResult = L == Layout::kInterleaved ? 2 : 1;
  // Results that a thread computes in a step: 16 bytes of the widest tensor, so accesses coalesce.
  static constexpr int kVector = 16 / std::max(sizeof(Input) * kColumnsPerResult, sizeof(Output));
  static constexpr int kSteps = L == Layout::kPair ? 2 : 4;  // four loads in flight
};

// The inputs, as `count` rows of `width` results. A block takes a 2-D tile of them, with
// 2^log2_row_threads threads along each row.
struct Tiling {
  Rows gate, up;
  int64_t count, width;
  int log2_row_threads;
  unsigned tiles_per_row;
};

// A thread's kSteps vectors. They lie in one row, `stride` apart from `column` on.
template <typename Traits>
struct ThreadTile {
  int64_t row, column;
  int stride, remaining;  // `remaining` counts the row's results from `column` on

  __device__ __forceinline__ explicit ThreadTile(const Tiling& tiling) {
    const unsigned row_block = tiling.count == 1 ? 0 : blockIdx.x / tiling.tiles_per_row;
    const unsigned tile = blockIdx.x - row_block * tiling.tiles_per_row;
    const int lane = threadIdx.x & ((1 << tiling.log2_row_threads) - 1);
    stride = Traits::kVector << tiling.log2_row_threads;
    row = int64_t{row_block} * (kThreads >> tiling.log2_row_threads) +
          (threadIdx.x >> tiling.log2_row_threads);
    column = int64_t{tile} * (stride * Traits::kSteps) + lane * Traits::kVector;
    remaining =
        row < tiling.count ? min(tiling.width - column, int64_t{stride * Traits::kSteps}) : 0;
  }

  __device__ __forceinline__ int count(int step) const { return remaining - step * stride; }
};

// A thread's gates and ups. All loads are issued before the first value is used.
template <typename Traits>
struct InputFragment {
  using T = typename Traits::T;
  MaskedVector<T, Traits::kVector * Traits::kColumnsPerResult> gates[Traits::kSteps];
  MaskedVector<T, Traits::kVector> ups[Traits::kSteps];

  __device__ __forceinline__ InputFragment(const Tiling& tiling, const ThreadTile<Traits>& thread) {
    const T* gate =
        row_start<const T>(tiling.gate, thread.row) + thread.column * Traits::kColumnsPerResult;
    const T* up = nullptr;
    if (Traits::kLayout == Layout::kPair)
      up = row_start<const T>(tiling.up, thread.row) + thread.column;
#pragma unroll
    for (int step = 0; step < Traits::kSteps; ++step) {
      gates[step].load(gate + step * thread.stride * Traits::kColumnsPerResult,
                       thread.count(step) * Traits::kColumnsPerResult);
      if (Traits::kLayout == Layout::kPair)
        ups[step].load(up + step * thread.stride, thread.count(step));
    }
  }

  __device__ __forceinline__ void to_floats(int step, float (&gate)[Traits::kVector],
                                            float (&up)[Traits::kVector]) const {
    if constexpr (Traits::kLayout == Layout::kInterleaved) {
      float both[2 * Traits::kVector];
      gates[step].to_floats(both);
#pragma unroll
      for (int i = 0; i < Traits::kVector; ++i) gate[i] = both[2 * i], up[i] = both[2 * i + 1];
    } else {
      gates[step].to_floats(gate);
      if (Traits::kLayout == Layout::kPair) ups[step].to_floats(up);
    }
  }
};

}  // namespace samebits::swiglu
