// The matrices that the scans save for `key_gradients`. They are kept as squares of 8 x 8, band
// after band: a warp writes each of its registers as one line, and wgmma reads them as they lie.
#pragma once

#include "tiles.cuh"

namespace samebits::linattn {

constexpr int kSquareBytes = 8 * 8 * 2;

// Writes the part that fits of the panel at `top` and `left`, in a matrix of `rows` x `width`.
__device__ __forceinline__ void save_squares(const Operand& operand, char* matrix, int rows,
                                             int width, int top, int left) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int row = top + 16 * warp() + 8 * h;
    uint32_t* own = reinterpret_cast<uint32_t*>(matrix + 2 * (row * width + 8 * left)) + lane();
    const int columns = row < rows ? width - left : 0;
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      if (8 * n < columns) own[32 * n] = operand.block[n / 2].x[n % 2 * 2 + h];
    }
  }
}

// One of them in shared memory, padded to kWidest x kWidth with zeros that no copy overwrites.
template <int kWidth>
struct alignas(kSquareBytes) Squares {
  static constexpr int kBands = kWidest / 8, kBandBytes = kWidth / 8 * kSquareBytes;

  char bands[kBands][kBandBytes];

  // 64 x 64 values, read as a Panel is.
  struct Part {
    const char* start;

    __device__ __forceinline__ Fragment load_transposed(int down, int across) const {
      const int own = lane(), band = 2 * down + own / 8 % 2, square = 2 * across + own / 16;
      return transposed_block(start + band * kBandBytes + square * kSquareBytes + own % 8 * 16);
    }

    template <bool kTransposed>
    __device__ __forceinline__ uint64_t descriptor(int step) const {
      constexpr uint32_t kAlongTerms = (kTransposed ? kBandBytes : kSquareBytes) / 16;
      constexpr uint32_t kAcrossTerms = (kTransposed ? kSquareBytes : kBandBytes) / 16;
      const uint32_t first = shared_address(start) / 16 + 2 * step * kAlongTerms;
      return uint64_t{kAcrossTerms} << 32 | (first + (kAlongTerms << 16));
    }
  };

  __device__ __forceinline__ Part panel(int down, int across = 0) const {
    return {&bands[8 * down][8 * across * kSquareBytes]};
  }

  __device__ __forceinline__ void clear(int threads) {
    for (int at = thread(); at < sizeof(bands) / sizeof(uint4); at += threads) {
      reinterpret_cast<uint4*>(bands)[at] = uint4{};
    }
  }

  // For one thread. Copies by lanes would scatter, and hold up the other warps' shuffles.
  __device__ __forceinline__ void start_copy(const char* matrix, int rows, int width,
                                             Barrier& arrived) {
    const int bytes = 2 * rows * width, piece = width == kWidth ? bytes : 2 * 8 * width;
    arrived.expect_bytes(bytes);
#pragma unroll 1
    for (int band = 0; band * piece < bytes; ++band) {
      arrived.copy_bulk(bands[band], matrix + band * piece, piece);
    }
  }
};

}  // namespace samebits::linattn
