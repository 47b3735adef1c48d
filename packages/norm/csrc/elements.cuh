// What both directions do with a row's elements.
#pragma once

#include <initializer_list>

#include "norm.h"
#include "samebits/launch.cuh"
#include "samebits/sigmoid.cuh"
#include "team.cuh"

namespace samebits::norm {

enum class Kind { kRms, kLayer, kAdd, kGated };

// Calls `body` with the kind as a compile-time constant.
template <typename Body>
void with_kind(bool centred, bool adds, bool gated, Body&& body) {
  if (centred) return body(std::integral_constant<Kind, Kind::kLayer>{});
  if (adds) return body(std::integral_constant<Kind, Kind::kAdd>{});
  if (gated) return body(std::integral_constant<Kind, Kind::kGated>{});
  body(std::integral_constant<Kind, Kind::kRms>{});
}

template <typename... Tensors>
bool all_have_dtype(Dtype dtype, const Tensors&... tensors) {
  return ((!tensors.data || tensors.dtype == dtype) && ...);
}

// Here and below, T is a tensor's type, or void if it is known only at run time.
template <typename T>
__device__ __forceinline__ Row row_of(const Rows& rows, int64_t row) {
  char* data = static_cast<char*>(rows.data);
  const Dtype dtype = dtype_or<T>(rows.dtype);
  return {data + (row_start<char>(rows, row) - data) * size_of(dtype), dtype};
}

template <typename T>
__device__ __forceinline__ Row row_of(const Dense& tensor, int64_t row = 0, int width = 0) {
  const Dtype dtype = dtype_or<T>(tensor.dtype);
  return {static_cast<char*>(tensor.data) + row * width * size_of(dtype), dtype};
}

// One of the roundings around the weight. With a known T it is to T or to nothing.
template <typename T>
__device__ __forceinline__ void round_eagerly(Dtype dtype, Float8& values) {
  if (dtype != Dtype::kFloat32) round_to(dtype_or<T>(dtype), values);
}

// A vector of the weight or bias, rounded to `weight_dtype`.
template <bool Aligned>
__device__ __forceinline__ void to_parameter(const RowVector<Aligned>& stored, Dtype dtype,
                                             const Options& options, Float8& values) {
  stored.to_floats(dtype, values);
  if (options.weight_dtype != dtype) round_to(options.weight_dtype, values);
}

__device__ __forceinline__ void add_offset(const Options& options, Float8& weight) {
  if (options.weight_offset != 0) each_column([&](int i) { weight[i] += options.weight_offset; });
}

struct Activation {
  float value, slope;

  __device__ __forceinline__ Activation(float gate, bool is_sigmoid) {
    const Sigmoid sigmoid(max_nan(gate, kLowestSigmoidArgument));
    value = sigmoid.times(is_sigmoid ? 1.0f : sigmoid.z);
    slope = is_sigmoid ? value * (1.0f - value) : sigmoid.slope();
  }
};

}  // namespace samebits::norm
