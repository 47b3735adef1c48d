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
file(GLOB rotary_sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/csrc/rotary/*.cu")
add_library(rotary_kernels OBJECT ${rotary_sources} include/samebits/probe.cu)
target_include_directories(rotary_kernels PUBLIC include)
target_compile_options(rotary_kernels PRIVATE -fmad=false)

pybind11_add_module(rotary NO_EXTRAS csrc/rotary/binding.cpp)
set_target_properties(rotary PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY rotary)
target_link_libraries(rotary PRIVATE rotary_kernels)
target_link_options(rotary PRIVATE -s "LINKER:--exclude-libs,ALL")
install(TARGETS rotary DESTINATION samebits/attention/rotary)
