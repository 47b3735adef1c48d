# Builds `_cpu`, the reference's fast loop, where GCC or Clang and Python's headers are found.
#
# Each file of csrc/cpu but binding.cpp is compiled once for each vector width, which LANES names.

if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)  # an earlier build may have cached its absence
endif()
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Python COMPONENTS Interpreter Development.Module)
endif()
if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR NOT Python_FOUND)
  message(WARNING "GCC or Clang, or Python's headers, were not found: "
                  "on a CPU this package will give the same bits, slowly")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_cpu NO_EXTRAS csrc/cpu/binding.cpp)
file(GLOB cpu_sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/csrc/cpu/*.cpp")
list(FILTER cpu_sources EXCLUDE REGEX "/binding.cpp$")

# GCC's OpenMP is the one that torch loads on Linux, so the two share their threads.
if(LINUX AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP COMPONENTS CXX)
endif()

function(add_kernel lanes)
  add_library(cpu_${lanes} OBJECT ${cpu_sources})
  target_include_directories(cpu_${lanes} PUBLIC "${CMAKE_CURRENT_LIST_DIR}")
  target_compile_definitions(cpu_${lanes} PRIVATE LANES=${lanes})
  # The contract rounds each product, so the compiler may fuse and reorder nothing.
  target_compile_options(cpu_${lanes} PRIVATE -O3 -fno-fast-math -ffp-contract=off ${ARGN})
  target_link_libraries(cpu_${lanes} PUBLIC $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
  target_link_libraries(_cpu PRIVATE cpu_${lanes})
endfunction()

add_kernel(4)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_kernel(8 -mavx2 -mf16c -mfma)
  add_kernel(16 -mavx512f -mf16c -mfma)
  target_compile_definitions(_cpu PRIVATE WITH_AVX)
endif()
install(TARGETS _cpu DESTINATION "samebits/${PROJECT_NAME}")
