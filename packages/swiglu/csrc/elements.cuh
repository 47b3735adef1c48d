// The contract's arithmetic for one element. reference.py has the same steps.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>

#include "samebits/numerics.cuh"
#include "swiglu.h"

namespace samebits::swiglu {

// As in contract.py.
constexpr float kLowestArgument = -120.0f, kSaturation = 32.0f, kLowestGate = -2048.0f;
constexpr float kUnlift = 0x1p-64f, kLiftedRounder = kRounder + 127 + 64;
constexpr float kLn2High = 0x1.62e43p-1f, kLn2Low = -0x1.05c61p-29f;
constexpr uint32_t kReciprocalSeed = 0x7EF311C7;

// sigmoid(z) = 2^k / (2^k + p), where e^-z = p / 2^k. Newton steps replace the division, which
// would branch. 2^k is scaled by 2^64 so that no intermediate is subnormal; kUnlift undoes that at
// the end.
struct Sigmoid {
  float z, p, denominator;
  float scaled_power;  // 2^(k + 64)
  float reciprocal;    // of the denominator, good to 13 bits

  __device__ __forceinline__ explicit Sigmoid(float argument) : z(argument) {
    const float shifted = fmaf(z, float(kLog2e), kLiftedRounder), k = shifted - kLiftedRounder;
    const float r = fmaf(k, kLn2Low, fmaf(k, kLn2High, -z));
    scaled_power = __uint_as_float(__float_as_uint(shifted) << 23);
    p = fmaf(r, 0x1.6a5056p-10f, 0x1.123974p-7f);
    p = fmaf(p, r, 0x1.5558acp-5f);
    p = fmaf(p, r, 0x1.555492p-3f);
    p = fmaf(p, r, 0x1.fffffcp-2f);
    p = fmaf(p, r, 1.0f);
    p = fmaf(p, r, 1.0f);
    denominator = fmaf(scaled_power, kUnlift, p);
    const float seed = __uint_as_float(kReciprocalSeed - __float_as_uint(denominator));
    const float error = fmaf(-denominator, seed, 1.0f);
    reciprocal = fmaf(seed, fmaf(error, error, error), seed);
  }

  // x * sigmoid(z).
  __device__ __forceinline__ float times(float x) const {
    const float numerator = x * scaled_power, estimate = numerator * reciprocal;
    const float quotient = fmaf(-fmaf(denominator, estimate, -numerator), reciprocal, estimate);
    return z > kSaturation ? x : quotient * kUnlift;
  }

  // The derivative of z * sigmoid(z).
  __device__ __forceinline__ float slope() const {
    const float refined = fmaf(reciprocal, fmaf(-denominator, reciprocal, 1.0f), reciprocal);
    return z > kSaturation ? 1.0f : scaled_power * refined * fmaf(z, p * refined, 1.0f) * kUnlift;
  }
};

// The result is the product of two factors, one from the gate and one from up. `slope` is a
// factor's derivative, and a `clamped` one passes no gradient.
struct Factor {
  float value, slope;
  bool clamped;
};

// `Variant` enables alpha, up_offset and limit. `Eager` rounds intermediates to T, as separate
// PyTorch operations do.
template <typename T, bool Variant, bool Eager>
struct Formula {
  float alpha, up_offset, up_limit, gate_limit, silu_limit;

  __device__ __forceinline__ explicit Formula(const Options& options)
      : alpha(options.alpha),
        up_offset(options.up_offset == 0.0f ? -0.0f : options.up_offset),  // x + -0 is always x
        up_limit(rounded(options.limit)),
        gate_limit(options.limit_after_silu ? INFINITY : up_limit),
        silu_limit(options.limit_after_silu ? up_limit : INFINITY) {}

  // Converts a pair, since the instruction that converts a single value is slower.
  static __device__ __forceinline__ float rounded(float x) {
    if constexpr (!Eager) {
      return x;
    } else if constexpr (std::is_same_v<T, __half>) {
      return __low2float(__floats2half2_rn(x, 0.0f));
    } else {
      const __nv_bfloat162 pair = __floats2bfloat162_rn(0.0f, x);
      return reinterpret_cast<const float&>(pair);
    }
  }

  __device__ __forceinline__ Factor gate_factor(float gate) const {
    if constexpr (!Variant) {
      const Sigmoid sigmoid(max_nan(gate, kLowestArgument));
      return {rounded(sigmoid.times(sigmoid.z)), sigmoid.slope(), false};
    } else {
      const float x = max_nan(min_nan(gate, gate_limit), kLowestGate);
      const Sigmoid sigmoid(max_nan(rounded(x * alpha), kLowestArgument));
      // Models with an alpha compute x * sigmoid(alpha * x) in two operations, each rounded.
      const bool rounds_sigmoid = Eager && alpha != 1.0f;
      float value = rounded(sigmoid.times(rounds_sigmoid ? 1.0f : x));
      if (rounds_sigmoid) value = rounded(x * value);
      return {min_nan(value, silu_limit), sigmoid.slope(), gate > gate_limit || value > silu_limit};
    }
  }

  __device__ __forceinline__ Factor up_factor(float up) const {
    if constexpr (!Variant) return {up, 1.0f, false};
    const float value = min_nan(max_nan(up, -up_limit), up_limit) + up_offset;
    return {rounded(value), 1.0f, fabsf(up) > up_limit};
  }

  static __device__ __forceinline__ float gate_gradient(Factor gate, Factor up, float grad_output) {
    // If grad_output * up overflows, multiplying by the slope first can still give a finite result.
    const float product = rounded(grad_output * up.value);
    const float gradient =
        fabsf(product) == INFINITY ? grad_output * gate.slope * up.value : product * gate.slope;
    return gate.clamped ? 0.0f : gradient;
  }

  static __device__ __forceinline__ float up_gradient(Factor gate, Factor up, float grad_output) {
    return up.clamped ? 0.0f : grad_output * gate.value;
  }
};

}  // namespace samebits::swiglu
