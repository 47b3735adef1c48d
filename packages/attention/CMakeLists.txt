cmake_minimum_required(VERSION 3.25)
project(attention LANGUAGES NONE)
include(include/extension.cmake)
include(include/cpu.cmake)
if(NOT TARGET _C)
  return()
endif()

# wgmma exists on Hopper alone, so other GPUs find no code for attention and go to Triton.
set_target_properties(kernels PROPERTIES CUDA_ARCHITECTURES 90a)

# rope and write_kv run on those GPUs too, as an extension of their own.
add_subpackage_extension(rotary)
