// Single elements of a run-time dtype, and the choice of a kernel for wide rows.
#pragma once

#include "samebits/launch.cuh"
#include "samebits/row.cuh"

namespace samebits::moe {

constexpr int kThreads = 256, kWarps = kThreads / kWarp;
constexpr int kWarpColumns = kWarp * kRowVector;  // one vector a lane

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarp; }

// In the whole grid.
__device__ __forceinline__ int64_t warp_index() {
  return int64_t{blockIdx.x} * (blockDim.x / kWarp) + threadIdx.x / kWarp;
}

// Calls `body` with the typed address of a row of floats.
template <typename Body>
__device__ __forceinline__ void with_row(const Rows& rows, int64_t row, Body&& body) {
  if (rows.dtype == Dtype::kFloat32) return body(row_start<float>(rows, row));
  if (rows.dtype == Dtype::kFloat16) return body(row_start<__half>(rows, row));
  body(row_start<__nv_bfloat16>(rows, row));
}

__device__ __forceinline__ float load_float(const Rows& rows, int64_t row, int column) {
  float value;
  with_row(rows, row, [&](auto* start) { value = start[column]; });
  return value;
}

__device__ __forceinline__ void store_float(const Rows& rows, int64_t row, int column,
                                            float value) {
  with_row(rows, row, [&](auto* start) { start[column] = value; });
}

__device__ __forceinline__ int64_t load_integer(const Rows& rows, int64_t row, int column) {
  if (rows.dtype == Dtype::kInt64) return row_start<int64_t>(rows, row)[column];
  return row_start<int>(rows, row)[column];
}

template <typename T>
__device__ __forceinline__ Row row_at(T* start) {
  return {reinterpret_cast<char*>(start), kDtype<T>};
}

// Calls `body(T{}, aligned)` for the dtype of `rows`. `other` has that dtype too, or is absent.
template <typename Body>
void with_row_format(const Rows& rows, const Rows& other, Body&& body) {
  with_float_type(rows.dtype, [&](auto element) {
    using T = decltype(element);
    const bool aligned = is_aligned<T>(rows) && is_aligned<T>(other);
    with_flag(aligned && rows.width % kRowVector == 0, [&](auto flag) { body(element, flag); });
  });
}

}  // namespace samebits::moe
