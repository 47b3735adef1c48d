// From a chunk's pairs of rows to its `scores` and `inverse`. Each warp has 16 rows of both.
//
// reads[t, j] = q_t . k_j and erases[t, j] = e_t . k_j, both decayed from j to t, and times beta_j.
// The eraser e comes negated, and the inverse is that of I - erases. It comes by substitution, in
// which every value is an entry of the result, so nothing grows on repeated keys.
#pragma once

#include "stage.cuh"

namespace samebits::linattn {

// These keep block b of warp `own`'s rows, for b <= own. Blocks above the diagonal stay zero.
template <typename T>
__device__ __forceinline__ void keep_reads(CommonStage& stage, int own, int b, Block reads) {
  if (b == own) reads = lower_triangle(reads, 0);
  stage.scores.store(own, b, rounded<T>(reads));
}

__device__ __forceinline__ void keep_erases(CommonWorkspace& work, int own, int b,
                                            const Block& erases) {
  if (b != own) return work.lower.store(own, b, rounded<__half>(erases));
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    float* pair = &work.diagonal[b][block_row(i)][block_column(i)];
    *reinterpret_cast<float2*>(pair) = {erases.x[i], erases.x[i + 1]};
  }
}

// A lane solves for one column, and reads only what is below the diagonal. It goes on from each
// entry as rounded, so that later ones make up for the error: on repeated keys all errors would
// otherwise have one sign, and add up in the state.
template <typename T>
__device__ __forceinline__ Block invert_diagonal_block(float (&block)[16][20]) {
  __syncwarp();
  float column[16];
#pragma unroll
  for (int row = 0; row < 16; ++row) {
    column[row] = row == lane() % 16 ? 1.0f : 0.0f;
#pragma unroll
    for (int j = 0; j < row; j += 4) {
      const float4 four = *reinterpret_cast<const float4*>(&block[row][j]);
      const float entries[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (j + i < row) column[row] = fmaf(entries[i], column[j + i], column[row]);
      }
    }
    column[row] = unpack<T>(pack<T>(0, column[row])).y;
  }
  __syncwarp();
  if (lane() < 16) {
#pragma unroll
    for (int row = 0; row < 16; ++row) block[row][lane()] = column[row];
  }
  __syncwarp();
  return block_of([&](int i) { return block[block_row(i)][block_column(i)]; });
}

// Leftwards from the diagonal: X[i, j] = (sum of X[i, m] erases[m, j] for m > j) X[j, j].
template <typename T>
__device__ __forceinline__ void invert(CommonStage& stage, CommonWorkspace& work) {
  const int i = uniform(warp());
  const Block diagonal = invert_diagonal_block<T>(work.diagonal[i]);
  Fragment solved[4] = {rounded<__half>(diagonal)};  // by distance from the diagonal
  work.lower.store(i, i, solved[0]);
  stage.inverse.store(i, i, rounded<T>(diagonal));
  sync_warpgroup();
#pragma unroll
  for (int distance = 1; distance < 4; ++distance) {
    const int j = i - distance;
    if (j < 0) break;
    Block sum{}, entry{};
#pragma unroll
    for (int nearer = 0; nearer < distance; ++nearer) {
      add_product<__half>(sum, solved[nearer], work.lower.load_transposed(i - nearer, j));
    }
    add_product<__half>(entry, rounded<__half>(sum), work.lower.load_transposed(j, j));
    solved[distance] = rounded<__half>(entry);
    stage.inverse.store(i, j, rounded<T>(entry));
  }
}

}  // namespace samebits::linattn
