cmake_minimum_required(VERSION 3.25)
project(linattn LANGUAGES NONE)

include(include/extension.cmake)
if(NOT TARGET _C)
  return()
endif()

# wgmma exists on Hopper alone, so other GPUs find no code here and go to Triton.
set_target_properties(kernels PROPERTIES CUDA_ARCHITECTURES 90a)

# The convolution needs none of it. As an extension of its own, it runs on those GPUs too.
add_subpackage_extension(conv)
