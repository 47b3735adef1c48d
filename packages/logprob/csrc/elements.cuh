// The arithmetic on single logits that forward and backward share: see reference/elements.py.
#pragma once

#include "logprob.h"
#include "samebits/memory.cuh"
#include "samebits/numerics.cuh"
#include "samebits/reduce.cuh"

namespace samebits::logprob {

constexpr float kUnderflow = -127.0f;  // the base-2 exponent of a term that is exactly 0

template <typename T>
__device__ __forceinline__ T masked_logit() {
  return static_cast<T>(-CUDART_INF_F);
}

__device__ __forceinline__ int64_t target_id(const Targets& targets, int64_t row, int64_t k) {
  const int64_t at = row * targets.per_row + k;
  return targets.is_int64 ? static_cast<const int64_t*>(targets.ids)[at]
                          : static_cast<const int32_t*>(targets.ids)[at];
}

// cap * tanh(x / cap), or x itself when not Capped. A -inf mask stays a mask.
template <bool Capped>
struct SoftCap {
  float cap, inverse;

  __host__ __device__ explicit SoftCap(float cap) : cap(cap), inverse(Capped ? 1.0f / cap : 0.0f) {}

  __device__ __forceinline__ bool is_small(float x) const { return fabsf(x * inverse) < 1.0f; }

  __device__ __forceinline__ float near_zero(float x) const {
    const float a = x * inverse, square = a * a;
    float series = fmaf(square, -0x1.77ca4cp-12f, 0x1.2d9f4ep-9f);
    series = fmaf(series, square, -0x1.045fdp-7f);
    series = fmaf(series, square, 0x1.6009a2p-6f);
    series = fmaf(series, square, -0x1.b9623ap-5f);
    series = fmaf(series, square, 0x1.110be4p-3f);
    series = fmaf(series, square, -0x1.55553cp-2f);
    return fmaf(x * square, series, x);
  }

  __device__ __forceinline__ float operator()(float x) const {
    if constexpr (!Capped) return x;
    if (is_small(x)) return near_zero(x);
    if (!(x > -CUDART_INF_F)) return x;
    const float growth = exp2_bounded(fminf(fabsf(x * inverse) * float(2 * kLog2e), 64.0f));
    return copysignf(cap - 2.0f * cap / (growth + 1.0f), x);
  }

  // Multiplies `grad` by the cap's derivative, computed from its output z.
  __device__ __forceinline__ float backward(float grad, float z) const {
    if constexpr (!Capped) return grad;
    const float tanh = z * inverse;
    return grad * fmaxf(fmaf(-tanh, tanh, 1.0f), 0.0f);
  }
};

// (z - max) / temperature - log_sum. Both logits are halved first, so the difference can't
// overflow.
__device__ __forceinline__ float log_probability(float z, const RowState& state) {
  return fmaf(fmaf(z, 0.5f, state.max_logit * -0.5f), state.inverse_temperature * 2.0f,
              0.0f - state.log_sum);
}

// An element-wise kernel's block takes one tile of a row, and each thread kTileVectors vectors.
constexpr int kTileVectors = 4;

template <typename T>
struct Tile {
  static constexpr int kStep = kPerVector<T>;
  int64_t row;
  int index;

  // Tiles start `offset` elements before the row, where the output is 16-byte aligned.
  __host__ __device__ static int per_row(int64_t width, int threads) {
    return ceil_div(width + kStep - 1, threads * kTileVectors * kStep);
  }

  __device__ explicit Tile(unsigned tiles_per_row)
      : row(blockIdx.x / tiles_per_row), index(blockIdx.x % tiles_per_row) {}

  __device__ int width() const { return blockDim.x * kTileVectors * kStep; }
  __device__ int first_column(int offset) const { return index * width() - offset; }
  __device__ int column(int vector, int offset) const {
    return first_column(offset) + (vector * blockDim.x + threadIdx.x) * kStep;
  }
};

}  // namespace samebits::logprob
