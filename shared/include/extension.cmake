# Builds an operator's extension `_C` from csrc/binding.cpp and csrc/*.cu. toolchain.cmake says when,
# and for which GPUs.
#
# Set HOPPER_ONLY before including this file if the kernels use wgmma. Other GPUs then go to Triton.

set(build_cuda OFF)
include("${CMAKE_CURRENT_LIST_DIR}/toolchain.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/notice.cmake")

# `folder` is "" for the package itself, and "/<name>" for a subpackage.
function(add_extension module kernels folder hopper_only)
  if(NOT build_cuda OR (hopper_only AND NOT build_for_hopper))
    return()
  endif()
  set(include "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
  file(GLOB sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/csrc${folder}/*.cu")
  add_library(${kernels} OBJECT ${sources} "${include}/samebits/probe.cu")
  target_include_directories(${kernels} PUBLIC "${include}")
  # The contracts spell out every FMA, so the compiler may add none.
  target_compile_options(${kernels} PRIVATE -fmad=false)
  if(hopper_only)
    set_target_properties(${kernels} PROPERTIES CUDA_ARCHITECTURES 90a)
  endif()

  pybind11_add_module(${module} NO_EXTRAS "${PROJECT_SOURCE_DIR}/csrc${folder}/binding.cpp")
  set_target_properties(${module} PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ".${folder}")
  target_link_libraries(${module} PRIVATE ${kernels})
  # The CUDA runtime's symbols stay private, so that ours and torch's don't meet.
  target_link_options(${module} PRIVATE -s "LINKER:--exclude-libs,ALL")
  install(TARGETS ${module} DESTINATION "samebits/${PROJECT_NAME}${folder}")
  add_notice(${kernels})
endfunction()

# Builds csrc/<name> as the `_C` of a subpackage, which can then serve other GPUs than the package.
function(add_subpackage_extension name)
  cmake_parse_arguments(PARSE_ARGV 1 given HOPPER_ONLY "" "")
  add_extension(${name} ${name}_kernels "/${name}" ${given_HOPPER_ONLY})
endfunction()

add_extension(_C kernels "" "${HOPPER_ONLY}")
