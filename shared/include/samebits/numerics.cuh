// The portable arithmetic in CUDA. Each function has the bits of its twin in
// samebits/core/numerics/reference.py, given -fmad=false and no fast-math.
#pragma once

#include <math_constants.h>

#include <cstdint>

namespace samebits {

constexpr double kLn2 = 0.6931471805599453;
constexpr double kLog2e = 1.4426950408889634;

// Added to a float32 below 2^22, it leaves the nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;
constexpr int kRounderBits = 0x4B400000;

// Unlike fmaxf and fminf, these keep a NaN.
__device__ __forceinline__ float max_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

__device__ __forceinline__ float min_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// 2^f for |f| <= 1/2.
__device__ __forceinline__ float exp2_fraction(float f) {
  float p = fmaf(f, 0x1.5bd9b8p-10f, 0x1.3ce8b6p-7f);
  p = fmaf(p, f, 0x1.c6b6dap-5f);
  p = fmaf(p, f, 0x1.ebf9c2p-3f);
  p = fmaf(p, f, 0x1.62e42ap-1f);
  return fmaf(p, f, 1.0f);
}

// 2^x for -127 <= x <= 127. Below -126 it falls to exactly 0, without accuracy.
__device__ __forceinline__ float exp2_bounded(float x) {
  const float shifted = x + kRounder;
  const float p = exp2_fraction(x - (shifted - kRounder));
  return __uint_as_float(__float_as_uint(p) + (__float_as_uint(shifted) << 23));
}

// 2^n for -126 <= n <= 127.
__device__ __forceinline__ float power_of_two(int n) {
  return __uint_as_float(static_cast<uint32_t>(n + 127) << 23);
}

// 2^x for any x, with subnormal results, overflow and NaN.
__device__ __forceinline__ float portable_exp2(float x) {
  x = min_nan(max_nan(x, -152.0f), 129.0f);
  const float shifted = x + kRounder;
  const int n = static_cast<int>(__float_as_uint(shifted) - kRounderBits), half = n >> 1;
  return exp2_fraction(x - (shifted - kRounder)) * power_of_two(half) * power_of_two(n - half);
}

// The natural logarithm of any float32, or any float64 that isn't subnormal.
__device__ __forceinline__ double portable_log(double x) {
  if (!(x > 0 && x < CUDART_INF)) return x == 0 ? -CUDART_INF : x > 0 ? x : CUDART_NAN;
  constexpr int64_t kSqrtHalfBits = 0x3FE6A09E667F3BCD;
  const int64_t bits = __double_as_longlong(x), exponent = (bits - kSqrtHalfBits) >> 52;
  const double m = __longlong_as_double(bits - exponent * (int64_t{1} << 52));
  const double s = (m - 1.0) / (m + 1.0), square = s * s;
  double series = 0.0;
#pragma unroll
  for (int term = 7; term >= 0; --term) series = series * square + 2.0 / (2 * term + 1);
  return static_cast<double>(exponent) * kLn2 + s * series;
}

}  // namespace samebits
