// Conversions between float32 values and the 32-bit words that hold a stored type.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "samebits/types.h"

namespace samebits {

template <typename T>
constexpr Dtype kDtype = std::is_same_v<T, float>    ? Dtype::kFloat32
                         : std::is_same_v<T, __half> ? Dtype::kFloat16
                                                     : Dtype::kBFloat16;

template <typename T>
constexpr int kPerWord = 4 / sizeof(T);

// The elements of one word, as float32.
template <typename T>
__device__ __forceinline__ void unpack(uint32_t word, float* values) {
  if constexpr (std::is_same_v<T, float>) {
    values[0] = __uint_as_float(word);
  } else if constexpr (std::is_same_v<T, __half>) {
    const float2 pair = __half22float2(reinterpret_cast<const __half2&>(word));
    values[0] = pair.x, values[1] = pair.y;
  } else {
    values[0] = __uint_as_float(word << 16), values[1] = __uint_as_float(word & 0xffff0000u);
  }
}

// One word of T, rounded to nearest even.
template <typename T>
__device__ __forceinline__ uint32_t pack(const float* values) {
  if constexpr (std::is_same_v<T, float>) {
    return __float_as_uint(values[0]);
  } else if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(values[0], values[1]);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(values[0], values[1]);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <typename T, int N>
__device__ __forceinline__ void unpack_all(const uint32_t* words, float (&values)[N]) {
#pragma unroll
  for (int w = 0; w < N / kPerWord<T>; ++w) unpack<T>(words[w], &values[w * kPerWord<T>]);
}

template <typename T, int N>
__device__ __forceinline__ void pack_all(const float (&values)[N], uint32_t* words) {
#pragma unroll
  for (int w = 0; w < N / kPerWord<T>; ++w) words[w] = pack<T>(&values[w * kPerWord<T>]);
}

// The functions below take the dtype at run time, so one kernel serves any mix of dtypes. Where it
// is a constant, the compiler removes the branches. 16-bit types fill the first half of `words`.
template <int N>
__device__ __forceinline__ void unpack_all(Dtype dtype, const uint32_t* words, float (&values)[N]) {
  if (dtype == Dtype::kBFloat16) return unpack_all<__nv_bfloat16>(words, values);
  dtype == Dtype::kFloat16 ? unpack_all<__half>(words, values) : unpack_all<float>(words, values);
}

template <int N>
__device__ __forceinline__ void pack_all(Dtype dtype, const float (&values)[N], uint32_t* words) {
  if (dtype == Dtype::kBFloat16) return pack_all<__nv_bfloat16>(values, words);
  dtype == Dtype::kFloat16 ? pack_all<__half>(values, words) : pack_all<float>(values, words);
}

// Rounds to `dtype` and widens again, as storing and reloading would.
template <int N>
__device__ __forceinline__ void round_to(Dtype dtype, float (&values)[N]) {
  uint32_t words[N];
  if (dtype == Dtype::kBFloat16) {
    pack_all<__nv_bfloat16>(values, words), unpack_all<__nv_bfloat16>(words, values);
  } else if (dtype == Dtype::kFloat16) {
    pack_all<__half>(values, words), unpack_all<__half>(words, values);
  }
}

__device__ __forceinline__ float rounded(Dtype dtype, float value) {
  if (dtype == Dtype::kBFloat16) return __bfloat162float(__float2bfloat16_rn(value));
  return dtype == Dtype::kFloat16 ? __half2float(__float2half_rn(value)) : value;
}

}  // namespace samebits
