// A block works on one tile of one sample, and a thread on four quads of four values.
//
// Each tensor has its own dtype. Branching on it once a tile costs less than a kernel for every
// combination would, and a quad is one coalesced access whatever its type.
#pragma once

#include "samebits/launch.cuh"
#include "samebits/memory.cuh"
#include "sigma_h3.h"

namespace samebits::sigma_h3 {

constexpr int kThreads = 128, kQuad = 4, kQuads = 4, kValues = kQuad * kQuads;
constexpr int kTile = kThreads * kValues;
static_assert(kTile == 2048, "as TILE in contract.py");

using Values = float[kValues];

template <typename Body>
__device__ __forceinline__ void for_each(Body body) {
  unrolled<kValues>(body);
}

// Lets device functions take a parameter's address without copying it to the stack.
#define SAMEBITS_IN_PLACE const __grid_constant__

inline Grid grid_of_tiles(const Batch& batch) {
  return {batch.samples * ceil_div(batch.size, kTile), kThreads};
}

struct Tile {
  int64_t sample;
  int64_t in_sample, in_batch;  // the number of its first value
  int count;

  __device__ __forceinline__ explicit Tile(const Batch& batch) {
    const unsigned tiles = ceil_div(batch.size, kTile);
    sample = blockIdx.x / tiles;
    in_sample = static_cast<int64_t>(blockIdx.x % tiles) * kTile;
    in_batch = sample * batch.size + in_sample;
    count = min(batch.size - in_sample, int64_t{kTile});
  }

  // Where in the tile this thread's value `i` lies.
  static __device__ __forceinline__ int position(int i) {
    return (i / kQuad * kThreads + threadIdx.x) * kQuad + i % kQuad;
  }

  template <typename Bits>
  __device__ __forceinline__ bool has_whole_quads_at(const Bits* start) const {
    return reinterpret_cast<uintptr_t>(start) % (kQuad * sizeof(Bits)) == 0 && count % kQuad == 0;
  }
};

template <typename Bits>
__device__ __noinline__ const Bits* address_in_view(const Rows& rows, int64_t value) {
  const int64_t row = value / rows.width;
  return row_start<const Bits>(rows, row) + (value - row * rows.width);
}

// A thread's share of an input, as stored: nothing waits for memory until `to_floats`.
// Values past the tile's end are 0, as are all those of an absent tensor.
template <bool Dense>
class Input {
 public:
  __device__ __forceinline__ Input(const Rows& rows, const Tile& tile, bool wanted = true)
      : dtype_(rows.dtype) {
    if (!wanted || rows.data == nullptr) return;
    dtype_ == Dtype::kFloat32 ? load<uint32_t>(rows, tile) : load<uint16_t>(rows, tile);
  }

  __device__ __forceinline__ void to_floats(Values& values) const {
    unpack_all(dtype_, words_, values);
  }

 private:
  template <typename Bits>
  __device__ __forceinline__ void load(const Rows& rows, const Tile& tile) {
    const Bits* start = Dense ? row_start<const Bits>(rows, tile.sample) + tile.in_sample : nullptr;
    const auto address = [&](int i) {
      const int position = Tile::position(i);
      return Dense ? start + position : address_in_view<Bits>(rows, tile.in_batch + position);
    };
    if (Dense ? tile.has_whole_quads_at(start) : is_aligned<Bits>(rows)) {
      using Quad = std::conditional_t<sizeof(Bits) == 4, uint4, uint2>;
#pragma unroll
      for (int i = 0; i < kValues; i += kQuad) {
        if (Tile::position(i) >= tile.count) continue;
        const Quad quad = __ldg(reinterpret_cast<const Quad*>(address(i)));
        memcpy(&words_[i * sizeof(Bits) / 4], &quad, sizeof(quad));
      }
      return;
    }
    uint32_t bits[kValues];
    for_each([&](int i) { bits[i] = Tile::position(i) < tile.count ? __ldg(address(i)) : 0; });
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
  Bits* start = static_cast<Bits*>(data) + tile.in_batch;
  if (tile.has_whole_quads_at(start)) {
    using Quad = std::conditional_t<sizeof(Bits) == 4, uint4, uint2>;
#pragma unroll
    for (int i = 0; i < kValues; i += kQuad) {
      Quad quad;
      memcpy(&quad, &words[i * sizeof(Bits) / 4], sizeof(quad));
      if (Tile::position(i) >= tile.count) continue;
      *reinterpret_cast<Quad*>(start + Tile::position(i)) = quad;
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    const Bits bits = words[i * sizeof(Bits) / 4] >> (8 * (i * sizeof(Bits) % 4));
    if (Tile::position(i) < tile.count) start[Tile::position(i)] = bits;
  }
}

__device__ __forceinline__ void store(const Output& out, const Tile& tile, const Values& values) {
  uint32_t words[kValues];
  if (out.dtype == Dtype::kFloat32) {
    pack_all<float>(values, words);
    return store_words<uint32_t>(out.data, tile, words);
  }
  out.dtype == Dtype::kBFloat16 ? pack_all<__nv_bfloat16>(values, words)
                                : pack_all<__half>(values, words);
  store_words<uint16_t>(out.data, tile, words);
}

// Writes `factor * values`, if the output is wanted.
__device__ __forceinline__ void store_scaled(const Output& out, const Tile& tile, float factor,
                                             const Values& values) {
  if (out.data == nullptr) return;
  Values scaled;
  for_each([&](int i) { scaled[i] = factor * values[i]; });
  store(out, tile, scaled);
}

}  // namespace samebits::sigma_h3
