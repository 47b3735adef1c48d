// The portable sigmoid in CUDA. It has the bits of samebits/core/numerics/sigmoid.py.
#pragma once

#include "samebits/numerics.cuh"

namespace samebits {

// Clamp the argument to this first. From here down, every result and slope rounds to 0.
constexpr float kLowestSigmoidArgument = -120.0f;

// sigmoid(z) = 2^k / (2^k + p), where e^-z = p / 2^k. Newton steps replace the division, which
// would branch. 2^k is scaled by 2^64 so that no intermediate is subnormal; kUnlift undoes that at
// the end.
struct Sigmoid {
  static constexpr float kSaturation = 32.0f;
  static constexpr float kUnlift = 0x1p-64f, kLiftedRounder = kRounder + 127 + 64;
  static constexpr float kLn2High = 0x1.62e43p-1f, kLn2Low = -0x1.05c61p-29f;
  static constexpr uint32_t kReciprocalSeed = 0x7EF311C7;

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

}  // namespace samebits
