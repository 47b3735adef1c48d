cmake_minimum_required(VERSION 3.25)
project(linattn LANGUAGES NONE)
set(HOPPER_ONLY ON)
include(include/extension.cmake)
add_subpackage_extension(conv)  # the convolution also runs on other GPUs
