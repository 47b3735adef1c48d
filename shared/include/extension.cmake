# Builds an operator's extension `_C` from csrc/binding.cpp and csrc/*.cu.
#
# SAMEBITS_CUDA is auto (build if nvcc 12 or later is found), on or off.
# SAMEBITS_CUDA_ARCHITECTURES replaces the list of GPUs, in CMake's notation.

set(mode "$ENV{SAMEBITS_CUDA}")
if(mode STREQUAL "")
  set(mode auto)
endif()
if(NOT mode MATCHES "^(auto|on|off)$")
  message(FATAL_ERROR "SAMEBITS_CUDA must be auto, on or off, got '${mode}'")
elseif(mode STREQUAL "off")
  return()
endif()

# Machine code for Ampere, Ada and Hopper; later GPUs compile the PTX.
set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
if(NOT "$ENV{SAMEBITS_CUDA_ARCHITECTURES}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{SAMEBITS_CUDA_ARCHITECTURES}")
endif()

if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)  # an earlier build may have cached its absence
endif()
include(CheckLanguage)
check_language(CUDA)
set(problem "")
if(NOT CMAKE_CUDA_COMPILER)
  set(problem "nvcc was not found")
else()
  # Read here, since enabling the language for Hopper with an older one is a fatal error.
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE banner)
  string(REGEX MATCH "release ([0-9]+)[.0-9]*" release "${banner}")
  if(release AND CMAKE_MATCH_1 LESS 12)
    set(problem "nvcc is ${release}")
  endif()
endif()
if(problem AND mode STREQUAL "on")
  message(FATAL_ERROR "SAMEBITS_CUDA=on, but ${problem}: put nvcc 12 or later on PATH or in CUDACXX")
elseif(problem)
  message(WARNING "${problem}: this package will run on Triton and the reference")
  return()
endif()

enable_language(CXX CUDA)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # one wheel then serves every torch version
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB kernel_sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/csrc/*.cu")
add_library(kernels OBJECT ${kernel_sources} "${CMAKE_CURRENT_LIST_DIR}/samebits/probe.cu")
target_include_directories(kernels PUBLIC "${CMAKE_CURRENT_LIST_DIR}")
# The contracts spell out every FMA, so the compiler may add none.
target_compile_options(kernels PRIVATE -fmad=false)

pybind11_add_module(_C NO_EXTRAS "${PROJECT_SOURCE_DIR}/csrc/binding.cpp")
target_link_libraries(_C PRIVATE kernels)
target_link_options(_C PRIVATE -s "LINKER:--exclude-libs,ALL")  # keep our runtime from torch's
install(TARGETS _C DESTINATION "samebits/${PROJECT_NAME}")

# Builds csrc/<name> as the `_C` of a subpackage, which can then serve other GPUs than the package.
function(add_subpackage_extension name)
  set(folder "${PROJECT_SOURCE_DIR}/csrc/${name}")
  set(include "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
  file(GLOB sources CONFIGURE_DEPENDS "${folder}/*.cu")
  add_library(${name}_kernels OBJECT ${sources} "${include}/samebits/probe.cu")
  target_include_directories(${name}_kernels PUBLIC "${include}")
  target_compile_options(${name}_kernels PRIVATE -fmad=false)

  pybind11_add_module(${name} NO_EXTRAS "${folder}/binding.cpp")
  set_target_properties(${name} PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ${name})
  target_link_libraries(${name} PRIVATE ${name}_kernels)
  target_link_options(${name} PRIVATE -s "LINKER:--exclude-libs,ALL")
  install(TARGETS ${name} DESTINATION "samebits/${PROJECT_NAME}/${name}")
endfunction()
