// One warp's tensor-core instructions: mma.sync, and ldmatrix and stmatrix for its operands.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "samebits/sm90/smem.cuh"

namespace samebits::sm90 {

// A warp's 16 x 16 matrix of a 16-bit type, which is also the A operand of mma.sync and wgmma. In
// lane 4g + q, x[2j + h] holds row 8h + g, columns 8j + 2q and 8j + 2q + 1.
struct Fragment {
  uint32_t x[4];
};

#define SAMEBITS_LDMATRIX(suffix)                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(f.x[0]), "=r"(f.x[1]), "=r"(f.x[2]), "=r"(f.x[3])                  \
               : "r"(smem_address(row))                                                  \
               : "memory")

// Loads four 8 x 8 matrices. Lane 8i + r points to row r of matrix i.
template <bool kTransposed>
__device__ __forceinline__ Fragment ldmatrix(const void* row) {
  Fragment f;
  if constexpr (kTransposed) {
    SAMEBITS_LDMATRIX(".trans");
  } else {
    SAMEBITS_LDMATRIX("");
  }
  return f;
}

#define SAMEBITS_STMATRIX(suffix)                                            \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" suffix                        \
               ".shared.b16 [%4], {%0,%1,%2,%3};" ::"r"(f.x[0]),             \
               "r"(f.x[1]), "r"(f.x[2]), "r"(f.x[3]), "r"(smem_address(row)) \
               : "memory")

template <bool kTransposed>
__device__ __forceinline__ void stmatrix(void* row, const Fragment& f) {
  if constexpr (kTransposed) {
    SAMEBITS_STMATRIX(".trans");
  } else {
    SAMEBITS_STMATRIX("");
  }
}

#define SAMEBITS_MMA(type)                                                  \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])     \
               : "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]), "r"(b0), "r"(b1))

// acc[0..3] += a b, where b is 16 x 8.
template <typename T>
__device__ __forceinline__ void mma_m16n8k16(float* acc, const Fragment& a, uint32_t b0,
                                             uint32_t b1) {
  static_assert(std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>);
  if constexpr (std::is_same_v<T, __half>) {
    SAMEBITS_MMA("f16");
  } else {
    SAMEBITS_MMA("bf16");
  }
}

#undef SAMEBITS_MMA
#undef SAMEBITS_STMATRIX
#undef SAMEBITS_LDMATRIX

}  // namespace samebits::sm90
