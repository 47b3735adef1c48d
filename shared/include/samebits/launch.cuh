// Host side of a launch: run-time values become template arguments, and errors become exceptions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <climits>
#include <map>
#include <mutex>
#include <stdexcept>
#include <type_traits>

#include "samebits/types.h"

namespace samebits {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("samebits: CUDA error: ") + cudaGetErrorString(status));
}

// Calls `body(T{})` with the element type that `dtype` names.
template <typename Body>
void with_float_type(Dtype dtype, Body&& body) {
  switch (dtype) {
    case Dtype::kFloat32:
      return body(float{});
    case Dtype::kBFloat16:
      return body(__nv_bfloat16{});
    case Dtype::kFloat16:
      return body(__half{});
    default:
      throw std::invalid_argument("samebits: expected float32, bfloat16 or float16");
  }
}

// Calls `body` with the flag as a compile-time constant.
template <typename Body>
void with_flag(bool flag, Body&& body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

// One axis only: the others stop at 65,535.
struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;  // blocks that share their shared memory; above 1 needs sm_90
  // The blocks may start before the previous kernel ends, and must call sm90::grid_dependency_wait.
  bool starts_early = false;
};

// A kernel must opt in, on each device, to more than 48 KiB of dynamic shared memory. The limit
// only rises, so the driver is seldom asked, and one thread can't lower it under another's launch.
inline void allow_shared_bytes(const void* kernel, int device, int bytes) {
  if (bytes <= 48 * 1024) return;
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, int> limits;
  const std::lock_guard lock(mutex);
  int& limit = limits[{kernel, device}];
  if (bytes <= limit) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  limit = bytes;
}

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, Stream stream,
            const Arguments&... arguments) {
  if (grid.blocks > INT_MAX) throw std::length_error("samebits: more than 2^31 blocks in a call");
  check(cudaSetDevice(stream.device));  // a new thread has no context yet
  allow_shared_bytes(reinterpret_cast<const void*>(kernel), stream.device, grid.shared_bytes);
  cudaLaunchAttribute attributes[2]{};
  cudaLaunchConfig_t config{};
  if (grid.cluster > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  if (grid.starts_early) {
    cudaLaunchAttribute& early = attributes[config.numAttrs++];
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
  }
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream.handle);
  config.attrs = attributes;
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace samebits
