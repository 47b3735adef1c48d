cmake_minimum_required(VERSION 3.25)
project(adaln LANGUAGES NONE)
include(include/extension.cmake)
