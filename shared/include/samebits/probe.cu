#include <cuda_runtime.h>

#include "samebits/types.h"

namespace samebits {
namespace {

__global__ void probe_kernel() {}

}  // namespace

// Loading one kernel fails as any would: on an old driver, or a GPU that the build has no code for.
std::string probe(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, probe_kernel);
  cudaGetLastError();
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace samebits
