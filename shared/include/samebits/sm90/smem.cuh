// Shared memory: a kernel's dynamic storage, and the 32-bit addresses that PTX takes.
#pragma once

#include <cstdint>

namespace samebits::sm90 {

constexpr int kMaxSmemBytes = 227 * 1024;  // for one CTA

// The CTA's dynamic shared memory, aligned for the 128-byte swizzle.
template <typename Storage>
__device__ __forceinline__ Storage& shared_storage() {
  static_assert(sizeof(Storage) <= kMaxSmemBytes, "more shared memory than a CTA can have");
  extern __shared__ __align__(1024) char dynamic_smem[];
  return *reinterpret_cast<Storage*>(dynamic_smem);
}

__device__ __forceinline__ uint32_t smem_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Lets wgmma and TMA see what this thread wrote to shared memory. A barrier must follow.
__device__ __forceinline__ void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace samebits::sm90
