// The few numbers that a sample's step needs: the twin of reference/coefficients.py.
// All are NaN for a sample that has no such step.
#pragma once

#include "samebits/memory.cuh"
#include "samebits/numerics.cuh"
#include "sigma_h3.h"

namespace samebits::sigma_h3 {

constexpr float kNearlyOne = 1.0f - 0x1p-16f;
constexpr float kMinTimestep = -0x1p-8f;

struct Interval {
  float sigma, next;
  bool is_first;

  __device__ __forceinline__ Interval(const Steps& steps, int64_t sample) {
    int64_t index = steps.index;
    if (steps.indices != nullptr) {
      const int64_t at = steps.per_sample ? sample : 0;
      index = steps.is_int64 ? static_cast<const int64_t*>(steps.indices)[at]
                             : static_cast<const int*>(steps.indices)[at];
    }
    sigma = next = CUDART_NAN_F;
    if (index >= 0 && index < steps.count) {
      sigma = steps.sigmas[index], next = steps.sigmas[index + 1];
    }
    is_first = index == 0;
  }
};

// An update moves the sample by `reach * velocity`, and mixes two terms with weights `a` and `b`.
struct Weights {
  float reach, a, b;
};

__device__ __forceinline__ Weights weights_of(Form form, const Rule& rule, int64_t sample) {
  const Dtype dtype = rule.sample_dtype;
  if (form == Form::kScaleNoise) {
    const Timesteps& timesteps = rule.timesteps;
    if (timesteps.values == nullptr) return {0.0f, timesteps.of_sample, timesteps.of_noise};
    const float given = timesteps.values[timesteps.per_sample ? sample : 0];
    const float t = given >= kMinTimestep && given <= 1.0f ? rounded(dtype, given) : CUDART_NAN_F;
    return {0.0f, t, rounded(dtype, 1.0f - t)};
  }
  const Interval at(rule.steps, sample);
  if (form == Form::kVelocity) return {at.sigma - at.next, at.sigma * 0.0f + 1.0f, 0.0f};
  if (form == Form::kStochastic) return {at.sigma, 1.0f - at.next, at.next};
  const float ratio = at.next / at.sigma;
  return {rounded(dtype, 1.0f - rounded(dtype, 1.0f - at.sigma)), ratio, 1.0f - ratio};
}

// The next sample is normal, with mean `of_sample * sample + of_velocity * velocity`.
struct Gaussian {
  float of_sample, of_velocity, std;

  __device__ __forceinline__ Gaussian(const Sde& sde, int64_t sample) {
    const Interval at(sde.steps, sample);
    const float h = at.sigma - at.next, clean = 1.0f - at.sigma;
    const float of_flow = at.is_first && at.sigma >= kNearlyOne ? 1.0f - at.next : clean;
    const float denominator = sde.kind == Kind::kFlowGrpo ? of_flow : at.sigma;
    const float k = sde.noise_level * sde.noise_level / denominator;
    const float variance = k * at.sigma * h;
    of_sample = 1.0f - 0.5f * k * h;
    of_velocity = h * (1.0f + 0.5f * k * clean);
    std = sqrtf(variance);
    const bool finite = fabsf(of_sample) + fabsf(of_velocity) + variance < CUDART_INF_F;
    if (!(h > 0.0f && at.next >= 0.0f && variance > 0.0f && finite)) {
      of_sample = of_velocity = std = CUDART_NAN_F;
    }
  }
};

}  // namespace samebits::sigma_h3
