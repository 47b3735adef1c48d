cmake_minimum_required(VERSION 3.25)
project(sigma_h3 LANGUAGES NONE)
include(include/extension.cmake)
