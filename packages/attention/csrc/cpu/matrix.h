// Small matrices in cache, and their product. Each sum is one lane's, in ascending order.
#pragma once

#include <cstdlib>
#include <new>

#include "samebits/cpu/numerics.h"

namespace samebits::attention::cpu {
namespace {  // each instruction set needs its own copy, which rules out the standard containers

using namespace samebits::cpu;

int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
int64_t round_up(int64_t a, int64_t b) { return (a + b - 1) / b * b; }

// Its rows are whole vectors.
template <class T>
class Matrix {
 public:
  const int64_t pitch;

  Matrix(int64_t rows, int64_t columns)
      : pitch(round_up(columns, LANES)),
        data_(static_cast<T*>(std::aligned_alloc(64, round_up(rows * pitch * sizeof(T), 64)))) {
    if (data_ == nullptr) throw std::bad_alloc();
  }
  Matrix(const Matrix&) = delete;
  ~Matrix() { std::free(data_); }

  T* operator[](int64_t row) const { return data_ + row * pitch; }
  Vector& at(int64_t row, int column) const {
    return *reinterpret_cast<Vector*>((*this)[row] + column);
  }
  void clear(int64_t rows) { std::memset(data_, 0, rows * pitch * sizeof(T)); }

 private:
  T* data_;
};

using Tile = Matrix<float>;

// The left operand of a product, which is read one value at a time.
struct Operand {
  const float* data;
  int64_t row_stride, column_stride;
};

Operand as_is(const Tile& a) { return {a[0], a.pitch, 1}; }
Operand transposed(const Tile& a) { return {a[0], 1, a.pitch}; }

template <int kRows, int kVectors>
void multiply_rows(Operand a, const Tile& b, int row, int rows, int depth, int column, Tile& out) {
  for (; row + kRows <= rows; row += kRows) {
    Vector sums[kRows][kVectors] = {};
    const float *left = a.data + row * a.row_stride, *right = b[0] + column;
    for (int k = 0; k < depth; ++k, left += a.column_stride, right += b.pitch) {
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < kVectors; ++j) {
          sums[i][j] += left[i * a.row_stride] * load<Vector>(right + j * LANES);
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) out.at(row + i, column + j * LANES) = sums[i][j];
    }
  }
  if constexpr (kRows > 1) multiply_rows<kRows / 2, kVectors>(a, b, row, rows, depth, column, out);
}

// out = a @ b, with each product and sum rounded. `columns` is rounded up to whole vectors.
void multiply(Operand a, const Tile& b, int rows, int depth, int columns, Tile& out) {
  constexpr int kVectors = LANES == 16 ? 4 : 2;  // the sums fill half of the registers
  int column = 0;
  for (; column + (kVectors - 1) * LANES < columns; column += kVectors * LANES) {
    multiply_rows<4, kVectors>(a, b, 0, rows, depth, column, out);
  }
  for (; column < columns; column += LANES) multiply_rows<8, 1>(a, b, 0, rows, depth, column, out);
}

}  // namespace
}  // namespace samebits::attention::cpu
