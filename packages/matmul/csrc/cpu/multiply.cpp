// A thread takes whole blocks of the result, and a vector's lanes are different columns. So each
// sum is one lane's, k ascending, whatever the blocks, the vector width and the number of threads.
#include "multiply.h"

#include <cfenv>

#include "pack.h"

namespace samebits::matmul::cpu {
namespace {

constexpr int kTileRows = 6, kTileColumns = 2 * LANES;  // 12 accumulators, in 16 registers
// A block's sums and its part of a stay in L2, and a tile's part of b in L1.
constexpr int kBlockRows = 96, kBlockColumns = 128, kBlockDepth = 256;
constexpr int64_t kLeastParallelWork = 1 << 16;  // products

int at_most(int64_t value, int64_t limit) { return value < limit ? value : limit; }
int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Adds to a tile of a block's sums, from packed a and b.
template <int kRows>
void accumulate(const float* a, const float* b, int rows, int depth, float* sums) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return accumulate<kRows - 1>(a, b, rows, depth, sums);
  }
  Vector left[kRows], right[kRows];
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
    left[row] = load<Vector>(sums + row * kBlockColumns);
    right[row] = load<Vector>(sums + row * kBlockColumns + LANES);
  }
  for (int k = 0; k < depth; ++k, b += kTileColumns) {
    const Vector b_left = load<Vector>(b), b_right = load<Vector>(b + LANES);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      left[row] += a[row * kBlockDepth + k] * b_left;
      right[row] += a[row * kBlockDepth + k] * b_right;
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
    store(sums + row * kBlockColumns, left[row]);
    store(sums + row * kBlockColumns + LANES, right[row]);
  }
}

// One row uses each value of b once, so b is read where it lies.
template <class T>
void accumulate_one_row(const float* a, const T* b, int64_t b_stride, int depth, float* sums) {
  Vector left = load<Vector>(sums), right = load<Vector>(sums + LANES);
  for (int k = 0; k < depth; k += 4) {
    Vector b_left[4], b_right[4];
    transpose(b + k, b_stride, b_left);
    transpose(b + LANES * b_stride + k, b_stride, b_right);
    for (int i = 0; i < 4; ++i) left += a[k + i] * b_left[i], right += a[k + i] * b_right[i];
  }
  store(sums, left), store(sums + LANES, right);
}

struct Block {
  int64_t first_row, first_column;
  int rows, columns;
};

template <class Out>
void write_block(const Product& p, const Block& block, float* sums) {
  Out* out = static_cast<Out*>(p.out) + block.first_row * p.n + block.first_column;
  for (int row = 0; row < block.rows; ++row, sums += kBlockColumns, out += p.n) {
    if (p.bias) {
      for (int at = 0; at < block.columns; ++at) sums[at] += p.bias[block.first_column + at];
    }
    for (int at = 0; at < block.columns; ++at) narrow(sums[at], out + at);
  }
}

template <class T>
void multiply_block(const Product& p, const Block& block) {
  alignas(64) float sums[kBlockRows * kBlockColumns];
  alignas(64) float packed_a[kBlockRows * kBlockDepth], packed_b[kBlockDepth * kTileColumns];
  std::memset(sums, 0, block.rows * kBlockColumns * sizeof(float));
  const T* a = static_cast<const T*>(p.a.data) + block.first_row * p.a.row_stride;
  const T* b = static_cast<const T*>(p.b.data) + block.first_column * p.b.row_stride;
  for (int64_t k = 0; k < p.k; k += kBlockDepth) {
    const int depth = at_most(p.k - k, kBlockDepth);
    pack<kBlockDepth>(a + k * p.a.column_stride, p.a.row_stride, p.a.column_stride, block.rows,
                      depth, packed_a);
    for (int column = 0; column < block.columns; column += kTileColumns) {
      const int width = at_most(block.columns - column, kTileColumns);
      const T* panel = b + column * p.b.row_stride + k * p.b.column_stride;
      if (block.rows == 1 && p.b.column_stride == 1 && width == kTileColumns && depth % 4 == 0) {
        accumulate_one_row(packed_a, panel, p.b.row_stride, depth, sums + column);
        continue;
      }
      if (width < kTileColumns) std::memset(packed_b, 0, sizeof packed_b);
      pack<kTileColumns>(panel, p.b.column_stride, p.b.row_stride, depth, width, packed_b);
      for (int row = 0; row < block.rows; row += kTileRows) {
        accumulate<kTileRows>(packed_a + row * kBlockDepth, packed_b, block.rows - row, depth,
                              sums + row * kBlockColumns + column);
      }
    }
  }
  p.float32_out ? write_block<float>(p, block, sums) : write_block<T>(p, block, sums);
}

template <class T>
void multiply_blocks(const Product& p) {
  // Few rows are bound by reading b, and a narrow block reads each of its rows from end to end.
  const int block_columns =
      p.m <= kTileRows && p.b.column_stride == 1 ? kTileColumns : kBlockColumns;
  const int64_t row_blocks = ceil_div(p.m, kBlockRows);
  const int64_t blocks = row_blocks * ceil_div(p.n, block_columns);
  // All threads or one: OpenMP ends the spare ones when a team shrinks.
  [[maybe_unused]] const bool parallel = blocks > 1 && p.m * p.n * p.k >= kLeastParallelWork;
#pragma omp parallel num_threads(p.threads) if (parallel)
  {
    // torch.set_flush_denormal reaches only some threads, so each sets IEEE 754's defaults.
    std::fenv_t callers;
    std::fegetenv(&callers);
    std::fesetenv(FE_DFL_ENV);
#pragma omp for schedule(static) nowait
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t row = block % row_blocks * kBlockRows;
      const int64_t column = block / row_blocks * block_columns;
      multiply_block<T>(
          p, {row, column, at_most(p.m - row, kBlockRows), at_most(p.n - column, block_columns)});
    }
    std::fesetenv(&callers);
  }
}

}  // namespace

template <>
void multiply<LANES>(const Product& product) {
  switch (product.dtype) {
    case Dtype::Float32:
      return multiply_blocks<float>(product);
    case Dtype::BFloat16:
      return multiply_blocks<BFloat16>(product);
    case Dtype::Float16:
      return multiply_blocks<Float16>(product);
  }
}

}  // namespace samebits::matmul::cpu
