// wgmma: a warpgroup's asynchronous 64 x N x 16 product, with float32 accumulators in registers.
//
//   warpgroup_arrive(acc); wgmma(acc, ...); ...; warpgroup_commit_batch(); warpgroup_wait<0>(acc);
#pragma once

#include "samebits/sm90/wgmma_shapes.cuh"

namespace samebits::sm90 {

constexpr int kWgmmaM = 64, kWgmmaK = 16;

// A thread's share of 64 x N sums. In lane 4g + q of the warpgroup's warp w, acc[4j + 2h + e] is at
// row 16w + 8h + g and column 8j + 2q + e.
template <int N>
using Accumulator = float[N / 2];

// Which dimension of an operand is contiguous in memory: k, or the output's (m for A, n for B).
enum class Major { K, MN };

enum class Swizzle : uint32_t { kNone, k128B, k64B, k32B };

// A matrix descriptor, with the fields that the PTX manual names. `start` is the shared address
// divided by 16.
__device__ __forceinline__ uint64_t make_smem_desc(uint32_t start, uint32_t leading_bytes,
                                                   uint32_t stride_bytes, Swizzle swizzle) {
  const uint32_t high = static_cast<uint32_t>(swizzle) << 30 | stride_bytes / 16;
  return uint64_t{high} << 32 | (start + (leading_bytes / 16 << 16));
}

// Describes the `k_step`-th 16 values of k in a tile as TMA writes it: aligned to 1024 bytes, in
// rows of 64 elements with the 128-byte swizzle. An MN-major tile wider than 64 is a series of such
// tiles, `leading_bytes` apart.
//
// In a cluster, an address's high bits name the CTA and must be cleared. A kernel that never runs
// in one may save that instruction.
template <Major kMajor, bool kInCluster = true>
__device__ __forceinline__ uint64_t make_tile_desc(const void* tile, int k_step,
                                                   uint32_t leading_bytes = 1024) {
  constexpr int kRowBytes = 128, kStepBytes = kWgmmaK * (kMajor == Major::K ? 2 : kRowBytes);
  const uint32_t address = smem_address(tile) & (kInCluster ? 0x3ffffu : ~0u);
  return make_smem_desc(address / 16 + k_step * (kStepBytes / 16), leading_bytes, 8 * kRowBytes,
                        Swizzle::k128B);
}

// Starts `acc += a b`, or `acc = a b`, from two descriptors. `accumulate` should be a constant once
// loops are unrolled.
template <typename T, Major kMajorA, Major kMajorB, int kRegisters>
__device__ __forceinline__ void wgmma(float (&acc)[kRegisters], uint64_t a, uint64_t b,
                                      bool accumulate = true) {
  if (accumulate) {
    wgmma_ss<T, 1, kMajorA == Major::MN, kMajorB == Major::MN>(acc, a, b);
  } else {
    wgmma_ss<T, 0, kMajorA == Major::MN, kMajorB == Major::MN>(acc, a, b);
  }
}

// The same with A in registers: each warp has 16 of its rows.
template <typename T, Major kMajorB, int kRegisters>
__device__ __forceinline__ void wgmma(float (&acc)[kRegisters], const Fragment& a, uint64_t b,
                                      bool accumulate = true) {
  if (accumulate) {
    wgmma_rs<T, 1, kMajorB == Major::MN>(acc, a, b);
  } else {
    wgmma_rs<T, 0, kMajorB == Major::MN>(acc, a, b);
  }
}

// Keeps the compiler from moving reads or writes of these registers past this point. It emits no
// instruction. A kernel overloads it, in its own namespace, for its own structs of registers.
__device__ __forceinline__ void warpgroup_fence_operand(float& x) {
  asm volatile("" : "+f"(x)::"memory");
}

__device__ __forceinline__ void warpgroup_fence_operand(Fragment& f) {
  asm volatile("" : "+r"(f.x[0]), "+r"(f.x[1]), "+r"(f.x[2]), "+r"(f.x[3])::"memory");
}

template <typename Element, int kCount>
__device__ __forceinline__ void warpgroup_fence_operand(Element (&elements)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) warpgroup_fence_operand(elements[i]);
}

// Comes before a batch of wgmmas, with those of their registers that other instructions wrote.
template <typename... Registers>
__device__ __forceinline__ void warpgroup_arrive(Registers&... registers) {
  (warpgroup_fence_operand(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void warpgroup_commit_batch() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all batches but the latest kPending. The accumulators given may be read afterwards.
template <int kPending, typename... Registers>
__device__ __forceinline__ void warpgroup_wait(Registers&... registers) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (warpgroup_fence_operand(registers), ...);
}

}  // namespace samebits::sm90
