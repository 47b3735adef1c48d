// A consumer's 64 rows of a V x K state, or of its gradient, in float32 registers.
#pragma once

#include "stage.cuh"

namespace samebits::linattn {

// Receives a warp's rows of the next work tile's state, while the warp works on this one.
struct StatePrefetchBuffer {
  float4 vectors[16][kMaxHeadDim / 4];  // swizzled against bank conflicts

  __device__ __forceinline__ void issue_load(const Sizes& sizes, const float* matrix,
                                             int value_start) {
    const int first = value_start + 16 * warp(), id = lane();
    const int rows = 4 * id < sizes.key_dim ? sizes.value_dim - first : 0;
    const float* source = matrix + first * sizes.key_dim + 4 * id;
#pragma unroll
    for (int row = 0; row < 16; ++row) {
      cp_async_zfill<16>(&vectors[row][id ^ row % 4 * 2], source + row * sizes.key_dim,
                         row / 8 * 8 < rows);
    }
    cp_async_commit();
  }
};

struct State {
  AccTile tiles[kHeadTiles];

  // Columns `8 n + 2 quad_lane` and the next, of the thread's row h.
  __device__ __forceinline__ float* pair(int h, int n) {
    return tiles[n / 8].frag[n / 2 % 4].x + n % 2 * 4 + 2 * h;
  }

  template <typename Visit>
  __device__ __forceinline__ void for_pairs(const Sizes& sizes, float* matrix, int value_start,
                                            Visit visit) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = value_start + 16 * warp() + 8 * h + quad();
      float2* pairs = reinterpret_cast<float2*>(matrix + row * sizes.key_dim) + quad_lane();
      const int width = row < sizes.value_dim ? sizes.key_dim : 0;
#pragma unroll
      for (int n = 0; n < kMaxHeadDim / 8; ++n) {
        if (8 * n < width) visit(pairs[4 * n], pair(h, n));
      }
    }
  }

  __device__ __forceinline__ void load(const Sizes& sizes, float* matrix, int value_start) {
    for_pairs(sizes, matrix, value_start, [](float2 two, float* x) { x[0] = two.x, x[1] = two.y; });
  }

  __device__ __forceinline__ void store(const Sizes& sizes, float* matrix, int value_start) {
    for_pairs(sizes, matrix, value_start, [](float2& two, float* x) { two = {x[0], x[1]}; });
  }

  __device__ __forceinline__ void load(const StatePrefetchBuffer& prefetch_buffer) {
    cp_async_wait<0>();
    __syncwarp();
    const float2* row =
        reinterpret_cast<const float2*>(prefetch_buffer.vectors[quad()]) + quad_lane();
    const int swizzle = quad() % 4;
#pragma unroll
    for (int i = 0; i < kMaxHeadDim / 4; ++i) {
      const int h = i % 2, n = i / 2;
      const float2 two = row[h * 8 * kMaxHeadDim / 2 + n / 4 * 16 + (n % 4 ^ swizzle) * 4];
      pair(h, n)[0] = two.x, pair(h, n)[1] = two.y;
    }
    __syncwarp();
  }

  __device__ __forceinline__ void fill(float value) {
#pragma unroll
    for (int b = 0; b < 4 * kHeadTiles; ++b) {
      tiles[b / 4].frag[b % 4] = make_acc([&](int) { return value; });
    }
  }

  // Tells ptxas that the last step's update has ended. Otherwise it may make `decay` wait for every
  // product in flight.
  __device__ __forceinline__ void settle() { warpgroup_wait<0>(tiles[0], tiles[1]); }

  template <Rule kRule>
  __device__ __forceinline__ void decay(const KeyStage<kRule>& stage) {
#pragma unroll
    for (int b = 0; b < 4 * kHeadTiles; ++b) {
      AccFragment& block = tiles[b / 4].frag[b % 4];
      if constexpr (kRule == Rule::kGdn) {
        block = block * stage.decay;
      } else {
        block = block * broadcast_columns(stage.decay, b);
      }
    }
  }

  // Issues `state += operand rows`.
  template <typename T>
  __device__ __forceinline__ void issue_accumulate(const OperandTile& operand,
                                                   const SmemTile* rows) {
#pragma unroll
    for (int p = 0; p < kHeadTiles; ++p)
      warpgroup_gemm<T, Major::MN>(tiles[p], operand, rows[p], kAccumulate);
  }
};

template <typename Value>
__device__ __forceinline__ Value* state_at(Value* states, const Sizes& sizes, int64_t number,
                                           int head) {
  return states + (number * sizes.heads + head) * (sizes.value_dim * sizes.key_dim);
}

}  // namespace samebits::linattn
