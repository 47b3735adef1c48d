// The contract's arithmetic for one element. reference.py has the same steps.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>

#include "samebits/numerics.cuh"
#include "samebits/sigmoid.cuh"
#include "swiglu.h"

namespace samebits::swiglu {

// As in contract.py.
constexpr float kLowestGate = -2048.0f;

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
      const Sigmoid sigmoid(max_nan(gate, kLowestSigmoidArgument));
      return {rounded(sigmoid.times(sigmoid.z)), sigmoid.slope(), false};
    } else {
      const float x = max_nan(min_nan(gate, gate_limit), kLowestGate);
      const Sigmoid sigmoid(max_nan(rounded(x * alpha), kLowestSigmoidArgument));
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
