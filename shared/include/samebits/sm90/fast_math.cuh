// Single instructions for the arithmetic between products. The approximate ones are deterministic,
// but not portable: portable operators use numerics.cuh.
#pragma once

namespace samebits::sm90 {

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// One predicated instruction, where the compiler would multiply and then select.
__device__ __forceinline__ void multiply_if(bool condition, float& x, float factor) {
  asm("{.reg .pred p; setp.ne.b32 p, %2, 0; @p mul.rn.f32 %0, %0, %1;}"
      : "+f"(x)
      : "f"(factor), "r"(int{condition}));
}

}  // namespace samebits::sm90
