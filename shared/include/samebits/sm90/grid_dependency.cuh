// Programmatic dependent launch: a kernel whose Grid `starts_early` is launched, and sets up its
// shared memory, while the one before it in the stream still runs.
#pragma once

namespace samebits::sm90 {

// Waits until the earlier kernels have ended and their writes are visible. A thread must not read
// or write global memory before this.
__device__ __forceinline__ void grid_dependency_wait() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Once every block has called this or ended, the next kernel may start, if it asks to start early.
__device__ __forceinline__ void launch_dependents() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

}  // namespace samebits::sm90
