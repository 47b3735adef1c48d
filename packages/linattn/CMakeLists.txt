cmake_minimum_required(VERSION 3.25)
project(linattn LANGUAGES NONE)

include(include/extension.cmake)
if(NOT TARGET _C)
  return()
endif()

# wgmma exists on Hopper alone, so other GPUs find no code here and go to Triton.
set_target_properties(kernels PROPERTIES CUDA_ARCHITECTURES 90a)

# The convolution needs none of it. As an extension of its own, it runs on those GPUs too.
file(GLOB conv_sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/csrc/conv/*.cu")
add_library(conv_kernels OBJECT ${conv_sources} include/samebits/probe.cu)
target_include_directories(conv_kernels PUBLIC include)
target_compile_options(conv_kernels PRIVATE -fmad=false)

pybind11_add_module(conv NO_EXTRAS csrc/conv/binding.cpp)
set_target_properties(conv PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY conv)
target_link_libraries(conv PRIVATE conv_kernels)
target_link_options(conv PRIVATE -s "LINKER:--exclude-libs,ALL")
install(TARGETS conv DESTINATION samebits/linattn/conv)
