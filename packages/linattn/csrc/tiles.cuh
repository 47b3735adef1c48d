// Matrices in shared memory and in registers, and their products.
#pragma once

#include "linattn.h"
#include "ptx.cuh"

namespace samebits::linattn {

constexpr int kWarpgroup = 128;
constexpr int kPanelWidth = 64;
constexpr int kPanels = kWidest / kPanelWidth;  // side by side, for a head's width
constexpr int kVector = 8;                      // 16-bit values in 16 bytes

__device__ __forceinline__ int lane() { return thread() % 32; }
__device__ __forceinline__ int warp() { return thread() / 32 % 4; }  // in its warpgroup
__device__ __forceinline__ int quad() { return lane() / 4; }
__device__ __forceinline__ int quad_lane() { return thread() % 4; }

// Tells the compiler that a warp agrees on a value, so that branches on it cost nothing.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(~0u, value, 0); }
__device__ __forceinline__ int warpgroup() { return uniform(thread() / kWarpgroup); }

template <typename Value>
__device__ __forceinline__ Value from_lane_xor(Value value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

// Over each aligned run of kLanes lanes, all of which get the same bits.
template <int kLanes>
__device__ __forceinline__ float lane_sum(float value) {
#pragma unroll
  for (int mask = 1; mask < kLanes; mask *= 2) value += from_lane_xor(value, mask);
  return value;
}

// Where value i of a Block lies.
__device__ __forceinline__ int block_row(int i) { return i / 2 % 2 * 8 + quad(); }
__device__ __forceinline__ int block_column(int i) { return i / 4 * 8 + 2 * quad_lane() + i % 2; }

// Lanes 0 to 15 point to the rows of a 16 x 16 block, and the others to their right halves.
__device__ __forceinline__ Fragment transposed_block(const void* row) {
  const Fragment f = load_matrices<true>(row);
  return {f.x[0], f.x[2], f.x[1], f.x[3]};
}

// 64 x 64 values of 16 bits, with the 128-byte swizzle that wgmma reads.
struct alignas(1024) Panel {
  uint4 vectors[kChunk * 8];

  __device__ __forceinline__ uint4& at(uint32_t row, uint32_t vector) {
    return vectors[row * 8 + (vector ^ (row % 8))];
  }

  __device__ __forceinline__ void* lane_row(int down, int across) {
    const uint32_t own = thread(), first = own % 16 * 128 + (own / 16 % 2 ^ own % 8) * 16;
    return reinterpret_cast<char*>(vectors) + (first ^ across * 32) + down * 16 * 128;
  }

  // The 16 x 16 block that is `down` blocks from the top and `across` from the left.
  __device__ __forceinline__ Fragment load(int down, int across) {
    return load_matrices<false>(lane_row(down, across));
  }

  __device__ __forceinline__ void store(int down, int across, const Fragment& f) {
    store_matrices<false>(lane_row(down, across), f);
  }

  __device__ __forceinline__ Fragment load_transposed(int down, int across) {
    return transposed_block(lane_row(down, across));
  }

  __device__ __forceinline__ void store_transposed(int down, int across, const Fragment& f) {
    store_matrices<true>(lane_row(down, across), {f.x[0], f.x[2], f.x[1], f.x[3]});
  }

  __device__ __forceinline__ Operand load_transposed() {
    Operand operand;
#pragma unroll
    for (int b = 0; b < 4; ++b) operand.block[b] = load_transposed(b, warp());
    return operand;
  }

  __device__ __forceinline__ void store_transposed(const Operand& operand) {
#pragma unroll
    for (int b = 0; b < 4; ++b) store_transposed(b, warp(), operand.block[b]);
  }

  // Of terms 16 step to 16 step + 15 of a product: columns, or rows if transposed.
  template <bool kTransposed>
  __device__ __forceinline__ uint64_t descriptor(int step) const {
    constexpr uint32_t kEightRows = 1024 / 16, kSwizzle128 = 1u << 30;
    const uint32_t start = shared_address(this) / 16 + step * (kTransposed ? 128 : 2);
    return uint64_t{kSwizzle128 | kEightRows} << 32 | (start + (kEightRows << 16));
  }
};

// When a warpgroup moves a panel, a thread has one vector in each of four rows.
constexpr int kOwnRows = 4;
__device__ __forceinline__ int own_row(int i) { return thread() % kWarpgroup / 8 + 16 * i; }
__device__ __forceinline__ int own_column() { return thread() % 8 * kVector; }
__device__ __forceinline__ uint4& own_vector(Panel& panel, int i) {
  return (&panel.at(own_row(0), thread() % 8))[i * 16 * 8];
}

template <typename T>
__device__ __forceinline__ Fragment rounded(const Block& block) {
  Fragment f;
#pragma unroll
  for (int i = 0; i < 4; ++i) f.x[i] = pack<T>(block.x[2 * i], block.x[2 * i + 1]);
  return f;
}

template <typename T>
__device__ __forceinline__ Block widened(const Fragment& f) {
  Block block;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack<T>(f.x[i]);
    block.x[2 * i] = pair.x, block.x[2 * i + 1] = pair.y;
  }
  return block;
}

template <typename Value>
__device__ __forceinline__ Operand operand_of(Value value) {
  Operand operand;
#pragma unroll
  for (int b = 0; b < 4; ++b) operand.block[b] = value(b);
  return operand;
}

template <typename T>
__device__ __forceinline__ Operand rounded(const Matrix& matrix) {
  return operand_of([&](int b) { return rounded<T>(matrix.block[b]); });
}

// Eight values of a row use the same types.
template <typename T>
__device__ __forceinline__ Block widened(const uint4& vector) {
  return widened<T>(Fragment{vector.x, vector.y, vector.z, vector.w});
}

__device__ __forceinline__ uint4 as_vector(const Fragment& f) {
  return {f.x[0], f.x[1], f.x[2], f.x[3]};
}

template <typename Value>
__device__ __forceinline__ Block block_of(Value value) {
  Block block;
#pragma unroll
  for (int i = 0; i < 8; ++i) block.x[i] = value(i);
  return block;
}

__device__ __forceinline__ Block operator*(const Block& a, const Block& b) {
  return block_of([&](int i) { return a.x[i] * b.x[i]; });
}

__device__ __forceinline__ Block operator*(const Block& a, float b) {
  return block_of([&](int i) { return a.x[i] * b; });
}

__device__ __forceinline__ Block operator+(const Block& a, const Block& b) {
  return block_of([&](int i) { return a.x[i] + b.x[i]; });
}

__device__ __forceinline__ Block operator-(const Block& a) {
  return block_of([&](int i) { return -a.x[i]; });
}

__device__ __forceinline__ Block fma(const Block& a, const Block& b, const Block& c) {
  return block_of([&](int i) { return fmaf(a.x[i], b.x[i], c.x[i]); });
}

// Zeroes all that is less than `gap` below the diagonal, by a select.
__device__ __forceinline__ Block lower_triangle(const Block& block, int gap) {
  const int below = block_row(0) - block_column(0) - gap;
  return block_of([&](int i) {
    const int h = i / 2 % 2, m = i / 4;
    return h > m || (h == m && below >= i % 2) ? block.x[i] : 0.0f;
  });
}

// Block b of a matrix whose every row is `values`.
__device__ __forceinline__ Block by_column(const float* values, int b) {
  const float2* pairs = reinterpret_cast<const float2*>(values) + 8 * b + quad_lane();
  const float2 left = pairs[0], right = pairs[4];
  return {left.x, left.y, left.x, left.y, right.x, right.y, right.x, right.y};
}

__device__ __forceinline__ void scale_columns(Matrix& matrix, const float* factors) {
#pragma unroll
  for (int b = 0; b < 4; ++b) matrix.block[b] = matrix.block[b] * by_column(factors, b);
}

// sum += a b^T, in one warp.
template <typename T>
__device__ __forceinline__ void add_product(Block& sum, const Fragment& a, const Fragment& b) {
  mma<T>(sum.x, a, b.x[0], b.x[2]);
  mma<T>(sum.x + 4, a, b.x[1], b.x[3]);
}

constexpr bool kAsIs = false, kTransposed = true;
constexpr bool kSet = false, kAdd = true;

// Starts a b^T in a warpgroup, to be added to `sum` or to replace it. A flag takes the transpose
// of its panel.
template <typename T, bool kB>
__device__ __forceinline__ void start_product(Matrix& sum, const Operand& a, const Panel& b,
                                              bool add) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    wgmma<T, kB>(sum, add || step > 0, a.block[step], b.descriptor<kB>(step));
  }
}

template <typename T, bool kA, bool kB, typename A, typename B>
__device__ __forceinline__ void start_product(Matrix& sum, const A& a, const B& b, bool add) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    wgmma<T, kA, kB>(sum, add || step > 0, a.template descriptor<kA>(step),
                     b.template descriptor<kB>(step));
  }
}

}  // namespace samebits::linattn
