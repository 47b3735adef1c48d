// Brings a chunk's b and w of GDN-2 into its stage. A thread has the vectors that it would copy.
#pragma once

#include "features.cuh"

namespace samebits::linattn {

// Starts to put b into `panels`, with zeros where there is none. Held rows are float16.
__device__ __forceinline__ void copy_erase_gates(Panel* panels, const Call& call,
                                                 const Cache& cache, const Chunk& chunk, int head) {
  Tokens narrow = call.b;
  if (call.b.dtype == Dtype::kFloat32) narrow.data = nullptr;  // read when it is converted
  copy_rows(panels, kPanels, narrow, cache.b, chunk, head, 0, call.sizes.key_dim);
}

// Once those copies are done, makes the new rows float16 too.
__device__ __forceinline__ void convert_erase_gates(Panel* panels, const Call& call,
                                                    const Chunk& chunk, int head) {
  const auto convert = [&](auto values) {
#pragma unroll
    for (int at = 0; at < kOwnRows * kPanels; ++at) {
      const int i = at / kPanels, p = at % kPanels;
      const uint4 narrow = as_vector(rounded<__half>(values(i, p)));
      if (chunk.is_new(own_row(i))) own_vector(panels[p], i) = narrow;
    }
  };
  if (call.b.dtype == Dtype::kBFloat16) {
    convert([&](int i, int p) { return widened<__nv_bfloat16>(own_vector(panels[p], i)); });
  } else if (call.b.dtype == Dtype::kFloat32) {
    convert([&](int i, int p) {
      const int row = own_row(i), column = p * kPanelWidth + own_column();
      const bool present = chunk.is_new(row) && column < call.sizes.key_dim;
      return load_eight(new_row(call.b, chunk, head, row), column, Dtype::kFloat32, present);
    });
  }
}

// A thread's part of w as loaded, all in flight at once.
struct WriteGates {
  uint4 bits[kOwnRows][kPanels][2];

  // Of the columns from `left` to `right - 1`.
  __device__ __forceinline__ void load(const Tokens& w, const Chunk& chunk, int head, int left,
                                       int right) {
    const int row = own_row(0), column = left + own_column();
    const char* source = new_row(w, chunk, head, row) + column * w.item_bytes;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i, source += 16 * w.token_bytes) {
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        const auto* vectors =
            reinterpret_cast<const uint4*>(source + p * kPanelWidth * w.item_bytes);
        const bool present = chunk.is_new(row + 16 * i) && column + p * kPanelWidth < right;
        bits[i][p][0] = present ? vectors[0] : uint4{};
        bits[i][p][1] = present && w.dtype == Dtype::kFloat32 ? vectors[1] : uint4{};
      }
    }
  }

  // Multiplies the new rows of `count` panels of v.
  template <typename T>
  __device__ __forceinline__ void apply(Panel* values, Dtype dtype, const Chunk& chunk,
                                        int count) const {
    const auto multiply = [&](auto floats_of) {
#pragma unroll
      for (int at = 0; at < kOwnRows * kPanels; ++at) {
        const int i = at % kOwnRows, p = at / kOwnRows;
        if (p == count) break;
        uint4& own = own_vector(values[p], i);
        const uint4 gated = as_vector(rounded<T>(widened<T>(own) * floats_of(bits[i][p])));
        if (chunk.is_new(own_row(i))) own = gated;
      }
    };
    if (dtype == Dtype::kFloat16) {
      multiply([](const uint4* w) { return widened<__half>(w[0]); });
    } else if (dtype == Dtype::kBFloat16) {
      multiply([](const uint4* w) { return widened<__nv_bfloat16>(w[0]); });
    } else {
      multiply([](const uint4* w) { return as_floats(w[0], w[1], Dtype::kFloat32); });
    }
  }
};

}  // namespace samebits::linattn
