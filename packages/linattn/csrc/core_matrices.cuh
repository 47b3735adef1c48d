// The layout of the states and v_new that the scans save for dqkg.cu: wgmma's layout without a
// swizzle, made of 8 x 8 core matrices in strips of 8 rows. A warp stores each of its registers as
// one 128-byte line, and a bulk copy brings them back ready for wgmma.
#pragma once

#include "samebits/sm90/tma.cuh"
#include "tiles.cuh"

namespace samebits::linattn {

constexpr int kCoreMatrixBytes = 8 * 8 * 2;

// Stores a 64 x 64 tile into a matrix of `rows` x `width`, leaving out what lies outside.
__device__ __forceinline__ void store_core_matrices(const OperandTile& operand, char* matrix,
                                                    int rows, int width, int first_row,
                                                    int first_column) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int row = first_row + 16 * warp() + 8 * h;
    uint32_t* target =
        reinterpret_cast<uint32_t*>(matrix + 2 * (row * width + 8 * first_column)) + lane();
    const int columns = row < rows ? width - first_column : 0;
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      if (8 * n < columns) target[32 * n] = operand.frag[n / 2].x[n % 2 * 2 + h];
    }
  }
}

// Such a matrix in shared memory, padded to kMaxHeadDim x kWidth with zeros that no copy
// overwrites.
template <int kWidth>
struct alignas(kCoreMatrixBytes) CoreMatrixTile {
  static constexpr int kStrips = kMaxHeadDim / 8, kStripBytes = kWidth / 8 * kCoreMatrixBytes;

  char strips[kStrips][kStripBytes];

  // 64 x 64 values, with the interface of an SmemTile.
  struct Subtile {
    const char* start;

    __device__ __forceinline__ Fragment load_transposed(int row_block, int column_block) const {
      const int id = lane(), strip = 2 * row_block + id / 8 % 2, core = 2 * column_block + id / 16;
      return load_fragment_transposed(start + strip * kStripBytes + core * kCoreMatrixBytes +
                                      id % 8 * 16);
    }

    template <Major kMajor>
    __device__ __forceinline__ uint64_t descriptor(int step) const {
      constexpr uint32_t kLeadingBytes = kMajor == Major::MN ? kStripBytes : kCoreMatrixBytes;
      constexpr uint32_t kStrideBytes = kMajor == Major::MN ? kCoreMatrixBytes : kStripBytes;
      const uint32_t first = smem_address(start) / 16 + 2 * step * (kLeadingBytes / 16);
      return make_smem_desc(first, kLeadingBytes, kStrideBytes, Swizzle::kNone);
    }
  };

  __device__ __forceinline__ Subtile tile(int row_block, int column_block = 0) const {
    return {&strips[8 * row_block][8 * column_block * kCoreMatrixBytes]};
  }

  __device__ __forceinline__ void clear(int threads) {
    for (int at = thread_index(); at < sizeof(strips) / sizeof(uint4); at += threads) {
      reinterpret_cast<uint4*>(strips)[at] = uint4{};
    }
  }

  // One thread calls this. cp.async would scatter its writes, and stall the other warps' shuffles.
  __device__ __forceinline__ void issue_load(const char* matrix, int rows, int width,
                                             Mbarrier& barrier) {
    const int bytes = 2 * rows * width, piece = width == kWidth ? bytes : 2 * 8 * width;
    barrier.expect_tx(bytes);
#pragma unroll 1
    for (int strip = 0; strip * piece < bytes; ++strip) {
      tma_load_bulk(strips[strip], matrix + strip * piece, piece, barrier);
    }
  }
};

}  // namespace samebits::linattn
