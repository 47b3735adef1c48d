cmake_minimum_required(VERSION 3.25)
project(logprob LANGUAGES NONE)
include(include/extension.cmake)
if(NOT TARGET _C)
  return()
endif()

# Builds another operator's extension, samebits/logprob/NAME/_C, from csrc/NAME.
function(add_extension name)
  file(GLOB sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/csrc/${name}/*.cu")
  add_library(${name}_kernels OBJECT ${sources} include/samebits/probe.cu)
  target_include_directories(${name}_kernels PUBLIC include)
  target_compile_options(${name}_kernels PRIVATE -fmad=false)

  pybind11_add_module(${name} NO_EXTRAS csrc/${name}/binding.cpp)
  set_target_properties(${name} PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ${name})
  target_link_libraries(${name} PRIVATE ${name}_kernels)
  target_link_options(${name} PRIVATE -s "LINKER:--exclude-libs,ALL")
  install(TARGETS ${name} DESTINATION samebits/logprob/${name})
endfunction()

add_extension(sampling)

# The head's kernels need Hopper's own instructions. As an extension of their own, they are refused
# on any other GPU while the rest still run.
add_extension(linear)
set_target_properties(linear_kernels PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(linear_kernels PRIVATE "-gencode=arch=compute_90a,code=[sm_90a,compute_90a]")
