# Decides whether to compile CUDA kernels (`build_cuda`), and for which GPUs (`build_for_hopper`).
#
# SAMEBITS_CUDA=auto  for this machine's GPUs, if it has any that we support, and nvcc 12 or later
# SAMEBITS_CUDA=on    for every supported GPU, whatever this machine has; fails without such an nvcc
# SAMEBITS_CUDA=off   for none
# SAMEBITS_CUDA_ARCHITECTURES replaces the list of GPUs of `auto` and `on`, in CMake's notation.

set(mode "$ENV{SAMEBITS_CUDA}")
if(mode STREQUAL "")
  set(mode auto)
endif()
if(NOT mode MATCHES "^(auto|on|off)$")
  message(FATAL_ERROR "SAMEBITS_CUDA must be auto, on or off, got '${mode}'")
elseif(mode STREQUAL "off")
  return()
endif()

# The part of the full list that this machine's GPUs run, so they get the same code from any build.
function(architectures_of_this_machine result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE report ERROR_QUIET)
  string(REPLACE "\n" ";" capabilities "${report}")
  list(FILTER capabilities INCLUDE REGEX "^[0-9]+\\.[0-9]+$")  # its errors go to the same stream
  set(found "")
  foreach(capability IN LISTS capabilities)
    if(capability VERSION_GREATER 9.0)
      list(APPEND found 90-virtual)
    elseif(capability VERSION_EQUAL 9.0)
      list(APPEND found 90)
    elseif(capability VERSION_GREATER_EQUAL 8.0)
      list(APPEND found 80)
    endif()
  endforeach()
  if("90" IN_LIST found)
    list(REMOVE_ITEM found 90-virtual)
  endif()
  list(REMOVE_DUPLICATES found)
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

if(NOT "$ENV{SAMEBITS_CUDA_ARCHITECTURES}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{SAMEBITS_CUDA_ARCHITECTURES}")
elseif(mode STREQUAL "on")
  # Machine code for Ampere, Ada and Hopper; later GPUs compile the PTX.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
else()
  architectures_of_this_machine(CMAKE_CUDA_ARCHITECTURES)
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    message(STATUS "nvidia-smi lists no GPU of sm_80 or later, so no CUDA kernel is compiled. "
                   "Set SAMEBITS_CUDA=on to compile them for another machine")
    return()
  endif()
endif()
set(build_for_hopper OFF)
if("${CMAKE_CUDA_ARCHITECTURES}" MATCHES "(^|;)(90a?(-real)?|native|all|all-major)(;|$)")
  set(build_for_hopper ON)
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
set(build_cuda ON)
