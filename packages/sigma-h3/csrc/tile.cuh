// Loads and stores of a tile: 2048 consecutive values of one sample, which a block works on. Each
// thread has four vectors of four values, and a vector is one coalesced access in any dtype.
//
// Dtypes are run-time values, since one branch a tile costs less than a kernel for each
// combination. Kernels take `Rows` as __grid_constant__, so that passing their address copies
// nothing.
#pragma once

#include "samebits/launch.cuh"
#include "samebits/memory.cuh"
#include "sigma_h3.h"

namespace samebits::sigma_h3 {

constexpr int kThreads = 128, kVector = 4, kVectors = 4, kValues = kVector * kVectors;
constexpr int kTile = kThreads * kValues;
static_assert(kTile == 2048, "as TILE in contract.py");

using Fragment = float[kValues];

template <typename Body>
__device__ __forceinline__ void each_value(Body body) {
  unrolled<kValues>(body);
}

inline Grid grid_of_tiles(const Batch& batch) {
  return {batch.samples * ceil_div(batch.size, kTile), kThreads};
}

struct Tile {
  int64_t sample;
  int64_t sample_offset, batch_offset;  // of its first value
  int count;                            // below kTile in a sample's last tile

  __device__ __forceinline__ explicit Tile(const Batch& batch) {
    const unsigned tiles = ceil_div(batch.size, kTile);
    sample = blockIdx.x / tiles;
    sample_offset = static_cast<int64_t>(blockIdx.x % tiles) * kTile;
    batch_offset = sample * batch.size + sample_offset;
    count = min(batch.size - sample_offset, int64_t{kTile});
  }

  // Where in the tile this thread's value `i` lies.
  static __device__ __forceinline__ int position(int i) {
    return (i / kVector * kThreads + threadIdx.x) * kVector + i % kVector;
  }

  template <typename Bits>
  __device__ __forceinline__ bool is_vectorizable(const Bits* start) const {
    return reinterpret_cast<uintptr_t>(start) % (kVector * sizeof(Bits)) == 0 &&
           count % kVector == 0;
  }
};

// For a strided view, whose samples span several rows. `value` counts in row-major order.
template <typename Bits>
__device__ __noinline__ const Bits* address_in_view(const Rows& rows, int64_t value) {
  const int64_t row = value / rows.width;
  return row_start<const Bits>(rows, row) + (value - row * rows.width);
}

// A thread's values of an input, in their stored dtype: nothing waits for a load until `to_floats`.
// Values past the tile's end are 0, as are all those of an absent tensor. `Dense` says that each
// sample is contiguous.
template <bool Dense>
class InputFragment {
 public:
  __device__ __forceinline__ InputFragment(const Rows& rows, const Tile& tile, bool enabled = true)
      : dtype_(rows.dtype) {
    if (!enabled || rows.data == nullptr) return;
    dtype_ == Dtype::kFloat32 ? load<uint32_t>(rows, tile) : load<uint16_t>(rows, tile);
  }

  __device__ __forceinline__ void to_floats(Fragment& values) const {
    // Tests for float32 first, as `load` does. Testing it last is about 1.5% slower.
    if (dtype_ == Dtype::kFloat32) return unpack_all<float>(words_, values);
    if (dtype_ == Dtype::kBFloat16) return unpack_all<__nv_bfloat16>(words_, values);
    unpack_all<__half>(words_, values);
  }

 private:
  template <typename Bits>
  __device__ __forceinline__ void load(const Rows& rows, const Tile& tile) {
    const Bits* start =
        Dense ? row_start<const Bits>(rows, tile.sample) + tile.sample_offset : nullptr;
    const auto address = [&](int i) {
      const int position = Tile::position(i);
      return Dense ? start + position : address_in_view<Bits>(rows, tile.batch_offset + position);
    };
    if (Dense ? tile.is_vectorizable(start) : is_aligned<Bits>(rows)) {
      using Vector = std::conditional_t<sizeof(Bits) == 4, uint4, uint2>;
#pragma unroll
      for (int i = 0; i < kValues; i += kVector) {
        if (Tile::position(i) >= tile.count) continue;
        const Vector vector = __ldg(reinterpret_cast<const Vector*>(address(i)));
        memcpy(&words_[i * sizeof(Bits) / 4], &vector, sizeof(vector));
      }
      return;
    }
    uint32_t bits[kValues];
    each_value([&](int i) { bits[i] = Tile::position(i) < tile.count ? __ldg(address(i)) : 0; });
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      words_[i * sizeof(Bits) / 4] |= bits[i] << (8 * (i * sizeof(Bits) % 4));
    }
  }

  uint32_t words_[kValues] = {};
  Dtype dtype_;
};

template <typename Bits>
__device__ __forceinline__ void store_words(void* data, const Tile& tile, const uint32_t* words) {
  Bits* start = static_cast<Bits*>(data) + tile.batch_offset;
  if (tile.is_vectorizable(start)) {
    using Vector = std::conditional_t<sizeof(Bits) == 4, uint4, uint2>;
#pragma unroll
    for (int i = 0; i < kValues; i += kVector) {
      Vector vector;
      memcpy(&vector, &words[i * sizeof(Bits) / 4], sizeof(vector));
      if (Tile::position(i) >= tile.count) continue;
      *reinterpret_cast<Vector*>(start + Tile::position(i)) = vector;
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    const Bits bits = words[i * sizeof(Bits) / 4] >> (8 * (i * sizeof(Bits) % 4));
    if (Tile::position(i) < tile.count) start[Tile::position(i)] = bits;
  }
}

__device__ __forceinline__ void store(const Output& out, const Tile& tile, const Fragment& values) {
  uint32_t words[kValues];
  if (out.dtype == Dtype::kFloat32) {
    pack_all<float>(values, words);
    return store_words<uint32_t>(out.data, tile, words);
  }
  out.dtype == Dtype::kBFloat16 ? pack_all<__nv_bfloat16>(values, words)
                                : pack_all<__half>(values, words);
  store_words<uint16_t>(out.data, tile, words);
}

// Stores `factor * values`, unless the output is null.
__device__ __forceinline__ void store_scaled(const Output& out, const Tile& tile, float factor,
                                             const Fragment& values) {
  if (out.data == nullptr) return;
  Fragment scaled;
  each_value([&](int i) { scaled[i] = factor * values[i]; });
  store(out, tile, scaled);
}

}  // namespace samebits::sigma_h3
