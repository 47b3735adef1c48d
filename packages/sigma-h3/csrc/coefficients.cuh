// A sample's scalar coefficients for one step, as in reference/coefficients.py. An invalid step
// index or timestep makes them NaN.
#pragma once

#include "samebits/memory.cuh"
#include "samebits/numerics.cuh"
#include "sigma_h3.h"

namespace samebits::sigma_h3 {

constexpr float kNearlyOne = 1.0f - 0x1p-16f;
constexpr float kMinTimestep = -0x1p-8f;

// A step goes from `sigma` to `next`.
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

// An update moves the sample by `dt * velocity`, and mixes two terms with weights `a` and `b`.
struct Weights {
  float dt, a, b;
};

__device__ __forceinline__ Weights step_weights(Form form, const Rule& rule, int64_t sample) {
  const Dtype dtype = rule.sample_dtype;
  if (form == Form::kScaleNoise) {
    const Timesteps& timesteps = rule.timesteps;
    if (timesteps.values == nullptr) return {0.0f, timesteps.sample_weight, timesteps.noise_weight};
    const float given = timesteps.values[timesteps.per_sample ? sample : 0];
    const float t = given >= kMinTimestep && given <= 1.0f ? rounded(dtype, given) : CUDART_NAN_F;
    return {0.0f, t, rounded(dtype, 1.0f - t)};
  }
  const Interval interval(rule.steps, sample);
  if (form == Form::kVelocity)
    return {interval.sigma - interval.next, interval.sigma * 0.0f + 1.0f, 0.0f};
  if (form == Form::kStochastic) return {interval.sigma, 1.0f - interval.next, interval.next};
  const float ratio = interval.next / interval.sigma;
  return {rounded(dtype, 1.0f - rounded(dtype, 1.0f - interval.sigma)), ratio, 1.0f - ratio};
}

// The next sample is normal, with mean `sample_coeff * sample + velocity_coeff * velocity`.
template <bool Cps>
struct Gaussian {
  float sample_coeff, velocity_coeff, std;

  __device__ __forceinline__ Gaussian(const Sde& sde, int64_t sample) {
    const Interval interval(sde.steps, sample);
    const float h = interval.sigma - interval.next, one_minus_sigma = 1.0f - interval.sigma;
    float variance;
    if constexpr (Cps) {
      const float removed = interval.next * sde.level;
      variance = interval.next * removed * (2.0f - sde.level);
      sample_coeff = 1.0f - removed;
      velocity_coeff = h + removed * one_minus_sigma;
    } else {
      const float flow_denominator = interval.is_first && interval.sigma >= kNearlyOne
                                         ? 1.0f - interval.next
                                         : one_minus_sigma;
      const float denominator = sde.kind == Kind::kFlowGrpo ? flow_denominator : interval.sigma;
      const float k = sde.level * sde.level / denominator;
      variance = k * interval.sigma * h;
      sample_coeff = 1.0f - 0.5f * k * h;
      velocity_coeff = h * (1.0f + 0.5f * k * one_minus_sigma);
    }
    std = sqrtf(variance);
    const bool finite = fabsf(sample_coeff) + fabsf(velocity_coeff) + variance < CUDART_INF_F;
    if (!(h > 0.0f && interval.next >= 0.0f && variance > 0.0f && finite)) {
      sample_coeff = velocity_coeff = std = CUDART_NAN_F;
    }
  }
};

}  // namespace samebits::sigma_h3
