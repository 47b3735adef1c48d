// The plain values that cross from Python to a launcher. No torch and no CUDA header is needed.
#pragma once

#include <cstdint>
#include <string>

namespace samebits {

// As DTYPE_CODES in samebits/core/cuda.py.
enum class Dtype : int { kFloat32, kBFloat16, kFloat16, kInt32, kInt64, kBool };

// Rows of unit stride, numbered through up to three levels: see samebits/core/layout.py.
struct Rows {
  void* data;
  Dtype dtype;
  int64_t count, width;
  int64_t inner, middle;
  int64_t inner_stride, middle_stride, outer_stride;
};

struct Stream {
  int device;
  void* handle;
};

// Empty if this build's kernels can run on the device, else the CUDA runtime's reason.
std::string probe(int device);

}  // namespace samebits
