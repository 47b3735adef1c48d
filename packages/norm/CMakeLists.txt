cmake_minimum_required(VERSION 3.25)
project(norm LANGUAGES NONE)
include(include/extension.cmake)
