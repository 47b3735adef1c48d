// Matrices in registers, in the layouts of the tensor cores, and elementwise arithmetic on them.
#pragma once

#include "cache.h"
#include "samebits/memory.cuh"
#include "samebits/reduce.cuh"
#include "samebits/sm90/warpgroup.cuh"
#include "samebits/sm90/wgmma.cuh"

namespace samebits::linattn {

using namespace sm90;

// A warp's 16 x 16 float32 accumulator. `frag_row` and `frag_column` say where each value lies.
// sm90's Fragment is the same matrix in a 16-bit type, with two values a register.
struct AccFragment {
  float x[8];
};

// A warpgroup's 64 x 64 accumulator. Each warp has 16 rows, as four fragments side by side.
struct AccTile {
  AccFragment frag[4];

  __device__ __forceinline__ Accumulator<64>& registers() {
    return reinterpret_cast<Accumulator<64>&>(frag);
  }
};

// The same in a 16-bit type: wgmma's A operand, from registers.
struct OperandTile {
  Fragment frag[4];
};

__device__ __forceinline__ void warpgroup_fence_operand(AccTile& tile) {
  sm90::warpgroup_fence_operand(tile.registers());
}

__device__ __forceinline__ void warpgroup_fence_operand(OperandTile& tile) {
  sm90::warpgroup_fence_operand(tile.frag);
}

__device__ __forceinline__ uint32_t thread_index() { return opaque_thread_index(); }
__device__ __forceinline__ int lane() { return thread_index() % 32; }
__device__ __forceinline__ int warp() { return thread_index() / 32 % 4; }  // in its warpgroup
__device__ __forceinline__ int warpgroup_index() {
  return warp_uniform(thread_index() / kWarpgroupThreads);
}

// A quad is four neighbouring lanes, which share the rows of a fragment.
__device__ __forceinline__ int quad() { return lane() / 4; }
__device__ __forceinline__ int quad_lane() { return thread_index() % 4; }

__device__ __forceinline__ int frag_row(int i) { return i / 2 % 2 * 8 + quad(); }
__device__ __forceinline__ int frag_column(int i) { return i / 4 * 8 + 2 * quad_lane() + i % 2; }

template <typename Value>
__device__ __forceinline__ Value shfl_xor(Value value, int mask) {
  return __shfl_xor_sync(kAllLanes, value, mask);
}

template <typename T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  const float pair[2] = {low, high};
  return pack<T>(pair);
}

template <typename T>
__device__ __forceinline__ float2 unpack_pair(uint32_t word) {
  float pair[2];
  unpack<T>(word, pair);
  return {pair[0], pair[1]};
}

template <typename T>
__device__ __forceinline__ Fragment downcast(const AccFragment& block) {
  Fragment f;
#pragma unroll
  for (int i = 0; i < 4; ++i) f.x[i] = pack_pair<T>(block.x[2 * i], block.x[2 * i + 1]);
  return f;
}

template <typename T>
__device__ __forceinline__ AccFragment upcast(const Fragment& f) {
  AccFragment block;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack_pair<T>(f.x[i]);
    block.x[2 * i] = pair.x, block.x[2 * i + 1] = pair.y;
  }
  return block;
}

template <typename Value>
__device__ __forceinline__ OperandTile make_operand(Value value) {
  OperandTile operand;
#pragma unroll
  for (int b = 0; b < 4; ++b) operand.frag[b] = value(b);
  return operand;
}

template <typename T>
__device__ __forceinline__ OperandTile downcast(const AccTile& matrix) {
  return make_operand([&](int b) { return downcast<T>(matrix.frag[b]); });
}

// Eight consecutive values of a row travel in the same types.
template <typename T>
__device__ __forceinline__ AccFragment upcast(const uint4& vector) {
  return upcast<T>(Fragment{vector.x, vector.y, vector.z, vector.w});
}

__device__ __forceinline__ uint4 as_vector(const Fragment& f) {
  return {f.x[0], f.x[1], f.x[2], f.x[3]};
}

template <typename Value>
__device__ __forceinline__ AccFragment make_acc(Value value) {
  AccFragment block;
#pragma unroll
  for (int i = 0; i < 8; ++i) block.x[i] = value(i);
  return block;
}

__device__ __forceinline__ AccFragment operator*(const AccFragment& a, const AccFragment& b) {
  return make_acc([&](int i) { return a.x[i] * b.x[i]; });
}

__device__ __forceinline__ AccFragment operator*(const AccFragment& a, float b) {
  return make_acc([&](int i) { return a.x[i] * b; });
}

__device__ __forceinline__ AccFragment operator+(const AccFragment& a, const AccFragment& b) {
  return make_acc([&](int i) { return a.x[i] + b.x[i]; });
}

__device__ __forceinline__ AccFragment operator-(const AccFragment& a) {
  return make_acc([&](int i) { return -a.x[i]; });
}

__device__ __forceinline__ AccFragment fma(const AccFragment& a, const AccFragment& b,
                                           const AccFragment& c) {
  return make_acc([&](int i) { return fmaf(a.x[i], b.x[i], c.x[i]); });
}

// Keeps the entries at least `gap` below the diagonal. A select zeroes the others, even NaN.
__device__ __forceinline__ AccFragment lower_triangle(const AccFragment& block, int gap) {
  const int below = frag_row(0) - frag_column(0) - gap;
  return make_acc([&](int i) {
    const int h = i / 2 % 2, m = i / 4;
    return h > m || (h == m && below >= i % 2) ? block.x[i] : 0.0f;
  });
}

// Fragment b of a matrix whose every row is `values`.
__device__ __forceinline__ AccFragment broadcast_columns(const float* values, int b) {
  const float2* pairs = reinterpret_cast<const float2*>(values) + 8 * b + quad_lane();
  const float2 left = pairs[0], right = pairs[4];
  return {left.x, left.y, left.x, left.y, right.x, right.y, right.x, right.y};
}

__device__ __forceinline__ void scale_columns(AccTile& matrix, const float* factors) {
#pragma unroll
  for (int b = 0; b < 4; ++b) matrix.frag[b] = matrix.frag[b] * broadcast_columns(factors, b);
}

}  // namespace samebits::linattn
