// Finds a token's rows in adaln's tensors.
#pragma once

#include <algorithm>

#include "adaln.h"
#include "samebits/numerics.cuh"
#include "samebits/reduce.cuh"
#include "samebits/row.cuh"

namespace samebits::adaln {

// Absent views don't count.
inline bool all_have_dtype(Dtype dtype, std::initializer_list<View> views) {
  return std::all_of(views.begin(), views.end(),
                     [dtype](const View& view) { return !view.data || view.dtype == dtype; });
}

// A token's sample and position in [B, S], and its bank: the table row that its index selects.
struct TokenCoord {
  unsigned sample, position, bank;
};

__device__ __forceinline__ TokenCoord token_coord(const Shape& shape, unsigned token,
                                                  unsigned bank = 0) {
  const unsigned sample = token < shape.length ? 0 : token / shape.length;
  return {sample, token - sample * shape.length, bank};
}

// An absent tensor has strides of 0, and so gives a null row. A T other than void replaces the
// run-time dtype with a constant.
template <typename T = void>
__device__ __forceinline__ Row row_of(const View& view, TokenCoord coord) {
  const int64_t offset = coord.sample * view.sample_stride + coord.position * view.position_stride +
                         coord.bank * view.bank_stride;
  return {const_cast<char*>(static_cast<const char*>(view.data)) + offset, dtype_or<T>(view.dtype)};
}

template <typename T = void>
__device__ __forceinline__ Row row_of(const Output& output, unsigned row) {
  return {static_cast<char*>(output.data) + row * output.stride, dtype_or<T>(output.dtype)};
}

__device__ __forceinline__ void normalize(Float8& x, const TokenState& state) {
  each_column([&](int i) { x[i] = (x[i] - state.mean) * state.rstd; });
}

}  // namespace samebits::adaln
