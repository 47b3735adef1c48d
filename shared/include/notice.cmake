# Says what is being compiled, and for about how long.

function(add_notice kernels)
  # Core-minutes for all the packages, which a clone builds together. The slowest file takes two.
  set(work 7)
  if(build_for_hopper)
    set(work 13)
  endif()
  cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
  math(EXPR minutes "2 + ${work} / ${cores}")
  list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^([0-9]+a?).*" "sm_\\1" OUTPUT_VARIABLE gpus)
  list(JOIN gpus " and " gpus)
  set(text "Compiling CUDA kernels for ${gpus}: about ${minutes} minutes for all of samebits")
  message(STATUS "${text}")

  # `uv run` builds editable packages, and hides that message. Other builds may be printing a log.
  if(SKBUILD_STATE STREQUAL "editable")
    set(launcher "${Python_EXECUTABLE}" "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/notice.py" "${text}")
    set_property(TARGET ${kernels}
                 PROPERTY CUDA_COMPILER_LAUNCHER ${launcher} ${CMAKE_CUDA_COMPILER_LAUNCHER})
  endif()
endfunction()
