// Adds the bias to a wgmma's accumulator, rounds it and stores it. A whole warp calls each
// function, for its 16 rows from `row`.
#pragma once

#include "samebits/sm90/gemm.cuh"
#include "scheduler.cuh"

namespace samebits::matmul {

__device__ __forceinline__ bool has_bias(const Product& product, const Work& work) {
  return product.bias != nullptr && work.group >= 0;
}

// A tile's bias, spread over the lanes. It is loaded before the mainloop, which hides the wait.
template <typename T, int kBlockN>
struct Bias {
  static constexpr int kWords = ceil_div(kBlockN, kWarp);
  uint32_t words[kWords] = {};

  __device__ __forceinline__ Bias(const Product& product, const Work& work) {
    if (!has_bias(product, work)) return;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int column = min(work.column + i * kWarp + int(threadIdx.x % kWarp), product.n - 1);
      const int64_t at = int64_t{work.group} * product.n + column;
      words[i] = product.bias_dtype == Dtype::kFloat32
                     ? static_cast<const uint32_t*>(product.bias)[at]
                     : static_cast<const uint16_t*>(product.bias)[at];
    }
  }

  __device__ __forceinline__ void add_to(sm90::Accumulator<kBlockN>& acc, const Product& product,
                                         const Work& work) const {
    if (!has_bias(product, work)) return;
#pragma unroll
    for (int j = 0; j < kBlockN / 8; ++j) {
      float values[2];
      unpack<T>(words[j / 4], values);
      if (product.bias_dtype == Dtype::kFloat32) values[0] = __uint_as_float(words[j / 4]);
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const float bias = __shfl_sync(kAllLanes, values[0], j % 4 * 8 + threadIdx.x % 4 * 2 + e);
        acc[4 * j + e] += bias, acc[4 * j + 2 + e] += bias;
      }
    }
  }
};

// Stores the tile's columns from kFirst on straight from registers, two at a time if kPairs.
template <typename Out, bool kPairs, int kFirst, int kRegisters>
__device__ __forceinline__ void store_registers(const float (&acc)[kRegisters],
                                                const Product& product, const Work& work, int row) {
  const int lane = threadIdx.x % kWarp, column = work.column + lane % 4 * 2;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int own_row = row + 8 * h + lane / 4;
    const int columns = own_row < work.rows.stop ? product.n - column : 0;
    Out* out = static_cast<Out*>(product.out) + column +
               (int64_t{out_batch(product, work)} * product.m + own_row) * product.n;
#pragma unroll
    for (int j = kFirst / 8; j < kRegisters / 4; ++j) {
      const float pair[] = {acc[4 * j + 2 * h], acc[4 * j + 2 * h + 1]};
      if constexpr (!kPairs) {
        if (8 * j < columns) out[8 * j] = Out(pair[0]);
        if (8 * j + 1 < columns) out[8 * j + 1] = Out(pair[1]);
      } else if constexpr (std::is_same_v<Out, float>) {
        if (8 * j < columns) *reinterpret_cast<float2*>(out + 8 * j) = {pair[0], pair[1]};
      } else {
        if (8 * j < columns) *reinterpret_cast<uint32_t*>(out + 8 * j) = pack<Out>(pair);
      }
    }
  }
}

// Serves any dtype, width and ragged edge.
template <typename T, int kRegisters>
__device__ __forceinline__ void store_directly(const float (&acc)[kRegisters],
                                               const Product& product, const Work& work, int row) {
  const bool pairs = product.n % 2 == 0;
  if (product.out_dtype == Dtype::kFloat32) {
    pairs ? store_registers<float, true, 0>(acc, product, work, row)
          : store_registers<float, false, 0>(acc, product, work, row);
  } else {
    pairs ? store_registers<T, true, 0>(acc, product, work, row)
          : store_registers<T, false, 0>(acc, product, work, row);
  }
}

// Stores 16 whole rows of a 16-bit result through shared memory, so that the warp can start its
// next tile while TMA writes.
template <int kBuffers>
struct TmaEpilogue {
  static constexpr int kRowBytes = sm90::kBoxColumns * 2;

  struct alignas(1024) Storage {
    char boxes[kBuffers][sm90::kWarpRows * kRowBytes];
  };

  template <typename T, int kRegisters>
  static __device__ __forceinline__ void store(const float (&acc)[kRegisters],
                                               const Product& product, const Work& work, int row,
                                               const sm90::TmaDescriptor& out, Storage& storage) {
    constexpr int kBoxes = 2 * kRegisters / sm90::kBoxColumns;
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      char* buffer = storage.boxes[box % kBuffers];
      if (box == 0) sm90::tma_store_wait<0>();
      if (box >= kBuffers) sm90::tma_store_wait<kBuffers - 1>();
      __syncwarp();
#pragma unroll
      for (int step = 0; step < 4; ++step) {  // of 16 columns
        sm90::Fragment fragment;
#pragma unroll
        for (int i = 0; i < 4; ++i) fragment.x[i] = pack<T>(&acc[32 * box + 8 * step + 2 * i]);
        const int swizzled = (2 * step + lane / 16) ^ (lane % 8);
        sm90::stmatrix<false>(buffer + lane % 16 * kRowBytes + swizzled * 16, fragment);
      }
      sm90::fence_proxy_async();
      __syncwarp();
      if (sm90::elect_one()) {
        const int column = work.column + box * sm90::kBoxColumns;
        sm90::tma_store(buffer, out, {column, row, out_batch(product, work)});
      }
    }
    store_registers<T, true, kBoxes * sm90::kBoxColumns>(acc, product, work, row);
  }
};

}  // namespace samebits::matmul
