cmake_minimum_required(VERSION 3.25)
project(logprob LANGUAGES NONE)
include(include/extension.cmake)
if(NOT TARGET _C)
  return()
endif()

# The head's kernels need Hopper's own instructions. As an extension of their own, they are refused
# on any other GPU while the rest still run.
file(GLOB linear_sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/csrc/linear/*.cu")
add_library(linear_kernels OBJECT ${linear_sources} include/samebits/probe.cu)
set_target_properties(linear_kernels PROPERTIES CUDA_ARCHITECTURES OFF)
target_include_directories(linear_kernels PUBLIC include)
target_compile_options(linear_kernels PRIVATE -fmad=false
                       "-gencode=arch=compute_90a,code=[sm_90a,compute_90a]")

pybind11_add_module(linear NO_EXTRAS csrc/linear/binding.cpp)
set_target_properties(linear PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY linear)
target_link_libraries(linear PRIVATE linear_kernels)
target_link_options(linear PRIVATE -s "LINKER:--exclude-libs,ALL")
install(TARGETS linear DESTINATION samebits/logprob/linear)
