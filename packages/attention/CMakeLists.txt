cmake_minimum_required(VERSION 3.25)
project(attention LANGUAGES NONE)

# wgmma exists on Hopper alone, so other GPUs find no code here and go to Triton.
set(ENV{SAMEBITS_CUDA_ARCHITECTURES} 90a)
include(include/extension.cmake)
include(include/cpu.cmake)
