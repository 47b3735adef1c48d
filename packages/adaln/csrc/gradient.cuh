// What the backward kernels share.
//
// A table's gradient is a sum over tokens, which the contract orders in two levels. The tokens are
// cut into tiles. A fold (a sequential sum) adds the tokens of one tile that use one bank, giving a
// row of partial sums. A second fold adds those over the tiles.
#pragma once

#include "tokens.cuh"

namespace samebits::adaln {

__host__ __device__ inline int64_t fold_count(const Tiling& tiling) {
  return int64_t{tiling.groups} * tiling.tiles * tiling.banks;
}

// A first-level fold: it adds those of tokens [first, first + count) that use `bank`.
struct Fold {
  int first, count, bank;

  __device__ Fold(const Tiling& tiling, unsigned fold) : bank(fold % tiling.banks) {
    const unsigned tile = fold / tiling.banks;
    const int position = tile % tiling.tiles * tiling.tile;
    first = tile / tiling.tiles * tiling.length + position;
    count = min(tiling.tile, tiling.length - position);
  }
};

__device__ __forceinline__ Row partial_row(const Partials& partials, int table, int64_t fold,
                                           int width) {
  return {reinterpret_cast<char*>(partials.of[table] + fold * width), Dtype::kFloat32};
}

// The row's means of g and of g * n, where g is the gradient of the normalized value n.
struct RowMeans {
  float mean_g, mean_gn;

  __device__ RowMeans(const Backward& call, float sum_g, float sum_gn)
      : mean_g(call.centred ? (sum_g + 0.0f) * call.inverse_width : 0.0f),
        mean_gn((sum_gn + 0.0f) * call.inverse_width) {}

  // Replaces g with the gradient of the norm's input. Adding +0 turns -0 into +0.
  __device__ __forceinline__ void norm_backward(Float8& g, const Float8& n, float rstd) const {
    each_column([&](int i) { g[i] = ((g[i] - mean_g) - n[i] * mean_gn) * rstd + 0.0f; });
  }
};

}  // namespace samebits::adaln
