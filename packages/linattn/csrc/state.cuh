// A consumer's 64 rows of a V x K state, or of its gradient, in float32 registers.
#pragma once

#include "stage.cuh"

namespace samebits::linattn {

// Where a warp's rows of its next state arrive while it works on this one.
struct Landing {
  float4 vectors[16][kWidest / 4];  // swizzled against bank conflicts

  __device__ __forceinline__ void start_copy(const Sizes& sizes, const float* matrix, int top) {
    const int first = top + 16 * warp(), own = lane();
    const int rows = 4 * own < sizes.key_dim ? sizes.value_dim - first : 0;
    const float* source = matrix + first * sizes.key_dim + 4 * own;
#pragma unroll
    for (int row = 0; row < 16; ++row) {
      copy_async(&vectors[row][own ^ row % 4 * 2], source + row * sizes.key_dim,
                 row / 8 * 8 < rows);
    }
    commit_copies();
  }
};

struct State {
  Matrix panels[kPanels];

  // Columns `8 n + 2 quad_lane` and the next, of the thread's row h.
  __device__ __forceinline__ float* pair(int h, int n) {
    return panels[n / 8].block[n / 2 % 4].x + n % 2 * 4 + 2 * h;
  }

  template <typename Visit>
  __device__ __forceinline__ void for_pairs(const Sizes& sizes, float* matrix, int top,
                                            Visit visit) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = top + 16 * warp() + 8 * h + quad();
      float2* pairs = reinterpret_cast<float2*>(matrix + row * sizes.key_dim) + quad_lane();
      const int width = row < sizes.value_dim ? sizes.key_dim : 0;
#pragma unroll
      for (int n = 0; n < kWidest / 8; ++n) {
        if (8 * n < width) visit(pairs[4 * n], pair(h, n));
      }
    }
  }

  __device__ __forceinline__ void load(const Sizes& sizes, float* matrix, int top) {
    for_pairs(sizes, matrix, top, [](float2 two, float* own) { own[0] = two.x, own[1] = two.y; });
  }

  __device__ __forceinline__ void store(const Sizes& sizes, float* matrix, int top) {
    for_pairs(sizes, matrix, top, [](float2& two, float* own) { two = {own[0], own[1]}; });
  }

  __device__ __forceinline__ void load(const Landing& landing) {
    wait_for_copies<0>();
    __syncwarp();
    const float2* row = reinterpret_cast<const float2*>(landing.vectors[quad()]) + quad_lane();
    const int swizzle = quad() % 4;
#pragma unroll
    for (int i = 0; i < kWidest / 4; ++i) {
      const int h = i % 2, n = i / 2;
      const float2 two = row[h * 8 * kWidest / 2 + n / 4 * 16 + (n % 4 ^ swizzle) * 4];
      pair(h, n)[0] = two.x, pair(h, n)[1] = two.y;
    }
    __syncwarp();
  }

  __device__ __forceinline__ void fill(float value) {
#pragma unroll
    for (int b = 0; b < 4 * kPanels; ++b) {
      panels[b / 4].block[b % 4] = block_of([&](int) { return value; });
    }
  }

  template <Rule kRule>
  __device__ __forceinline__ void decay(const Stage<kRule>& stage) {
#pragma unroll
    for (int b = 0; b < 4 * kPanels; ++b) {
      Block& block = panels[b / 4].block[b % 4];
      if constexpr (kRule == Rule::kGdn) {
        block = block * stage.decay;
      } else {
        block = block * by_column(stage.decay, b);
      }
    }
  }

  // Starts to add `operand rows`.
  template <typename T>
  __device__ __forceinline__ void start_write(const Operand& operand, const Panel* rows) {
#pragma unroll
    for (int p = 0; p < kPanels; ++p)
      start_product<T, kTransposed>(panels[p], operand, rows[p], kAdd);
  }
};

template <typename Value>
__device__ __forceinline__ Value* state_at(Value* states, const Sizes& sizes, int64_t number,
                                           int head) {
  return states + (number * sizes.heads + head) * (sizes.value_dim * sizes.key_dim);
}

}  // namespace samebits::linattn
