// The arithmetic of backward, for one vector of one token.
#pragma once

#include "tokens.cuh"

namespace samebits::adaln {

__host__ __device__ inline int64_t fold_count(const Tiling& tiling) {
  return int64_t{tiling.groups} * tiling.tiles * tiling.banks;
}

// The tokens [first, first + count) that one fold looks through for those of its bank.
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

// The row's means of g and of g * n, where g is the gradient of the normalised value n.
struct Means {
  float of_g, of_gn;

  __device__ Means(const Backward& call, float sum_g, float sum_gn)
      : of_g(call.centred ? (sum_g + 0.0f) * call.inverse_width : 0.0f),
        of_gn((sum_gn + 0.0f) * call.inverse_width) {}

  // Turns g into the gradient of the norm's input.
  __device__ __forceinline__ void through_norm(Float8& g, const Float8& n, float rstd) const {
    each_column([&](int i) { g[i] = ((g[i] - of_g) - n[i] * of_gn) * rstd + 0.0f; });
  }
};

}  // namespace samebits::adaln
