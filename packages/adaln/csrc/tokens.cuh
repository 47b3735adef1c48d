// Finds a token's rows in adaln's tensors.
#pragma once

#include <algorithm>

#include "adaln.h"
#include "samebits/numerics.cuh"
#include "samebits/reduce.cuh"
#include "samebits/row.cuh"

namespace samebits::adaln {

// Whether each of the views that is present has this dtype.
inline bool all_are(Dtype dtype, std::initializer_list<View> views) {
  return std::all_of(views.begin(), views.end(),
                     [dtype](const View& view) { return !view.data || view.dtype == dtype; });
}

// Where a token's rows are.
struct Place {
  unsigned sample, position, bank;
};

__device__ __forceinline__ Place place_of(const Shape& shape, unsigned token, unsigned bank = 0) {
  const unsigned sample = token < shape.length ? 0 : token / shape.length;
  return {sample, token - sample * shape.length, bank};
}

// An absent tensor has strides of 0, and so gives a null row.
template <typename T = void>
__device__ __forceinline__ Row row_of(const View& view, Place place) {
  const int64_t offset = place.sample * view.sample_stride + place.position * view.position_stride +
                         place.bank * view.bank_stride;
  return {const_cast<char*>(static_cast<const char*>(view.data)) + offset, dtype_or<T>(view.dtype)};
}

template <typename T = void>
__device__ __forceinline__ Row row_of(const Output& output, unsigned row) {
  return {static_cast<char*>(output.data) + row * output.stride, dtype_or<T>(output.dtype)};
}

__device__ __forceinline__ void normalise(Float8& x, const TokenState& state) {
  each_column([&](int i) { x[i] = (x[i] - state.mean) * state.rstd; });
}

}  // namespace samebits::adaln
