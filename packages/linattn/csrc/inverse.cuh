// Inverts a chunk's I - a_kk. Each warp has 16 rows of it, and of a_qk.
//
//   a_qk[t, j] = q_t . k_write_j  for j <= t        a_kk[t, j] = -k_erase_t . k_write_j  for j < t
//
// Both are decayed from j to t. The inverse comes by forward substitution, in which every value is
// an entry of the result, so nothing grows on repeated keys.
#pragma once

#include "overflow.cuh"
#include "stage.cuh"

namespace samebits::linattn {

// Stores fragment b of a warp's rows, for b <= warp_id.
__device__ __forceinline__ void store_a_kk(CommonProducerStorage& scratch, int warp_id, int b,
                                           const AccFragment& a_kk) {
  if (b != warp_id) return scratch.a_kk.store(warp_id, b, downcast<__half>(a_kk));
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    float* pair = &scratch.diagonal[b][frag_row(i)][frag_column(i)];
    *reinterpret_cast<float2*>(pair) = {a_kk.x[i], a_kk.x[i + 1]};
  }
}

// Each lane solves for one column. It continues from each entry as rounded to T, so that later
// entries make up for the error. On repeated keys the errors would otherwise all have one sign, and
// add up in the state.
template <typename T>
__device__ __forceinline__ Fragment invert_diagonal_block(float (&block)[16][20]) {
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
    column[row] = unpack_pair<T>(pack_pair<T>(0, column[row])).y;
  }
  // The columns go back as rows, rounded, and ldmatrix transposes them.
  uint4* own = reinterpret_cast<uint4*>(block) + lane();
  __syncwarp();
  if (lane() < 16) {
#pragma unroll
    for (int h = 0; h < 2; ++h)
      own[16 * h] = as_vector(downcast<T>(make_acc([&](int i) { return column[8 * h + i]; })));
  }
  __syncwarp();
  return load_fragment_transposed(own);
}

// The diagonal blocks first, then each block row from right to left:
//
//   X[i, j] = (sum of X[i, m] a_kk[m, j] for m > j) X[j, j]
template <typename T>
__device__ __forceinline__ void invert(SmemTile& inverse, CommonProducerStorage& scratch) {
  const int i = warp_uniform(warp());
  const Fragment diagonal = invert_diagonal_block<T>(scratch.diagonal[i]);
  Fragment solved[4] = {downcast<__half>(upcast<T>(diagonal))};  // by distance from the diagonal
  scratch.a_kk.store(i, i, solved[0]);
  inverse.store(i, i, diagonal);
  warpgroup_sync();
#pragma unroll
  for (int distance = 1; distance < 4; ++distance) {
    const int j = i - distance;
    if (j < 0) break;
    AccFragment sum{}, entry{};
    // The zeros of X[i, i] must not meet a later row's overflow, which spoils only its own row.
    const Fragment own_rows = scratch.a_kk.load(i, j);
    warp_gemm<__half>(sum, solved[0], saturate(scratch.a_kk.load_transposed(i, j)));
#pragma unroll
    for (int nearer = 1; nearer < distance; ++nearer) {
      warp_gemm<__half>(sum, solved[nearer], scratch.a_kk.load_transposed(i - nearer, j));
    }
    const Fragment left = nan_unless_finite(downcast<__half>(sum), own_rows);
    warp_gemm<__half>(entry, left, scratch.a_kk.load_transposed(j, j));
    solved[distance] = downcast<__half>(entry);
    inverse.store(i, j, downcast<T>(entry));
  }
}

}  // namespace samebits::linattn
