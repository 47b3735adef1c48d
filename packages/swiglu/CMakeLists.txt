cmake_minimum_required(VERSION 3.25)
project(swiglu LANGUAGES NONE)
include(include/extension.cmake)
