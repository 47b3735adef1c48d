// Tiles in shared memory, and matrix products over them.
#pragma once

#include "fragments.cuh"
#include "samebits/sm90/cp_async.cuh"

namespace samebits::linattn {

constexpr int kTileWidth = 64;
constexpr int kHeadTiles = kMaxHeadDim / kTileWidth;  // side by side, they hold a head
constexpr int kVector = kPerVector<__half>;

// Lanes 0 to 15 point to the rows of a 16 x 16 block, and lanes 16 to 31 to their right halves.
__device__ __forceinline__ Fragment load_fragment_transposed(const void* row) {
  const Fragment f = ldmatrix<true>(row);
  return {f.x[0], f.x[2], f.x[1], f.x[3]};
}

// 64 x 64 values of 16 bits, with the 128-byte swizzle that wgmma reads.
struct alignas(1024) SmemTile {
  uint4 vectors[kChunk * 8];

  __device__ __forceinline__ uint4& at(uint32_t row, uint32_t vector) {
    return vectors[row * 8 + (vector ^ (row % 8))];
  }

  __device__ __forceinline__ void* lane_row(int row_block, int column_block) {
    const uint32_t id = thread_index(), first = id % 16 * 128 + (id / 16 % 2 ^ id % 8) * 16;
    return reinterpret_cast<char*>(vectors) + (first ^ column_block * 32) + row_block * 16 * 128;
  }

  // The 16 x 16 block at row `16 row_block` and column `16 column_block`.
  __device__ __forceinline__ Fragment load(int row_block, int column_block) {
    return ldmatrix<false>(lane_row(row_block, column_block));
  }

  __device__ __forceinline__ void store(int row_block, int column_block, const Fragment& f) {
    stmatrix<false>(lane_row(row_block, column_block), f);
  }

  __device__ __forceinline__ Fragment load_transposed(int row_block, int column_block) {
    return load_fragment_transposed(lane_row(row_block, column_block));
  }

  __device__ __forceinline__ void store_transposed(int row_block, int column_block,
                                                   const Fragment& f) {
    stmatrix<true>(lane_row(row_block, column_block), {f.x[0], f.x[2], f.x[1], f.x[3]});
  }

  __device__ __forceinline__ OperandTile load_transposed() {
    OperandTile operand;
#pragma unroll
    for (int b = 0; b < 4; ++b) operand.frag[b] = load_transposed(b, warp());
    return operand;
  }

  __device__ __forceinline__ void store_transposed(const OperandTile& operand) {
#pragma unroll
    for (int b = 0; b < 4; ++b) store_transposed(b, warp(), operand.frag[b]);
  }

  // For the `step`-th 16 values of k, which are columns if K-major and rows if MN-major.
  template <Major kMajor>
  __device__ __forceinline__ uint64_t descriptor(int step) const {
    return make_tile_desc<kMajor, /*kInCluster=*/false>(this, step);
  }
};

// When a warpgroup copies a tile, each thread takes one 16-byte vector in each of four rows.
constexpr int kRowsPerThread = 4;
__device__ __forceinline__ int thread_row(int i) {
  return thread_index() % kWarpgroupThreads / 8 + 16 * i;
}
__device__ __forceinline__ int thread_column() { return thread_index() % 8 * kVector; }
__device__ __forceinline__ uint4& thread_vector(SmemTile& tile, int i) {
  return (&tile.at(thread_row(0), thread_index() % 8))[i * 16 * 8];
}

// sum += a b^T, in one warp, by mma.sync.
template <typename T>
__device__ __forceinline__ void warp_gemm(AccFragment& sum, const Fragment& a, const Fragment& b) {
  mma_m16n8k16<T>(sum.x, a, b.x[0], b.x[2]);
  mma_m16n8k16<T>(sum.x + 4, a, b.x[1], b.x[3]);
}

constexpr bool kZeroInit = false, kAccumulate = true;

// Issues the wgmmas of a 64 x 64 x 64 product, `sum += a b^T` or `sum = a b^T`. An MN-major operand
// is read as the transpose of its tile.
template <typename T, Major kB>
__device__ __forceinline__ void warpgroup_gemm(AccTile& sum, const OperandTile& a,
                                               const SmemTile& b, bool accumulate) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    wgmma<T, kB>(sum.registers(), a.frag[step], b.descriptor<kB>(step), accumulate || step > 0);
  }
}

template <typename T, Major kA, Major kB, typename A, typename B>
__device__ __forceinline__ void warpgroup_gemm(AccTile& sum, const A& a, const B& b,
                                               bool accumulate) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    wgmma<T, kA, kB>(sum.registers(), a.template descriptor<kA>(step),
                     b.template descriptor<kB>(step), accumulate || step > 0);
  }
}

}  // namespace samebits::linattn
