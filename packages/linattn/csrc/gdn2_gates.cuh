// Loads GDN-2's erase gate b and write gate w for a stage. A thread handles the same vectors as in
// `copy_rows`, so no barrier is needed.
#pragma once

#include "inputs.cuh"

namespace samebits::linattn {

// Issues the copies of b, with zeros where there is none. Cached rows are float16.
__device__ __forceinline__ void copy_erase_gates(SmemTile* tiles, const Call& call,
                                                 const Cache& cache, const Chunk& chunk, int head) {
  TokenTensor narrow = call.b;
  if (call.b.dtype == Dtype::kFloat32) narrow.data = nullptr;  // read when it is converted
  copy_rows(tiles, kHeadTiles, narrow, cache.b, chunk, head, 0, call.sizes.key_dim);
}

// After those copies, converts the new rows to float16 too.
__device__ __forceinline__ void convert_erase_gates(SmemTile* tiles, const Call& call,
                                                    const Chunk& chunk, int head) {
  const auto convert = [&](auto values) {
#pragma unroll
    for (int at = 0; at < kRowsPerThread * kHeadTiles; ++at) {
      const int i = at / kHeadTiles, p = at % kHeadTiles;
      const uint4 narrow = as_vector(downcast<__half>(values(i, p)));
      if (chunk.is_new(thread_row(i))) thread_vector(tiles[p], i) = narrow;
    }
  };
  if (call.b.dtype == Dtype::kBFloat16) {
    convert([&](int i, int p) { return upcast<__nv_bfloat16>(thread_vector(tiles[p], i)); });
  } else if (call.b.dtype == Dtype::kFloat32) {
    convert([&](int i, int p) {
      const int row = thread_row(i), column = p * kTileWidth + thread_column();
      const bool present = chunk.is_new(row) && column < call.sizes.key_dim;
      return load_eight(new_row(call.b, chunk, head, row), column, Dtype::kFloat32, present);
    });
  }
}

// A thread's part of w as loaded, all in flight at once.
struct WriteGates {
  uint4 bits[kRowsPerThread][kHeadTiles][2];

  // For columns `left` to `right - 1`.
  __device__ __forceinline__ void load(const TokenTensor& w, const Chunk& chunk, int head, int left,
                                       int right) {
    const int row = thread_row(0), column = left + thread_column();
    const char* source = new_row(w, chunk, head, row) + column * w.item_bytes;
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i, source += 16 * w.token_bytes) {
#pragma unroll
      for (int p = 0; p < kHeadTiles; ++p) {
        const auto* vectors =
            reinterpret_cast<const uint4*>(source + p * kTileWidth * w.item_bytes);
        const bool present = chunk.is_new(row + 16 * i) && column + p * kTileWidth < right;
        bits[i][p][0] = present ? vectors[0] : uint4{};
        bits[i][p][1] = present && w.dtype == Dtype::kFloat32 ? vectors[1] : uint4{};
      }
    }
  }

  // Multiplies the new rows of `count` tiles of v by w.
  template <typename T>
  __device__ __forceinline__ void apply(SmemTile* values, Dtype dtype, const Chunk& chunk,
                                        int count) const {
    const auto multiply = [&](auto floats_of) {
#pragma unroll
      for (int at = 0; at < kRowsPerThread * kHeadTiles; ++at) {
        const int i = at % kRowsPerThread, p = at / kRowsPerThread;
        if (p == count) break;
        uint4& own = thread_vector(values[p], i);
        const uint4 gated = as_vector(downcast<T>(upcast<T>(own) * floats_of(bits[i][p])));
        if (chunk.is_new(thread_row(i))) own = gated;
      }
    };
    if (dtype == Dtype::kFloat16) {
      multiply([](const uint4* w) { return upcast<__half>(w[0]); });
    } else if (dtype == Dtype::kBFloat16) {
      multiply([](const uint4* w) { return upcast<__nv_bfloat16>(w[0]); });
    } else {
      multiply([](const uint4* w) { return as_floats(w[0], w[1], Dtype::kFloat32); });
    }
  }
};

}  // namespace samebits::linattn
