// The reference's a @ b.T + bias on a CPU: each product and sum rounded, k ascending.
#pragma once

#include <cstdint>

namespace samebits::matmul::cpu {

enum class Dtype { Float32, BFloat16, Float16 };  // as core's DTYPE_CODES

struct Matrix {
  const void* data;
  int64_t row_stride, column_stride;  // in elements
};

struct Product {
  Matrix a, b;  // [m, k] and [n, k]
  Dtype dtype;
  const float* bias;  // [n], or null
  void* out;          // [m, n], contiguous
  bool float32_out;   // else it has the operands' dtype
  int64_t m, n, k;    // k may be 0
  int threads;
};

// multiply.cpp is compiled once for each vector width. All give the same bits.
template <int kLanes>
void multiply(const Product& product);

}  // namespace samebits::matmul::cpu
