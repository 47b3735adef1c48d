// Copies a block of a strided matrix into a float32 buffer that the inner loop reads from cache.
#pragma once

#include <utility>

#include "samebits/cpu/elements.h"

namespace samebits::matmul::cpu {
namespace {

using namespace samebits::cpu;

// Interleaves two vectors within each four lanes, from lane kFrom of the four.
template <int kFrom, size_t... kLane>
Vector zip(Vector a, Vector b, std::index_sequence<kLane...>) {
  return shuffle<(kLane % 2 * LANES + kLane / 4 * 4 + kFrom + kLane % 4 / 2)...>(a, b);
}

// Four adjacent values from each of the places that are `stride` apart.
template <class T>
Vector gather(const T* source, [[maybe_unused]] int64_t stride) {
#if LANES == 16
  Vector lanes = _mm512_castps128_ps512(widen4(source));
  lanes = _mm512_insertf32x4(lanes, widen4(source + stride), 1);
  lanes = _mm512_insertf32x4(lanes, widen4(source + 2 * stride), 2);
  return _mm512_insertf32x4(lanes, widen4(source + 3 * stride), 3);
#elif LANES == 8
  return _mm256_insertf128_ps(_mm256_castps128_ps256(widen4(source)), widen4(source + stride), 1);
#else
  return widen4(source);
#endif
}

// Lane j of `rows[i]` is `source[j * column_stride + i]`.
template <class T>
[[gnu::always_inline]] inline void transpose(const T* source, int64_t column_stride,
                                             Vector (&rows)[4]) {
  constexpr auto lanes = std::make_index_sequence<LANES>{};
  const auto columns = [&](int first) {
    return gather(source + first * column_stride, 4 * column_stride);
  };
  const Vector a = columns(0), b = columns(1), c = columns(2), d = columns(3);
  const Vector ac_low = zip<0>(a, c, lanes), ac_high = zip<2>(a, c, lanes);
  const Vector bd_low = zip<0>(b, d, lanes), bd_high = zip<2>(b, d, lanes);
  rows[0] = zip<0>(ac_low, bd_low, lanes), rows[1] = zip<2>(ac_low, bd_low, lanes);
  rows[2] = zip<0>(ac_high, bd_high, lanes), rows[3] = zip<2>(ac_high, bd_high, lanes);
}

// Writes `rows` x `columns` values to `target`, whose rows are kPitch apart.
template <int kPitch, class T>
void pack(const T* source, int64_t row_stride, int64_t column_stride, int rows, int columns,
          float* target) {
  int vector_rows = 0;
  const int vector_columns = columns / LANES * LANES;
  if (column_stride == 1) {
    vector_rows = rows;
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < vector_columns; column += 4) {
        store(target + row * kPitch + column, widen4(source + row * row_stride + column));
      }
    }
  } else if (row_stride == 1) {
    vector_rows = rows / 4 * 4;
    for (int column = 0; column < vector_columns; column += LANES) {
      for (int row = 0; row < vector_rows; row += 4) {
        Vector four[4];
        transpose(source + row + column * column_stride, column_stride, four);
        for (int i = 0; i < 4; ++i) store(target + (row + i) * kPitch + column, four[i]);
      }
    }
  }
  for (int row = vector_columns == columns ? vector_rows : 0; row < rows; ++row) {
    for (int column = row < vector_rows ? vector_columns : 0; column < columns; ++column) {
      target[row * kPitch + column] = widen(source[row * row_stride + column * column_stride]);
    }
  }
}

}  // namespace
}  // namespace samebits::matmul::cpu
