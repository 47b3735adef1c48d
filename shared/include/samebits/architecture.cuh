// Which architecture a kernel was compiled for, which may be older than the GPU that runs it.
#pragma once

#include "samebits/launch.cuh"

namespace samebits {

// Whether the device runs code for sm_90 or later, as clusters and early starts need.
template <typename... Parameters>
bool is_compiled_for_sm90(void (*kernel)(Parameters...), int device) {
  thread_local std::map<std::pair<decltype(kernel), int>, int> versions;
  int& version = versions[{kernel, device}];
  if (version == 0) {
    cudaFuncAttributes attributes;
    check(cudaSetDevice(device));
    check(cudaFuncGetAttributes(&attributes, kernel));
    version = attributes.ptxVersion;
  }
  return version >= 90;
}

}  // namespace samebits
