// A warp's sums reach its epilogue through shared memory, a slab at a time, so that a thread gets
// consecutive columns of one row.
#pragma once

#include "hopper.cuh"
#include "samebits/memory.cuh"

namespace samebits::logprob {

constexpr int kSlabRows = 16, kSlabColumns = 64, kSlabBytes = kSlabRows * kSlabColumns * 4;

struct Slab {
  char* data;
  int row;     // this thread's, in the product
  int column;  // the slab's first, in the product

  __device__ static int own_row() { return threadIdx.x % kWarp / 2; }
  __device__ static int half() { return threadIdx.x % 2; }

  // 16-byte units are swizzled so that no access below has a bank conflict. The map is linear over
  // XOR, so one instruction joins a thread's part and a constant part.
  __device__ static constexpr int offset(int row, int at) {
    const int unit = at / 4, swizzled = unit ^ (row % 4 * 2) ^ ((unit >> 3 ^ unit >> 1) & 1);
    return (row * kSlabColumns + swizzled * 4 + at % 4) * 4;
  }

  template <int Index>
  __device__ __forceinline__ void put(const float (&sums)[kSums]) const {
    const int lane = threadIdx.x % kWarp, mine = offset(lane / 4, lane % 4 * 2);
#pragma unroll
    for (int j = 0; j < kSlabColumns / 8; ++j) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int at = Index * kSlabColumns / 2 + 4 * j + 2 * h;
        *reinterpret_cast<float2*>(data + (mine ^ offset(0, 8 * j)) + offset(8 * h, 0)) =
            make_float2(sums[at], sums[at + 1]);
      }
    }
  }

  __device__ __forceinline__ float& operator[](unsigned at) const {
    return *reinterpret_cast<float*>(data + offset(own_row(), at));
  }

  // A run of N columns of this thread's row, from a multiple of N.
  template <int N>
  __device__ __forceinline__ void get(float (&run)[N], unsigned at) const {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const float4 four = unit(at, i);
      run[i] = four.x, run[i + 1] = four.y, run[i + 2] = four.z, run[i + 3] = four.w;
    }
  }

  template <int N>
  __device__ __forceinline__ void set(const float (&run)[N], unsigned at) const {
#pragma unroll
    for (int i = 0; i < N; i += 4) unit(at, i) = {run[i], run[i + 1], run[i + 2], run[i + 3]};
  }

  __device__ __forceinline__ float4& unit(unsigned at, int more) const {
    return *reinterpret_cast<float4*>(data + (offset(own_row(), at) ^ offset(0, more)));
  }

  // Calls `body(column, run)`. A row's threads alternate, so their stores fill whole sectors.
  template <int N, int Unroll, typename Body>
  __device__ __forceinline__ void for_each_run(Body&& body) const {
#pragma unroll(Unroll)
    for (int pair = 0; pair < kSlabColumns; pair += 2 * N) {
      float run[N];
      get(run, pair + half() * N);
      body(column + pair + half() * N, run);
    }
  }
};

}  // namespace samebits::logprob
