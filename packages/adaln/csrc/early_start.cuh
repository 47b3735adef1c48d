// Backward's kernels are short, so each is launched while the one before it ends. That needs code
// compiled for sm_90 or later. In other code they start in order, and the calls below do nothing.
#pragma once

#include "samebits/sm90/grid_dependency.cuh"

namespace samebits::adaln {

// Comes before a kernel's first load or store in global memory. A prefetch to L2 may precede it.
__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  sm90::grid_dependency_wait();
#endif
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  sm90::launch_dependents();
#endif
}

}  // namespace samebits::adaln
