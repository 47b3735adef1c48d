cmake_minimum_required(VERSION 3.25)
project(attention LANGUAGES NONE)
set(HOPPER_ONLY ON)
include(include/extension.cmake)
add_subpackage_extension(rotary)  # rope and write_kv also run on other GPUs
include(include/cpu.cmake)
