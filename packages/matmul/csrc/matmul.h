// What crosses from cuda.py to the launchers. docs/matmul-kernels.md describes the kernels.
#pragma once

#include "samebits/types.h"

namespace samebits::matmul {

// `[groups, m or n, k]`, with strides in elements.
struct Operand {
  void* data;
  int64_t group_stride, mn_stride, k_stride;
};

// `groups + 1` values in int32 or int64, or null for one group of all the rows.
struct Offsets {
  const void* data;
  Dtype dtype;
  int groups;
};

// `out = a @ b.T + bias`. Offsets cut m, and each group has its own b and bias; or they cut k, and
// each group has its own out.
struct Product {
  Operand a, b;
  Dtype dtype;
  int m, n, k;
  Offsets offsets;
  bool offsets_cut_k;
  const void* bias;  // contiguous, in `dtype` or float32. May be null
  Dtype bias_dtype;
  void* out;  // contiguous and aligned, in `dtype` or float32
  Dtype out_dtype;
};

// How a product is divided. It changes no bit.
struct Plan {
  int block_m, block_n;  // a CTA's tile
  int cluster_size;      // 1, or 2 for tiles above each other that share b
  int clusters;          // the grid, which is persistent
  int group_m;           // rows of clusters that run together, so that they stay in L2
};

// For 16-bit operands that TMA can read: one stride is 1, and the rest are whole vectors.
void multiply(const Product& product, const Plan& plan, Stream stream);

// For any strides, and for float32. It has no clusters, and square tiles of 64, or 16 in float32.
void multiply_strided(const Product& product, const Plan& plan, Stream stream);

// Sums each group's rows into the float32 `out[groups, columns]`. The operand's k counts rows.
void sum_rows(const Operand& x, Dtype dtype, int rows, int columns, const Offsets& offsets,
              float* out, Stream stream);

}  // namespace samebits::matmul
