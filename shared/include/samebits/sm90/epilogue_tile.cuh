// An accumulator gives a thread scattered pairs of columns. Passing it through shared memory, 16 x
// 64 values at a time, gives each thread consecutive columns of one row.
#pragma once

#include "samebits/memory.cuh"

namespace samebits::sm90 {

// One warp's view of 16 x 64 float32 values in shared memory. Two neighbouring lanes share a row.
struct EpilogueTile {
  static constexpr int kRows = 16, kColumns = 64;

  struct alignas(16) Storage {
    char bytes[kRows * kColumns * sizeof(float)];
  };

  char* data;
  int row;     // this thread's, in the output
  int column;  // the tile's first, in the output

  __device__ static int lane_row() { return threadIdx.x % kWarp / 2; }
  __device__ static int lane_half() { return threadIdx.x % 2; }

  // In bytes. 16-byte vectors are swizzled so that no access below has a bank conflict. The map is
  // linear over XOR, so one instruction joins a thread's part and a constant part.
  __device__ static constexpr int offset(int row, int at) {
    const int vector = at / 4;
    const int swizzled = vector ^ (row % 4 * 2) ^ ((vector >> 3 ^ vector >> 1) & 1);
    return (row * kColumns + swizzled * 4 + at % 4) * 4;
  }

  // Stores the accumulator's kIndex-th kColumns columns.
  template <int kIndex, int kRegisters>
  __device__ __forceinline__ void fill(const float (&acc)[kRegisters]) const {
    const int lane = threadIdx.x % kWarp, own = offset(lane / 4, lane % 4 * 2);
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int at = kIndex * kColumns / 2 + 4 * j + 2 * h;
        *reinterpret_cast<float2*>(data + (own ^ offset(0, 8 * j)) + offset(8 * h, 0)) =
            make_float2(acc[at], acc[at + 1]);
      }
    }
  }

  // The same for the tile after `index`, if there is one. Registers take only constant indices.
  template <int kNext = 1, int kRegisters>
  __device__ __forceinline__ void fill_next(const float (&acc)[kRegisters], int index) const {
    if constexpr (kNext * kColumns < 2 * kRegisters) {
      if (index == kNext - 1) fill<kNext>(acc);
      fill_next<kNext + 1>(acc, index);
    }
  }

  // Column `at` of the tile, in this thread's row.
  __device__ __forceinline__ float& operator[](unsigned at) const {
    return *reinterpret_cast<float*>(data + offset(lane_row(), at));
  }

  // N columns of this thread's row, from a multiple of N.
  template <int N>
  __device__ __forceinline__ void load(float (&values)[N], unsigned at) const {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const float4 four = vector(at, i);
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
  }

  template <int N>
  __device__ __forceinline__ void store(const float (&values)[N], unsigned at) const {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      vector(at, i) = {values[i], values[i + 1], values[i + 2], values[i + 3]};
    }
  }

  __device__ __forceinline__ float4& vector(unsigned at, int constant) const {
    return *reinterpret_cast<float4*>(data + (offset(lane_row(), at) ^ offset(0, constant)));
  }

  // Calls `body(column, values)` for this thread's half of its row, N columns at a time. The row's
  // two threads alternate, so that their stores to global memory fill whole sectors.
  template <int N, int kUnroll, typename Body>
  __device__ __forceinline__ void for_each_vector(Body&& body) const {
#pragma unroll(kUnroll)
    for (int pair = 0; pair < kColumns; pair += 2 * N) {
      float values[N];
      load(values, pair + lane_half() * N);
      body(column + pair + lane_half() * N, values);
    }
  }
};

// Calls `body(tile)` for each epilogue tile of a warp's accumulator, which starts at (m, n). The
// loop isn't unrolled, so a long body is compiled once.
template <int kRegisters, typename Body>
__device__ __forceinline__ void for_each_epilogue_tile(const float (&acc)[kRegisters], int m, int n,
                                                       EpilogueTile::Storage& storage,
                                                       Body&& body) {
  static_assert(2 * kRegisters % EpilogueTile::kColumns == 0);
  constexpr int kTiles = 2 * kRegisters / EpilogueTile::kColumns;
  EpilogueTile tile{storage.bytes, m + EpilogueTile::lane_row()};
  tile.fill<0>(acc);  // outside the loop, so that the body may have these registers
#pragma unroll 1
  for (int index = 0; index < kTiles; ++index) {
    __syncwarp();
    tile.column = n + index * EpilogueTile::kColumns;
    body(tile);
    __syncwarp();
    tile.fill_next(acc, index);
  }
}

}  // namespace samebits::sm90
